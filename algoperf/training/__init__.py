"""Holds the train step that the built-in algorithms share, so that each shows only its rule."""
