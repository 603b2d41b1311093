"""Saves the state of the wrapper that averages a model's gradients among the ranks."""
