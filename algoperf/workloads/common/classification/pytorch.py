"""Computes a classifier's cross-entropy and accuracy in PyTorch.

In the names of tensors, B is the batch and K the classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from algoperf import spec
from algoperf.workloads.common.classification.task import ImageTask
from algoperf.workloads.pytorch import PyTorchWorkload, masked_losses


class Classifier(PyTorchWorkload):
    """Serves as the base class of the PyTorch workloads that classify images."""

    task: ImageTask

    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Returns the cross-entropy. The labels are integers [B] or distributions [B, K]."""
        loss_B = F.cross_entropy(
            logits_batch, label_batch, reduction="none", label_smoothing=label_smoothing
        )
        return masked_losses(loss_B, mask_batch)

    def _output_metrics(self, logits_BK: Tensor, batch: spec.Batch) -> dict[str, Tensor]:
        correct_B = (logits_BK.argmax(-1) == batch["targets"]).float()
        return {
            # The argmax of NaN is a class like any other, and must not count as a right answer.
            "accuracy": torch.where(logits_BK.isfinite().all(-1), correct_B, torch.nan),
            "loss": self.loss_fn(batch["targets"], logits_BK)["per_example"],
        }
