"""Tests this machine's devices with short, real trials, for `algoperf selftest`.

`schedule.py` orders the checks and enforces the time limit. The checks in `run_checks.py` start
`algoperf run` as a user would. Those in `workload_checks.py` have a worker process call
`trials.py`, which measures a trial with the help of `pytorch.py` or `jax.py`.
"""
