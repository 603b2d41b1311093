"""Trains the mnist model with AdamW at batch 16, both as submissions and as bare scripts."""
