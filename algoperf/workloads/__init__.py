"""A workload is one task (data, metrics, targets) and a model in each framework."""

import importlib

# The reference's paths of the workload classes lead through this package, also outside a run.
importlib.import_module("algoperf.compat.old_names").install()
