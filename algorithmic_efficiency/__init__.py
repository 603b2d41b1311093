"""Makes `algoperf` importable under the name that it had in version 0.5 of the benchmark."""

from algoperf.compat import old_names

old_names.install()
