"""Observes a back end's devices: their memory, their compilations and the framework's profiler."""
