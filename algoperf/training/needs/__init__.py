"""Gives a wrapped optimizer what it needs besides a gradient, such as a closure."""
