"""Runs submissions that were written for the reference, of any version, as they are.

`survey.py` reads a submission's files, and the rest applies only what those turn out to need.
"""
