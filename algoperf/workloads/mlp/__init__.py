"""Defines `mnist`, `fashion_mnist` and `digits`, which classify small grey images.

The model is a multilayer perceptron (MLP), each workload is named after its data set, and the
target metric is the accuracy.
"""
