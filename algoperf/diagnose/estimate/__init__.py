"""`algoperf estimate`: what a submission will need on hardware that is not here.

`forecast.py` draws the conclusions. It has `tracing.py` run the real workload and submission in a
process of their own, on arrays that have shapes and no values, with `pytorch.py` or `jax.py`.
"""
