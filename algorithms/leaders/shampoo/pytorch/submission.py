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

The blocks are divided among the ranks. Each rank keeps the state of its own blocks, and all ranks
gather the updates.

Under self-tuning, the values at the end of this file are used.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from algoperf import spec
from algoperf.training import common, pytorch, shampoo
from algoperf.training.pytorch import Tensors

get_batch_size = common.batch_sizes(librispeech_conformer=200, librispeech_deepspeech=224)
data_selection = common.data_selection


def inverse_root(matrix: Tensor, root: int, old: Tensor) -> Tensor:
    """Returns matrix^(-1 / root), or the previous root `old` if the result is not finite."""
    for dtype in (torch.float32, torch.float64):
        with contextlib.suppress(torch.linalg.LinAlgError):
            values, vectors = torch.linalg.eigh(matrix.to(dtype))
            values = values - values.min().clamp(max=0) + 1e-8
            if (result := (vectors * values ** (-1 / root)) @ vectors.T).isfinite().all():
                return result.float()
    return old


class Shampoo(pytorch.Rule):
    """Applies the update rule at the top of this file.

    `shares` lists the block indices of each rank, and `own` holds the state of this rank's blocks.
    """

    def __init__(self, params: Tensors, settings: shampoo.Settings) -> None:
        super().__init__(params)
        self.settings = settings
        self.rank, count = pytorch.ranks()
        blocks = self._blocks(params)
        self.shares = shampoo.divide([block.numel() for block in blocks], count)
        self.own = [self._new_state(blocks[number]) for number in self.shares[self.rank]]

    def update(self, params: Tensors, grads: Tensors, *_: Any, **group: Any) -> None:
        # The blocks are numbered over all parameters. One without a gradient stays as it is.
        blocks: Tensors = []
        gradients: dict[int, Tensor] = {}
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                gradients.update(enumerate(self._blocks([p.grad]), len(blocks)))
            blocks += self._blocks([p])
        directions = [
            self._direction(state, blocks[number], gradients[number], group["t"])
            if number in gradients
            else torch.zeros_like(blocks[number])
            for number, state in zip(self.shares[self.rank], self.own, strict=True)
        ]
        if len(self.shares) > 1:
            directions = self._gathered(directions, blocks)
        in_order = [blocks[number] for share in self.shares for number in share]
        torch._foreach_add_(in_order, directions, alpha=-group["lr"])

    def _blocks(self, tensors: Tensors) -> Tensors:
        """Returns the blocks of all the tensors, as views of them."""
        cuts = (shampoo.cut(tensor.shape, self.settings.block_size) for tensor in tensors)
        pairs = zip(tensors, cuts, strict=True)
        return [t.detach().view(shape)[at] for t, (shape, places) in pairs for at in places]

    def _new_state(self, block: Tensor) -> dict[str, Any]:
        sides = shampoo.sides(block.shape)
        return {name: block.new_zeros(block.shape) for name in self.settings.buffers} | {
            "factors": [block.new_zeros(side, side) for side in sides],
            "roots": [torch.eye(side, device=block.device) for side in sides],
        }

    def _direction(self, state: dict[str, Any], p: Tensor, g: Tensor, t: int) -> Tensor:
        """Updates one block's state, and returns its update without the learning rate."""
        s, factors, roots = self.settings, state["factors"], state["roots"]
        for axis, factor in enumerate(factors):
            unfolded = g.movedim(axis, 0).reshape(len(factor), -1)
            factor.addmm_(unfolded, unfolded.T, beta=s.b2, alpha=1 - s.b2)
            if t % s.root_period == 0:
                roots[axis] = inverse_root(
                    factor / (1 - s.b2**t), s.root or 2 * g.ndim, roots[axis]
                )
        direction = filtered = state["m"].lerp_(g, 1 - s.b1).lerp(g, 1 - s.b1) / (1 - s.b1**t)
        if s.graft == "adam" or not factors:
            direction = filtered / pytorch.adam_denominator([state["v"]], [g], s.b2, t)[0]
        if factors and t >= s.root_period:
            for root in roots:  # Each product moves the first axis to the end.
                filtered = torch.tensordot(filtered, root, ([0], [0]))
            direction = filtered * (direction.norm() / (filtered.norm() + 1e-16))
        direction = direction.add(p, alpha=s.weight_decay)
        if s.momentum:
            direction = direction.lerp(state["b"].lerp_(direction, 1 - s.momentum), s.momentum)
        return direction

    def _gathered(self, directions: Tensors, blocks: Tensors) -> Tensors:
        """Exchanges the updates between the ranks, and returns them all, rank by rank."""
        sizes = [[blocks[number].numel() for number in share] for share in self.shares]
        rows = blocks[0].new_zeros(len(sizes), max(map(sum, sizes)))
        parts = [row[: sum(counts)].split(counts) for row, counts in zip(rows, sizes, strict=True)]
        for part, direction in zip(parts[self.rank], directions, strict=True):
            part.copy_(direction.flatten())
        torch.distributed.all_gather(list(rows), rows[self.rank].clone())
        pairs = (
            pair
            for rank_pair in zip(parts, self.shares, strict=True)
            for pair in zip(*rank_pair, strict=True)
        )
        return [part.view(blocks[number].shape) for part, number in pairs]


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    optimizer = Shampoo(list(model_params.parameters()), shampoo.Settings.of(h))
    horizon = int(getattr(h, "step_hint_factor", 1) * workload.step_hint)
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, horizon)
    return pytorch.optimizer_state(optimizer, schedule)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    pytorch.update_params,
    learning_rate=0.0017486387539278373,
    one_minus_beta1=0.06733926164,
    beta2=1 - 0.00448403102,
    weight_decay=0.08121616522670176,
    warmup_factor=0.02,
    dropout_rate=0.1,
)
