"""Finds a submission's mistakes for `algoperf check`, by training tiny workloads on the CPU.

`preflight.py` plans the runs, `runs.py` starts a process for them, and `probe.py` is what that
process executes. It watches each step with `pytorch.py` or `jax.py`. `run_analysis.py` then turns
its reports into findings. `static_checks.py` has the checks that need no training step, and
`memory.py` reports the size of the optimizer state.
"""
