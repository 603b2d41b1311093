"""Tools that say what is wrong with a machine or a run."""
