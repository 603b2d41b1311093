"""Predicts a submission's memory use and cost on other hardware, for `algoperf estimate`.

The method is tracing: the real workload and submission run on arrays that have shapes but no
values. `forecast.py` has a worker process call `measure.py`, and draws the conclusions.
`tracing.py` loads the run, and `pytorch.py` or `jax.py` traces it.
"""
