"""What the transformers share."""

# The score of a key that may not be seen, as the benchmark has it. Unlike -inf, it lets a query
# that sees no key attend to all alike.
HIDDEN = -1e10
