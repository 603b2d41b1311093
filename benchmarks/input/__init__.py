"""What the input benchmarks share, and their peers."""
