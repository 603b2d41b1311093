"""Makes a workload from a user's model factory, data sets and loss.

`definition.py` has `make_workload`, and `task.py` the task that it makes. `losses.py` and
`arguments.py` work in either framework, as does `base.py`, which tries the parts together before
training. `pytorch.py` and `jax.py` build and call the model.
"""
