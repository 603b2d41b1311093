"""Provides stand-ins for a GPU's kernels and for the other ranks, while a step is traced."""
