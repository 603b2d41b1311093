"""Computes the CTC loss and the eval outputs of the speech models in PyTorch.

In the names of tensors, B is the batch, T the frames, V the vocabulary, L the target tokens and S
the 2L + 1 states of CTC.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from algoperf import spec
from algoperf.backends.pytorch import unwrap_module
from algoperf.workloads.common.speech.base import SpeechWorkload
from algoperf.workloads.common.speech.layers.pytorch import Pair, recur
from algoperf.workloads.common.speech.wer import BLANK
from algoperf.workloads.pytorch import PyTorchWorkload

# This stands for the logarithm of a probability of 0. Unlike -inf, it leaves gradients finite.
_NEVER = -1e30


def fused_ctc(log_p_BTV: Tensor, ids_BL: Tensor, frames_B: Tensor, tokens_B: Tensor) -> Tensor:
    """Returns each example's CTC loss, from PyTorch's own kernel."""
    return F.ctc_loss(log_p_BTV.transpose(0, 1), ids_BL, frames_B, tokens_B, BLANK, "none")


def stepwise_ctc(log_p_BTV: Tensor, ids_BL: Tensor, frames_B: Tensor, tokens_B: Tensor) -> Tensor:
    """Returns each example's CTC loss, by the forward algorithm (Graves et al., 2006).

    The states are the target ids with a blank before, between and after them. `alpha` is the
    log-probability of all paths that are in a state at a frame.
    """
    ids_BS = F.pad(F.pad(ids_BL[..., None], (1, 0), value=BLANK).flatten(1), (0, 1), value=BLANK)
    (B, T, _), states_S = log_p_BTV.shape, torch.arange(ids_BS.shape[1], device=ids_BS.device)
    log_p_TBS = log_p_BTV.gather(2, ids_BS[:, None].expand(-1, T, -1)).transpose(0, 1)
    skip_BS = torch.where(ids_BS != _shifted(ids_BS, 2, BLANK), 0, _NEVER)
    start_BS = torch.where(states_S == 0, 0, _NEVER).repeat(B, 1)
    alpha_TBS = recur(_ctc_step, start_BS, log_p_TBS, skip_BS)
    last_1BS = (frames_B - 1).clamp(min=0)[None, :, None].expand_as(alpha_TBS[:1])
    is_end_BS = (states_S + 1) // 2 == tokens_B[:, None]
    loss_B = -torch.where(is_end_BS, alpha_TBS.gather(0, last_1BS)[0], _NEVER).logsumexp(1)
    return torch.where(loss_B > -_NEVER / 2, torch.inf, loss_B)


def _ctc_step(alpha_BS: Tensor, log_p_BS: Tensor, skip_BS: Tensor) -> Tensor:
    """Advances `alpha` by a frame, in which a path stays, moves on, or skips a blank."""
    paths = alpha_BS, _shifted(alpha_BS, 1, _NEVER), _shifted(alpha_BS, 2, _NEVER) + skip_BS
    return torch.stack(paths).logsumexp(0) + log_p_BS


def _shifted(x_BS: Tensor, by: int, value: float) -> Tensor:
    return F.pad(x_BS[:, :-by], (by, 0), value=value)


# The fused loss has shapes that depend on the data, and a compiler would unroll the stepwise one.
@torch.compiler.disable
def _ctc(log_p_BTV: Tensor, *ids_and_counts: Tensor) -> Tensor:
    """Returns the CTC loss from the fused kernel where that is suitable, or else step by step.

    Under XLA the fused kernel would run on the host, and on CUDA its gradient is not deterministic.
    """
    must_be_deterministic = log_p_BTV.is_cuda and torch.are_deterministic_algorithms_enabled()
    ctc = stepwise_ctc if must_be_deterministic or log_p_BTV.device.type == "xla" else fused_ctc
    return ctc(log_p_BTV, *ids_and_counts)


class Recogniser(SpeechWorkload, PyTorchWorkload):
    """Serves as the base class of the PyTorch workloads that recognise speech."""

    output_layer = "lin"
    uses_dropout = True

    def loss_fn(
        self,
        label_batch: Pair,
        logits_batch: Pair,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Returns the CTC loss. It counts tokens and, like the benchmark, ignores smoothing."""
        (ids_BL, id_paddings_BL), (logits_BTV, paddings_BT) = label_batch, logits_batch
        frames_B, tokens_B = (1 - paddings_BT).sum(1), (1 - id_paddings_BL).sum(1)
        whole_numbers = (x.long() for x in (ids_BL, frames_B, tokens_B))
        loss_B = _ctc(logits_BTV.log_softmax(-1), *whole_numbers)
        if mask_batch is not None:
            loss_B = torch.where(mask_batch > 0, loss_B * mask_batch, 0)
            tokens_B = tokens_B * mask_batch
        count = tokens_B.sum().clamp(min=1)
        return {"summed": loss_B.sum(), "n_valid_examples": count, "per_example": loss_B}

    def example_metrics(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> dict[str, Tensor]:
        """Returns the rows from which `SpeechTask.split_metrics` computes the error rates.

        "best" is the likeliest id of each frame, padded so that all batches have the same width.
        """
        # The model and the loss run uncompiled here, because an eval's many lengths would use up
        # the recompilations that training needs.
        outputs = self._eval_logits(unwrap_module(params), model_state, batch, rng)
        best_BT = torch.where(outputs[1] > 0, BLANK, outputs[0].argmax(-1))
        ids_BL, id_paddings_BL = batch["targets"]
        return {
            "loss": self._uncompiled_loss_fn(batch["targets"], outputs)["per_example"],
            "best": F.pad(
                best_BT, (0, self.task.max_outputs - best_BT.shape[1]), value=BLANK
            ).int(),
            "ids": ids_BL.int(),
            "tokens": (1 - id_paddings_BL).sum(1).int(),
        }
