"""Implements multi-head attention in JAX.

In the names of arrays, B is the batch, L the queries, M the keys, N the heads and S the size of a
head.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from algoperf.workloads.common.attention import HIDDEN
from algoperf.workloads.jax import Pass


def attend(
    q_BLNS: Array,
    k_BMNS: Array,
    v_BMNS: Array,
    *,
    visible_BLM: Array | None = None,
    scale: float | Array | None = None,
    drop: Callable[[Array], Array] = lambda weights: weights,
) -> Array:
    """Returns softmax(scale * q k^T) v for each head.

    `visible_BLM` says which keys each query may attend to, and its axes broadcast. `scale` defaults
    to 1 / sqrt(S). `drop` is applied to the attention weights, for dropout.
    """
    q_BLNS = (q_BLNS * (q_BLNS.shape[-1] ** -0.5 if scale is None else scale)).astype(k_BMNS.dtype)
    scores_BNLM = jnp.einsum("blns,bmns->bnlm", q_BLNS, k_BMNS).astype(jnp.float32)
    if visible_BLM is not None:
        scores_BNLM = jnp.where(visible_BLM[:, None], scores_BNLM, HIDDEN)
    weights_BNLM = drop(jax.nn.softmax(scores_BNLM)).astype(v_BMNS.dtype)
    return jnp.einsum("bnlm,bmns->blns", weights_BNLM, v_BMNS)


def can_fuse(forward_pass: Pass, q_BLNS: Array, k_BMNS: Array) -> bool:
    """Returns whether this pass may use `attend_fused`, and cuDNN has a kernel for these sizes."""
    (_, queries, _, size), keys = q_BLNS.shape, k_BMNS.shape[1]
    has_kernel = size <= 128 and not (size % 8 or queries % 2 or keys % 2)
    return forward_pass.fuses_attention and has_kernel


def attend_fused(
    q_BLNS: Array, k_BMNS: Array, v_BMNS: Array, *, causal: bool = False, scale: float | None = None
) -> Array:
    """Computes attention with cuDNN's kernel, which takes bfloat16 and never stores the scores."""
    return jax.nn.dot_product_attention(
        q_BLNS, k_BMNS, v_BMNS, scale=scale, is_causal=causal, implementation="cudnn"
    )
