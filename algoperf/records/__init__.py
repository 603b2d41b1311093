"""Reads and writes the experiment folder. docs/results.md describes its files."""
