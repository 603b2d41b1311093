"""Holds the sample data, the peers and the bucket server that the input benchmarks use."""
