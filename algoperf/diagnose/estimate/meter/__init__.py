"""Counts what fake tensors would take of a device, and answers reads of their values."""
