"""Tells the processes (ranks) of one run who they are, and carries control messages between them.

Gradients and batches go through the frameworks' own collectives. This package works before a
framework is loaded and while a device hangs, and costs a step only a few microseconds.
"""
