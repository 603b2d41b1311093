"""A workload is one task (data, metrics, targets) and a model in each framework."""

from algoperf.compat import old_names

# Scripts import the reference's workload classes by paths below this package, such as
# `algoperf.workloads.mnist.mnist_jax.workload`, and they may do so outside a run. So importing the
# package installs the finder of those paths. This is the one import of a higher layer, and
# pyproject.toml declares it.
old_names.install()
