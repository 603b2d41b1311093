"""Defines the benchmark's workloads, and the base classes for writing new ones.

A workload is one task (the data, the metrics and the targets) and a model in each framework.
`task.py` and `base.py` hold what needs no framework, and `pytorch.py` and `jax.py` add the rest.
Each family of models is a package with files of the same names, and `registry.py` lists the
families.
"""
