"""Holds the data sets, loss and metrics that all image classifiers share."""
