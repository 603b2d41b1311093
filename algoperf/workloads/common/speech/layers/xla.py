"""Runs a recurrence as one loop of an XLA program.

Unrolled, 20 frames take half a minute to compile. torch_xla's public `scan` does not serve, because
it needs JAX under SPMD, and would keep a copy of `fixed` for each frame.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_xla.experimental.scan import _scan_impl_pytree as loop


class Recurrence(torch.autograd.Function):
    """Implements `recur` for XLA, as one loop forwards and one backwards.

    `fixed` is carried through the loop beside the state. Otherwise XLA would compute everything
    that led to it inside the loop. A name that starts with `d_` is a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, step: Callable[..., Tensor], first: Tensor, xs: Tensor, fixed: Tensor
    ) -> Tensor:
        def advance(carry: tuple[Tensor, Tensor], x: Tensor) -> Any:
            state = step(carry[0], x, carry[1])
            return (state, carry[1]), state.clone()

        _, states = loop(advance, (first, fixed), xs)
        ctx.step = step
        ctx.save_for_backward(first, xs, fixed, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        def retreat(carry: tuple[Tensor, ...], frame: tuple[Tensor, ...]) -> Any:
            (d_state, d_fixed, fixed), (previous, x, d_output) = carry, frame
            with torch.enable_grad():
                inputs = [tensor.detach().requires_grad_() for tensor in (previous, x, fixed)]
                d_previous, d_x, d_fixed_step = torch.autograd.grad(
                    ctx.step(*inputs), inputs, d_state + d_output
                )
            return (d_previous, d_fixed + d_fixed_step, fixed), d_x

        first, xs, fixed, states = ctx.saved_tensors
        frames = torch.cat([first[None], states[:-1]]), xs, d_states
        initial_carry = torch.zeros_like(first), torch.zeros_like(fixed), fixed
        (d_first, d_fixed, _), d_xs = loop(retreat, initial_carry, frames, reverse=True)
        return None, d_first, d_xs, d_fixed
