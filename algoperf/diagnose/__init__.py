"""Finds problems with a submission or a machine before they cost a long run.

This is the code behind `algoperf check`, `estimate`, `selftest`, `doctor` and `bench`.
"""
