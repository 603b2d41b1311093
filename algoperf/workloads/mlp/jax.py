"""Implements the MLP in JAX, with Flax's default initialisation.

In the names of arrays, B is the batch, H the height, W the width, C the channels and D the features
of a layer.
"""

from flax import linen as nn
from jax import Array

from algoperf import spec
from algoperf.workloads.common.classification.jax import Classifier
from algoperf.workloads.jax import Pass
from algoperf.workloads.mlp.task import MlpConfig


class Mlp(nn.Module):
    """Flattens each image, and returns its logits after a stack of dense layers."""

    config: MlpConfig
    classes: int

    @nn.compact
    def __call__(self, x_BHWC: Array, forward_pass: Pass) -> Array:
        activation = nn.relu if self.config.use_relu else nn.sigmoid
        x_BD = x_BHWC.reshape(len(x_BHWC), -1)
        for width in self.config.hidden_widths:
            x_BD = activation(nn.Dense(width, dtype=forward_pass.dtype)(x_BD))
        return nn.Dense(self.classes, dtype=forward_pass.dtype)(x_BD)


class Workload(Classifier):
    """Trains the MLP in JAX."""

    def build_model(self) -> nn.Module:
        return Mlp(self.task.model, self.task.num_classes)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key == f"Dense_{len(self.task.model.hidden_widths)}"
