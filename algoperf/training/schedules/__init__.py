"""Attaches a schedule to the optimizers of a wrapped submission."""
