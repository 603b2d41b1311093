"""Analyses a traced JAX function without compiling it."""
