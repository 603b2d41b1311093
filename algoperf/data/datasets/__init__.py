"""One reader for each built-in data set."""
