"""A PyTorch model with a convolution, two matrices, and vectors."""

from torch import nn

from algoperf.workloads.pytorch import PyTorchWorkload
from tests.runner.resume.libraries.tiny_task import Regression


class Tiny(Regression, PyTorchWorkload):
    output_layer = "6"

    def build_model(self):
        features = nn.Conv2d(4, 4, 2), nn.Tanh(), nn.BatchNorm2d(4), nn.Flatten()
        return nn.Sequential(*features, nn.Linear(12, 6, bias=False), nn.Tanh(), nn.Linear(6, 3))
