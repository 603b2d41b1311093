"""Helps to write an update rule. JAX needs no such help, because it has optax."""
