"""Finds, decodes and transforms photographs."""
