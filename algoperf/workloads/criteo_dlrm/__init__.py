"""Defines `criteo1tb` and its variants, which predict clicks on advertisements.

The model is DLRM (Naumov et al., 2019), the data is the Criteo 1TB click logs, and the target
metric is the binary cross-entropy loss.
"""
