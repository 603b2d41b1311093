"""Shampoo's settings, and how it cuts tensors into blocks, for both frameworks."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from algoperf import spec

_TOO_LONG = 1_000_000  # A tensor with such an axis, as Criteo's embedding has, just gets Adam.


@dataclass(frozen=True, kw_only=True)
class Settings:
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
        optional = "momentum", "graft", "root", "root_period", "block_size"
        settings = {name: getattr(h, name) for name in optional if hasattr(h, name)}
        if settings.get("graft", "adam") not in ("adam", "sgd"):
            raise ValueError(f"The hyperparameter graft is {settings['graft']!r}, not adam or sgd.")
        return cls(b1=1 - h.one_minus_beta1, b2=h.beta2, weight_decay=h.weight_decay, **settings)

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("m", "v", "b") if self.momentum else ("m", "v")


@functools.cache
def cut(shape: tuple[int, ...], limit: int) -> tuple[tuple[int, ...], list[tuple[slice, ...]]]:
    """A shape to view a tensor in, and the place of each block in that view.

    Axes of length 1 are dropped, and neighbours are merged from the left while they fit the limit.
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
    """The size of each of a block's factors."""
    return block_shape if max(block_shape) < _TOO_LONG else ()


def divide(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """The numbers of each rank's blocks. The largest left goes to the rank that has least."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        rank = totals.index(min(totals))
        shares[rank].append(number)
        totals[rank] += sizes[number]
    return shares
