"""Computes a classifier's cross-entropy and accuracy in JAX.

In the names of arrays, B is the batch and K the classes.
"""

import jax
import jax.numpy as jnp
from jax import Array

from algoperf import spec
from algoperf.workloads.common.classification.task import ImageTask
from algoperf.workloads.jax import JaxWorkload, masked_losses


class Classifier(JaxWorkload):
    """Serves as the base class of the JAX workloads that classify images."""

    task: ImageTask

    def example_inputs(self) -> Array:
        return jnp.zeros((1, *self.task.input_shape), jnp.float32)

    def loss_fn(
        self,
        label_batch: Array,
        logits_batch: Array,
        mask_batch: Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Array]:
        """Returns the cross-entropy. The labels are integers [B] or distributions [B, K]."""
        classes = logits_batch.shape[-1]
        is_soft = label_batch.ndim == logits_batch.ndim
        labels_BK = label_batch if is_soft else jax.nn.one_hot(label_batch, classes)
        labels_BK = (1 - label_smoothing) * labels_BK + label_smoothing / classes
        loss_B = -jnp.sum(labels_BK * jax.nn.log_softmax(logits_batch), axis=-1)
        return masked_losses(loss_B, mask_batch)

    def _output_metrics(self, logits_BK: Array, batch: spec.Batch) -> dict[str, Array]:
        correct_B = logits_BK.argmax(-1) == batch["targets"]
        return {
            # The argmax of NaN is a class like any other, and must not count as a right answer.
            "accuracy": jnp.where(jnp.isfinite(logits_BK).all(-1), correct_B, jnp.nan),
            "loss": self.loss_fn(batch["targets"], logits_BK)["per_example"],
        }
