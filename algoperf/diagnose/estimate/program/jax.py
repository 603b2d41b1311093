"""Traces a JAX function to a jaxpr, and reads its donations, FLOPs and live arrays from that."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core


@dataclass(frozen=True)
class Program:
    """Holds a function that was traced to a jaxpr.

    `arrays` is the flat list of its array arguments. `result` is the tree that it returned, with
    each array replaced by its shape and type.
    """

    jaxpr: core.ClosedJaxpr
    arrays: list[jax.ShapeDtypeStruct]
    result: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *trees: Any) -> "Program":
        """Traces `function(*trees)`. Its arguments and result need not hold only arrays."""
        results = []

        def on_arrays(*arrays: Any) -> list[Any]:
            results.append(function(*_with_arrays(trees, arrays)))
            return arrays_in(results[0])

        jaxpr = jax.make_jaxpr(on_arrays)(*arrays_in(trees))
        return cls(jaxpr, arrays_in(trees), shapes_of(results[0]))

    def donated(self) -> list[int]:
        """Returns the positions of the arguments that the function donates to a jitted call."""
        donated_ids = {
            id(variable)
            for equation in self.jaxpr.eqns
            for variable, is_donated in zip(
                equation.invars, equation.params.get("donated_invars", ()), strict=False
            )
            if is_donated
        }
        return [
            n for n, variable in enumerate(self.jaxpr.jaxpr.invars) if id(variable) in donated_ids
        ]

    def peak_between_calls(self, size: Callable[[Any], int]) -> int:
        """Returns the peak bytes of the arrays that pass between top-level operations and `jit`s.

        In a step that is not jitted as a whole, XLA cannot fuse those arrays away. An argument
        lives to the end unless it is donated. `size` gives an array's bytes on one device.
        """
        jaxpr, donated = self.jaxpr.jaxpr, self.donated()
        last_use = {id(v): n for n, equation in enumerate(jaxpr.eqns) for v in equation.invars}
        never_freed = [v for n, v in enumerate(jaxpr.invars) if n not in donated] + list(
            jaxpr.outvars
        )
        last_use |= {id(v): len(jaxpr.eqns) for v in never_freed}
        live = {id(v): size(v.aval) for v in jaxpr.invars}
        peak = 0
        for n, equation in enumerate(jaxpr.eqns):
            is_donated = equation.params.get("donated_invars", ())
            for variable in itertools.compress(equation.invars, is_donated):
                live.pop(id(variable), None)
            live |= {id(v): size(v.aval) for v in equation.outvars}
            peak = max(peak, sum(live.values()))
            for variable in (*equation.invars, *equation.outvars):
                if last_use.get(id(variable), n) == n:
                    live.pop(id(variable), None)
        return peak

    @property
    def flops(self) -> int:
        return _flops(self.jaxpr.jaxpr)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def arrays_in(tree: Any) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(tree)))


def _with_arrays(tree: Any, arrays: Any) -> Any:
    """Returns the tree with its arrays replaced, in order, by `arrays`."""
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if is_array(leaf) else leaf, tree)


def shapes_of(tree: Any) -> Any:
    """Returns the tree with each array replaced by its shape and type."""

    def shape_of(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)

    return _with_arrays(tree, map(shape_of, arrays_in(tree)))


def _flops(jaxpr: core.Jaxpr) -> int:
    """Counts the FLOPs of the matrix products and convolutions.

    XLA's own count will not do, because it includes the body of a loop only once.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
        if name == "dot_general":
            summed = (shapes[0][axis] for axis in options["dimension_numbers"][0][0])
            total += 2 * math.prod(shapes[-1]) * math.prod(summed)
        elif name == "conv_general_dilated":
            outputs = shapes[1][options["dimension_numbers"].rhs_spec[0]]
            # A dilated input is mostly zeros, which are not multiplied.
            products_per_output = (
                math.prod(shapes[1]) // outputs / math.prod(options["lhs_dilation"])
            )
            total += int(2 * math.prod(shapes[-1]) * products_per_output)
        repeats = options["mesh"].size if name == "shard_map" else options.get("length", 1)
        inner = [_flops(body) for body in core.jaxprs_in_params(options)]
        total += repeats * max(inner, default=0)
    return total
