"""`algoperf check`: real steps on tiny workloads, in processes of their own, and what they show.

`preflight.py` starts those processes and draws the conclusions. `probe.py` is what they run, with
the instruments of `pytorch.py` or `jax.py`.
"""
