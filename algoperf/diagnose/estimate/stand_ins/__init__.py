"""What takes the place of a GPU's kernels, and of the other ranks, while a step is traced."""
