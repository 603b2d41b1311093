"""Computes the CTC loss and the eval outputs of the speech models in JAX.

In the names of arrays, B is the batch, T the frames and L the target tokens.
"""

import jax.numpy as jnp
import optax
from jax import Array

from algoperf import spec
from algoperf.data.datasets.librispeech import SAMPLES_PER_OUTPUT
from algoperf.workloads.common.speech.base import SpeechWorkload
from algoperf.workloads.common.speech.layers.jax import Pair
from algoperf.workloads.common.speech.wer import BLANK
from algoperf.workloads.jax import JaxWorkload, Pass


class Recogniser(SpeechWorkload, JaxWorkload):
    """Serves as the base class of the JAX workloads that recognise speech."""

    output_layer = "Dense_0"

    def example_inputs(self) -> Pair:
        return (jnp.zeros((1, SAMPLES_PER_OUTPUT)),) * 2

    def pass_for_mode(self, mode: spec.ForwardPassMode, update_batch_norm: bool) -> Pass:
        """Follows the benchmark, whose speech models also train if `update_batch_norm` is set."""
        training = mode is spec.ForwardPassMode.TRAIN or update_batch_norm
        return Pass(training=training, use_running_average=not training)

    def loss_fn(
        self,
        label_batch: Pair,
        logits_batch: Pair,
        mask_batch: Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Array]:
        """Returns the CTC loss. It counts tokens and, like the benchmark, ignores smoothing."""
        ids_BL, id_paddings_BL = label_batch
        loss_B = optax.ctc_loss(*logits_batch, ids_BL.astype(int), id_paddings_BL, blank_id=BLANK)
        tokens_B = (1 - id_paddings_BL).sum(1)
        if mask_batch is not None:
            loss_B, tokens_B = loss_B * mask_batch, tokens_B * mask_batch
        count = jnp.maximum(tokens_B.sum(), 1)
        return {"summed": loss_B.sum(), "n_valid_examples": count, "per_example": loss_B}

    def _output_metrics(self, outputs: Pair, batch: spec.Batch) -> dict[str, Array]:
        """Returns the rows from which `SpeechTask.split_metrics` computes the error rates.

        "best" is the likeliest id of each frame, padded so that all batches have the same width.
        """
        best_BT = jnp.where(outputs[1] > 0, BLANK, outputs[0].argmax(-1))
        pad_widths = (0, 0), (0, self.task.max_outputs - best_BT.shape[1])
        ids_BL, id_paddings_BL = batch["targets"]
        return {
            "loss": self.loss_fn(batch["targets"], outputs)["per_example"],
            "best": jnp.pad(best_BT, pad_widths, constant_values=BLANK),
            "ids": ids_BL.astype(int),
            "tokens": (1 - id_paddings_BL).sum(1).astype(int),
        }
