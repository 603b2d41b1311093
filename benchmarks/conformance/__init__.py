"""Makes the bands of `algoperf conformance` from the published runs, and measures their errors."""
