"""What the transformers share."""

# The score of a key that may not be seen. Unlike -inf, it lets a query that sees none attend to all
# alike, as the benchmark's do. It is finite in bfloat16 too.
HIDDEN = -1e30
