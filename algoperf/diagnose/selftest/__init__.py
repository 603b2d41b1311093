"""`algoperf selftest`: real trials on this machine's devices, and whether they behave.

`schedule.py` orders the checks and keeps to the time. `workload_checks.py` and `run_checks.py` are
the checks. `trials.py` is what the first have a worker run, with `pytorch.py` or `jax.py`.
"""
