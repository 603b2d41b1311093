"""Counts the memory that fake tensors would take on a device, and makes up their values."""
