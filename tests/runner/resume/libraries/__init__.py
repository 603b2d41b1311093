"""A tiny workload, and a submission for each framework that drives any library's optimizer."""
