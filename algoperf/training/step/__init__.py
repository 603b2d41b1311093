"""Takes one train step: the gradient, its clipping, the update and the logging."""
