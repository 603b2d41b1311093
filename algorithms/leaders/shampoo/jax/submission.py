"""Trains with Distributed Shampoo (Gupta et al., 2018; Shi et al., 2023).

Shampoo preconditions the gradient along each of its axes. The length of the step is taken from
NAdam or SGD, which is called grafting. Each tensor is cut into blocks of at most `block_size` on a
side. At step t, counted from 1, a block p with n axes and gradient g is updated as follows:

    L_i <- b2 L_i + (1 - b2) G_i G_i^T, where G_i is g unfolded into a matrix along axis i
    P_i = (L_i / (1 - b2^t))^(-1 / root), recomputed every `root_period` steps
    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    M = (b1 m + (1 - b1) g) / (1 - b1^t)
    A = M / (sqrt(v / (1 - b2^t)) + eps), or just M if `graft` is "sgd"
    S = M multiplied by P_i along each axis i, and then scaled to the norm of A
    D = S + weight_decay p
    b <- momentum b + (1 - momentum) D
    p <- p - lr ((1 - momentum) D + momentum b)

Until the first P_i are computed, S is A. A `root` of 0 means 2n. Here b1 is 1 - `one_minus_beta1`
and b2 is `beta2`. The learning rate lr warms up linearly, and then follows a cosine to 0 at
`step_hint_factor` times the step hint.

The inverse roots, which are most of the work, are divided among the devices.

Under self-tuning, the values at the end of this file are used.
"""

import collections
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, P, lax, shard_map, tree, vmap

from algoperf import spec
from algoperf.jax_sharding_utils import get_batch_dim_sharding
from algoperf.training import common, jax, shampoo

get_batch_size = common.batch_sizes(librispeech_conformer=200, librispeech_deepspeech=224)
data_selection = common.data_selection


def inverse_root(matrix: Array, root: Array, old: Array) -> Array:
    """Returns matrix^(-1 / root), or the previous root `old` if the result is not finite."""
    values, vectors = jnp.linalg.eigh(matrix)
    values = values - jnp.minimum(values.min(), 0) + 1e-8
    result = jnp.matmul(vectors * values ** (-1 / root), vectors.T, precision="highest")
    return jnp.where(jnp.isfinite(result).all(), result, old)


def _renewed_roots(states: list[Any], correction: Array, root: int) -> list[list[Array]]:
    """Recomputes the inverse roots P_i of all blocks.

    Factors of the same size are stacked, and each device takes its share of each stack.
    """
    roots, by_size = [list(state["roots"]) for state in states], collections.defaultdict(list)
    for number, state in enumerate(states):
        for axis, factor in enumerate(state["factors"]):
            job = factor / correction, root or 2.0 * len(roots[number]), roots[number][axis]
            by_size[len(factor)].append((number, axis, job))
    mesh = get_batch_dim_sharding().mesh
    solve = shard_map(vmap(inverse_root), mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for group in by_size.values():
        jobs = [job for *_, job in group] + [group[0][2]] * (-len(group) % mesh.size)
        results = solve(*map(jnp.array, zip(*jobs, strict=True)))
        for (number, axis, _), result in zip(group, results, strict=False):
            roots[number][axis] = result
    return roots


def scale_by_shampoo(s: shampoo.Settings) -> optax.GradientTransformation:
    """Returns the transformation from gradients to the update, without the learning rate."""

    def blocks(tensors: Any) -> list[Array]:
        cuts = ((t, *shampoo.cut(t.shape, s.block_size)) for t in tree.leaves(tensors))
        return [t.reshape(shape)[at] for t, shape, places in cuts for at in places]

    def joined(parts: list[Array], like: Any) -> Any:
        def join(p: Array) -> Array:
            shape, places = shampoo.cut(p.shape, s.block_size)
            whole = jnp.zeros(shape)
            for at in places:
                whole = whole.at[at].set(parts.pop(0))
            return whole.reshape(p.shape)

        return tree.map(join, like)

    def new_state(block: Array) -> dict[str, Any]:
        sides = shampoo.sides(block.shape)
        return {name: jnp.zeros_like(block) for name in s.buffers} | {
            "factors": [jnp.zeros((side, side)) for side in sides],
            "roots": [jnp.eye(side) for side in sides],
        }

    def direction(state: dict[str, Any], p: Array, g: Array, t: Array) -> Array:
        state["m"] = s.b1 * state["m"] + (1 - s.b1) * g
        d = filtered = (s.b1 * state["m"] + (1 - s.b1) * g) / (1 - s.b1**t)
        if s.graft == "adam" or not state["roots"]:
            state["v"] = s.b2 * state["v"] + (1 - s.b2) * g**2
            d = filtered / (jnp.sqrt(state["v"] / (1 - s.b2**t)) + 1e-8)
        if state["roots"]:
            for root in state["roots"]:  # Each product moves the first axis to the end.
                filtered = jnp.tensordot(filtered, root, (0, 0))
            grafted = filtered * (jnp.linalg.norm(d) / (jnp.linalg.norm(filtered) + 1e-16))
            d = jnp.where(t >= s.root_period, grafted, d)
        d += s.weight_decay * p
        if s.momentum:
            state["b"] = s.momentum * state["b"] + (1 - s.momentum) * d
            d = (1 - s.momentum) * d + s.momentum * state["b"]
        return d

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        t, states, gradients = state[0] + 1, tree.map(lambda leaf: leaf, state[1]), blocks(grads)
        for block_state, g in zip(states, gradients, strict=True):
            for axis, factor in enumerate(block_state["factors"]):
                unfolded = jnp.moveaxis(g, axis, 0).reshape(len(factor), -1)
                block_state["factors"][axis] = s.b2 * factor + (1 - s.b2) * unfolded @ unfolded.T
        roots = lax.cond(
            t % s.root_period == 0,
            lambda: _renewed_roots(states, 1 - s.b2**t, s.root),
            lambda: [block_state["roots"] for block_state in states],
        )
        states = [
            block_state | {"roots": new} for block_state, new in zip(states, roots, strict=True)
        ]
        triples = zip(states, blocks(params), gradients, strict=True)
        return joined([direction(*triple, t) for triple in triples], params), (t, states)

    return optax.GradientTransformation(
        lambda params: (jnp.int32(0), list(map(new_state, blocks(params)))), update
    )


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    direction = scale_by_shampoo(shampoo.Settings.of(h))
    horizon = int(getattr(h, "step_hint_factor", 1) * workload.step_hint)
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, horizon)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    jax.update_params,
    learning_rate=0.0017486387539278373,
    one_minus_beta1=0.06733926164,
    beta2=1 - 0.00448403102,
    weight_decay=0.08121616522670176,
    warmup_factor=0.02,
    dropout_rate=0.1,
)
