"""Multi-head attention in PyTorch. B batch, L queries, M keys, D width, N heads, S head size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from algoperf.workloads.common.attention import HIDDEN
from algoperf.workloads.pytorch import DropoutRate, dropout


def attend(
    q_BLD: Tensor,
    k_BMD: Tensor,
    v_BMD: Tensor,
    heads: int,
    *,
    visible_BLM: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    rate: DropoutRate = 0.0,
) -> Tensor:
    """Give `visible_BLM`, whose axes broadcast, or `causal`. `scale` is 1 / sqrt(S) if unset."""
    q_BNLS, k_BNMS, v_BNMS = (
        x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q_BLD, k_BMD, v_BMD)
    )
    bias = None
    if visible_BLM is not None:
        # A query that sees no key attends to all alike. It does so by being 0 and seeing them all:
        # CUDA's fused kernels round a row of HIDDEN so coarsely that its gradient can overflow.
        sees_none_B1L1 = ~visible_BLM[:, None].any(-1, keepdim=True)
        q_BNLS = torch.where(sees_none_B1L1, 0, q_BNLS)
        bias = torch.where(visible_BLM[:, None] | sees_none_B1L1, 0, HIDDEN).to(q_BLD)
    if isinstance(rate, Tensor):  # The fused kernels take only a number.
        assert not causal, "With a tensor as the rate, give a mask."
        scores_BNLM = (q_BNLS * (q_BNLS.shape[-1] ** -0.5 if scale is None else scale)) @ k_BNMS.mT
        weights_BNLM = (scores_BNLM if bias is None else scores_BNLM + bias).softmax(-1)
        y_BNLS = dropout(weights_BNLM, rate) @ v_BNMS
    else:
        y_BNLS = F.scaled_dot_product_attention(
            q_BNLS, k_BNMS, v_BNMS, bias, rate, is_causal=causal, scale=scale
        )
    return y_BNLS.transpose(1, 2).flatten(2)
