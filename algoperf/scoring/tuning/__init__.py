"""Judges how well each entry was tuned on each workload.

`searches` gathers an entry's trials, `ranges` finds the scale and bounds of each hyperparameter,
`effects` tests which of them matter, `edges` finds best points at an edge, and `best_of_k` says
what fewer trials would have found.
"""
