"""Holds the attention and the position embeddings that the transformers share."""

# The benchmark gives this attention score to a masked key. Unlike -inf, it lets a query whose keys
# are all masked attend to all of them equally.
HIDDEN = -1e10
