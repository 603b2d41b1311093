"""Runs forward and backward passes over the batch of one step."""
