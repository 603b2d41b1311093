"""Builds a whole submission around an optimizer."""
