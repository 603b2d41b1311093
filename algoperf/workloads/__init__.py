"""A workload is one task (data, metrics, targets) and a model in each framework."""
