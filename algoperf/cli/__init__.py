"""Implements the command line, with one module for each command.

A command's module has a `Settings` dataclass, whose fields are its flags, and a `main` that calls
the library, prints the result and returns the exit status.
"""
