"""AdamW on the mnist model at batch 16: as submissions, and as bare scripts with no harness."""
