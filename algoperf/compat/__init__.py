"""Runs submissions that were written for any version of the reference, without changes.

`source_scan` reads a submission's files, and `shims` applies what they turn out to need. Names that
libraries have removed are put back in every run, because a library may need them too.
"""
