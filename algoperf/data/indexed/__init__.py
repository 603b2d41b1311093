"""Reads a user's own data set: any object that has a length and gives an example for an index.

`data_sets.py` accepts the forms that such data comes in, and `examples.py` finds the input and the
target in one example. `source.py` loads batches of them, with each example's random transforms
seeded by `reader.py`. `pickling.py` and `workers.py` let worker processes do that.
"""
