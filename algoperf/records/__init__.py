"""The experiment folder: the one place that reads and writes it. See docs/results.md."""
