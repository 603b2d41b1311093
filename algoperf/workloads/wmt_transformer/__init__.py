"""Defines `wmt` and its variants, which translate German to English.

The model is an encoder-decoder Transformer (Vaswani et al., 2017), the data is WMT's sentence
pairs, and the target metric is BLEU.
"""
