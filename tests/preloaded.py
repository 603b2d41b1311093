"""The libraries that the fork server imports once, so that no fork has to."""

import gc

import flax.linen  # noqa: F401
import optax  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401

gc.freeze()  # Or each full collection in a fork would walk, and so copy, all of that.
