"""Turns a data set into a stream of batches, each a function of the seed and its number."""
