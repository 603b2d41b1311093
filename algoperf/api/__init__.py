"""Holds the Python API, whose functions `algoperf` exports. docs/python.md is its manual.

They turn their keywords into the flags of a command, and then call what that command calls.
"""
