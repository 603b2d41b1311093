"""Moves the input pipeline's arrays to the devices, and turns them into batches there."""
