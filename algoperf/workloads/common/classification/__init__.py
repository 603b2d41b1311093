"""Image classification: the data sets, loss and metrics that the model families share."""
