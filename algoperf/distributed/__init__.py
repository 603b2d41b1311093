"""The processes of one run: who they are, and the few small messages that they exchange.

Gradients and batches go through the frameworks' own collectives. What is here works before a
framework is loaded and while a device hangs, and costs a step a few microseconds.
"""
