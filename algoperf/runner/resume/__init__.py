"""Checkpoints a trial, and decides whether and from where a stored trial can go on."""
