"""Defines `finewebedu_lm`, which predicts the next token of web text.

The model is a decoder-only Transformer, the data is FineWeb-Edu, and the target metric is the
perplexity.
"""
