"""Implements multi-head attention in PyTorch.

In the names of tensors, B is the batch, L the queries, M the keys, D the model's width, N the heads
and S the size of a head.
"""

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
    """Splits the inputs into heads, computes softmax(scale * q k^T) v, and joins the heads again.

    To mask keys, either set `causal` or give `visible_BLM`, which says which keys each query may
    attend to, and whose axes broadcast. `scale` defaults to 1 / sqrt(S). `rate` is the rate of
    dropout on the attention weights.
    """
    q_BNLS, k_BNMS, v_BNMS = (
        x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q_BLD, k_BMD, v_BMD)
    )
    bias = None
    if visible_BLM is not None:
        # A query whose keys are all masked must attend to all of them equally. A row of HIDDEN
        # would do that, but CUDA's fused kernels round it so coarsely that its gradient can
        # overflow. So such a query is set to 0, and its keys are unmasked.
        sees_none_B1L1 = ~visible_BLM[:, None].any(-1, keepdim=True)
        q_BNLS = torch.where(sees_none_B1L1, 0, q_BNLS)
        bias = torch.where(visible_BLM[:, None] | sees_none_B1L1, 0, HIDDEN).to(q_BLD)
    if isinstance(rate, Tensor):  # The fused kernels accept only a number as the rate.
        assert not causal, "When the dropout rate is a tensor, pass visible_BLM in place of causal."
        scores_BNLM = (q_BNLS * (q_BNLS.shape[-1] ** -0.5 if scale is None else scale)) @ k_BNMS.mT
        weights_BNLM = (scores_BNLM if bias is None else scores_BNLM + bias).softmax(-1)
        y_BNLS = dropout(weights_BNLM, rate) @ v_BNMS
    else:
        y_BNLS = F.scaled_dot_product_attention(
            q_BNLS, k_BNMS, v_BNMS, bias, rate, is_causal=causal, scale=scale
        )
    return y_BNLS.transpose(1, 2).flatten(2)
