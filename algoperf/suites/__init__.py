"""From a suite to jobs, to this machine, Slurm or XPK, and to a verdict. See docs/suites.md."""
