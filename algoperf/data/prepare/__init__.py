"""Downloads data sets, and writes them in the layouts that a run reads. See `recipes.py` first."""
