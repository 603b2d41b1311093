"""Implements the MLP in PyTorch, with PyTorch's default initialisation.

In the names of tensors, B is the batch, C the channels, H the height and W the width.
"""

import math

from torch import Tensor, nn

from algoperf import spec
from algoperf.workloads.common.classification.pytorch import Classifier
from algoperf.workloads.mlp.task import MlpConfig


class Mlp(nn.Module):
    """Flattens each image, and returns its logits after a stack of dense layers."""

    def __init__(self, config: MlpConfig, features: int, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for number, width in enumerate(config.hidden_widths, 1):
            self.net.add_module(f"layer{number}", nn.Linear(features, width))
            self.net.add_module(f"act{number}", nn.ReLU() if config.use_relu else nn.Sigmoid())
            features = width
        self.net.add_module(f"layer{len(config.hidden_widths) + 1}", nn.Linear(features, classes))

    def forward(self, x_BCHW: Tensor) -> Tensor:
        return self.net(x_BCHW.flatten(1))


class Workload(Classifier):
    """Trains the MLP in PyTorch."""

    def build_model(self) -> nn.Module:
        return Mlp(self.task.model, math.prod(self.task.input_shape), self.task.num_classes)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.startswith(f"net.layer{len(self.task.model.hidden_widths) + 1}.")
