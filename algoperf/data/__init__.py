"""Bytes on disk -> deterministic NumPy batches. Nothing here imports a framework."""
