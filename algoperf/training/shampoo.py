"""Holds what Shampoo needs in both frameworks: its settings, and how it cuts tensors up.

The update rule itself is in algorithms/leaders/shampoo/.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from algoperf import spec

__all__ = ["Settings", "cut", "divide", "sides"]

# A tensor with an axis this long, such as Criteo's embedding, is updated by Adam alone.
_TOO_LONG = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds Shampoo's hyperparameters.

    Args:
        b1: The decay rate of the gradient's average.
        b2: The decay rate of the factors, and of Adam's second moment.
        weight_decay: The decoupled weight decay.
        momentum: The Nesterov momentum on the final direction, or 0 for none.
        graft: The method that sets the length of each block's step: "adam" or "sgd".
        root: The order of the factors' inverse root, or 0 for twice the block's number of axes.
        root_period: The number of steps between computations of the inverse roots.
        block_size: The greatest length of a block along any axis.

    >>> Settings(b1=0.9, b2=0.999, weight_decay=0.1, momentum=0.5).buffers
    ('m', 'v', 'b')
    """

    b1: float
    b2: float
    weight_decay: float
    momentum: float = 0.0
    graft: str = "adam"
    root: int = 0
    root_period: int = 100
    block_size: int = 1024

    @classmethod
    def of(cls, h: spec.Hyperparameters) -> "Settings":
        """Reads the settings from a trial's hyperparameters, with defaults for optional ones."""
        optional = "momentum", "graft", "root", "root_period", "block_size"
        settings = {name: getattr(h, name) for name in optional if hasattr(h, name)}
        if settings.get("graft", "adam") not in ("adam", "sgd"):
            raise ValueError(f"The hyperparameter graft is {settings['graft']!r}. Use adam or sgd.")
        return cls(b1=1 - h.one_minus_beta1, b2=h.beta2, weight_decay=h.weight_decay, **settings)

    @property
    def buffers(self) -> tuple[str, ...]:
        """Returns the names of the state tensors that have each block's shape."""
        return ("m", "v", "b") if self.momentum else ("m", "v")


@functools.cache
def cut(shape: tuple[int, ...], limit: int) -> tuple[tuple[int, ...], list[tuple[slice, ...]]]:
    """Returns a shape in which to view a tensor, and the slices of each block in that view.

    Axes of length 1 are dropped, and neighbouring axes are merged from the left while they fit.

    Args:
        shape: The tensor's shape.
        limit: The greatest length of a block along any axis.

    >>> view, blocks = cut((2048, 512, 1, 1), 1024)
    >>> view, len(blocks)
    ((2048, 512), 2)
    """
    axes = [1]
    for length in shape:
        if axes[-1] == 1 or length == 1 or axes[-1] * length <= limit:
            axes[-1] *= length
        else:
            axes.append(length)
    step = limit if sides(axes) else max(axes)
    pieces = ([slice(at, at + step) for at in range(0, length, step)] for length in axes)
    return tuple(axes), list(itertools.product(*pieces))


def sides(block_shape: Sequence[int]) -> Sequence[int]:
    """Returns the size of each of a block's square factors. A huge block gets no factors.

    Args:
        block_shape: The block's shape.

    >>> sides((1024, 512)), sides((4_194_304, 128))
    ((1024, 512), ())
    """
    return block_shape if max(block_shape) < _TOO_LONG else ()


def divide(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Divides blocks evenly among ranks, and returns the indices of each rank's blocks.

    The largest remaining block always goes to the rank that has the least so far.

    Args:
        sizes: The number of elements in each block.
        ranks: The number of ranks.

    >>> divide([5, 9, 3], 2)
    [[1], [0, 2]]
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        rank = totals.index(min(totals))
        shares[rank].append(number)
        totals[rank] += sizes[number]
    return shares
