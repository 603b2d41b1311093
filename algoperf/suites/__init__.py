"""Runs many trials from one file, on this machine, on Slurm or through XPK.

`suite` reads the file, `plan` expands it into jobs, `driver` keeps them running on one of the
`executors`, and `expectations` checks their results. `run` ties these together. docs/suites.md is
the manual.
"""
