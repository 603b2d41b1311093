"""Turns stored data sets into deterministic NumPy batches, without importing any framework.

`source.py` defines what a split of a data set is, and `datasets/` opens the built-in ones. They
read files through `formats/` and `images/`. `pipeline/` makes batches from a split, and `prepare/`
downloads and converts the raw data.
"""
