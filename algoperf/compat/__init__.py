"""Runs submissions that were written for any version of the reference, without changes.

`source_scan` reads a submission's files, and `shims` applies only what they turn out to need.
"""
