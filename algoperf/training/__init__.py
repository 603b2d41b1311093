"""What the built-in algorithms share, so that each file need show only its update rule."""
