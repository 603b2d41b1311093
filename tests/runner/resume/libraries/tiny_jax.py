"""A JAX model with a convolution, a matrix, and vectors."""

import jax.numpy as jnp
from flax import linen as nn

from algoperf.workloads.jax import JaxWorkload
from tests.runner.resume.libraries.tiny_task import Regression


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, forward_pass):
        features = nn.tanh(nn.Conv(4, (3, 3), padding="VALID")(x))
        return nn.Dense(3, name="head")(features.reshape(len(x), -1))


class Tiny(Regression, JaxWorkload):
    output_layer = "head"

    def build_model(self):
        return Network()

    def example_inputs(self):
        return jnp.zeros((1, 4, 4, 2))
