"""Trains with Muon (Jordan et al., 2024), which orthogonalises the momentum of each matrix.

At each step, each matrix or kernel p with gradient g is updated as follows:

    m <- muon_beta m + (1 - muon_beta) g
    U = (1 - muon_beta) g + muon_beta m if `nesterov` is set, and otherwise m
    X = five Newton-Schulz iterations on U, which bring its singular values close to 1
    p <- p - lr muon_factor (X max(1, sqrt(fan_out / fan_in)) + muon_weight_decay p)

A kernel is first flattened to the matrix [first axis, rest]. Embeddings and vectors are updated by
NAdamW instead. The learning rate lr warms up linearly, and then follows a cosine to 0 at the
workload's step hint.

Under self-tuning, the values at the end of this file are used.
"""

from typing import Any

import jax.numpy as jnp
import optax
from algoperf.algorithms.baselines.external_tuning.jax_nadamw_full_budget import scale_by_nadam
from jax import Array, tree, tree_util

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
data_selection = common.data_selection


def orthogonalised(matrix: Array) -> Array:
    """Returns the matrix with its singular values brought close to 1, by Newton-Schulz."""
    x = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    x = x / (jnp.linalg.norm(x) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x


def _direction(u: Array, p: Array) -> Array:
    """Returns the orthogonalised momentum of one parameter, scaled for its shape."""
    fan_in, fan_out = len(u), u[0].size
    return orthogonalised(u.reshape(fan_in, -1)).reshape(p.shape) * max(1, fan_out / fan_in) ** 0.5


def _is_matrix(path: Any, p: Array) -> bool:
    return p.ndim > 1 and "embed" not in tree_util.keystr(path).lower()


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    matrices = optax.chain(
        optax.trace(h.muon_beta, h.nesterov),
        optax.scale(1 - h.muon_beta),
        optax.stateless_with_tree_map(_direction),
        optax.add_decayed_weights(h.muon_weight_decay),
        optax.scale(h.muon_factor),
    )
    others = optax.chain(
        scale_by_nadam(1 - h.one_minus_beta1, h.beta2), optax.add_decayed_weights(h.weight_decay)
    )
    labels = tree.map_with_path(_is_matrix, model_params)
    direction = optax.partition({True: matrices, False: others}, labels)
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    jax.update_params,
    learning_rate=0.0001357495179,
    muon_factor=28.61130298,
    muon_beta=0.9560745273,
    nesterov=False,
    muon_weight_decay=0.02397563985,
    one_minus_beta1=1 - 0.96586744,
    beta2=0.8629173173,
    weight_decay=0.01275028385,
    warmup_factor=0.0,
    dropout_rate=0.0,
    label_smoothing=0.0,
)
