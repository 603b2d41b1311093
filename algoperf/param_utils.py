"""Finds the shapes and types of a model's parameters. A type is inferred from the name.

>>> import numpy as np
>>> shapes = jax_param_shapes({"Dense_0": {"kernel": np.zeros((4, 2)), "bias": np.zeros(2)}})
>>> shapes
{'Dense_0': {'kernel': ShapeTuple((4, 2)), 'bias': ShapeTuple((2,))}}
>>> jax_param_types(shapes)["Dense_0"]["kernel"].name
'WEIGHT'
>>> pytorch_param_types({"bn1.weight": ShapeTuple((64,))})["bn1.weight"].name
'BATCH_NORM_SCALE'
"""

from collections.abc import Mapping
from typing import Any

from algoperf.spec import ParameterShapeTree, ParameterType, ParameterTypeTree, ShapeTuple

__all__ = ["jax_param_shapes", "jax_param_types", "pytorch_param_shapes", "pytorch_param_types"]

# The first match wins, so "kv_proj" has to come before "v_proj".
_ATTENTION_PARTS = {
    "bias": ParameterType.ATTENTION_BIAS,
    "scale": ParameterType.WEIGHT,
    "in_proj": ParameterType.ATTENTION_QKV,
    "qkv": ParameterType.ATTENTION_QKV,
    "kv_proj": ParameterType.ATTENTION_KV,
    "k_proj": ParameterType.ATTENTION_K,
    "key": ParameterType.ATTENTION_K,
    "q_proj": ParameterType.ATTENTION_Q,
    "query": ParameterType.ATTENTION_Q,
    "v_proj": ParameterType.ATTENTION_V,
    "value": ParameterType.ATTENTION_V,
    "out": ParameterType.ATTENTION_OUT,
}
_PARTS = {
    "batch_norm": {
        "weight": ParameterType.BATCH_NORM_SCALE,
        "scale": ParameterType.BATCH_NORM_SCALE,
        "bias": ParameterType.BATCH_NORM_BIAS,
    },
    "layer_norm": {
        "weight": ParameterType.LAYER_NORM_SCALE,
        "scale": ParameterType.LAYER_NORM_SCALE,
        "bias": ParameterType.LAYER_NORM_BIAS,
    },
    "conv": {"bias": ParameterType.BIAS, "": ParameterType.CONV_WEIGHT},
    "embedding": {"": ParameterType.EMBEDDING},
    "attention": _ATTENTION_PARTS,
    "dense": {"bias": ParameterType.BIAS, "": ParameterType.WEIGHT},
}


def pytorch_param_shapes(model: Any) -> ParameterShapeTree:
    """Returns the `ShapeTuple` of each parameter, by the parameter's name.

    Args:
        model: A torch.nn.Module.
    """
    return {name: ShapeTuple(tuple(p.shape)) for name, p in model.named_parameters()}


def pytorch_param_types(param_shapes: ParameterShapeTree) -> ParameterTypeTree:
    """Returns the `ParameterType` of each parameter, by the parameter's name.

    Args:
        param_shapes: The result of `pytorch_param_shapes`. Only its names are used.
    """
    return {name: _type_of(name, _pytorch_layer(name)) for name in param_shapes}


def jax_param_shapes(params: Mapping[str, Any]) -> ParameterShapeTree:
    """Returns nested dicts like the parameters, with a `ShapeTuple` in place of each array.

    Args:
        params: A Flax model's nested mapping of parameters.
    """
    return {
        key: jax_param_shapes(node) if isinstance(node, Mapping) else ShapeTuple(tuple(node.shape))
        for key, node in params.items()
    }


def jax_param_types(param_shapes: Mapping[str, Any], parent_name: str = "") -> ParameterTypeTree:
    """Returns nested dicts like the parameters, with a `ParameterType` in place of each array.

    The keys are exactly the parameters', so `jax.tree.map` can take both trees together.

    Args:
        param_shapes: The result of `jax_param_shapes`, or a part of it.
        parent_name: The path of that part in the whole tree.
    """
    parent = parent_name.lower()
    return {
        key: jax_param_types(node, f"{parent}/{key}")
        if isinstance(node, Mapping)
        else _jax_type(parent, key.lower())
        for key, node in param_shapes.items()
    }


def _pytorch_layer(name: str) -> str:
    """Returns the key in `_PARTS` of the layer that a parameter's name suggests."""
    matches = {
        "batch_norm": "bn" in name,
        "layer_norm": "norm" in name or "ln" in name,
        "conv": "conv" in name,
        "embedding": "embed" in name and "weight" in name,
        "attention": "attn" in name or "attention" in name,
    }
    return next((layer for layer, matched in matches.items() if matched), "dense")


def _jax_type(parent: str, leaf: str) -> ParameterType:
    matches = {
        "batch_norm": "batchnorm" in parent or "bn" in parent,
        "layer_norm": "layernorm" in parent or "ln" in parent,
        "conv": "conv" in parent,
        "embedding": "embedding" in leaf or ("embedding" in parent and leaf == "kernel"),
        "attention": "attention" in parent,
    }
    layer = next((layer for layer, matched in matches.items() if matched), "dense")
    # Only attention has the role in the layer's name, as in "query/kernel".
    return _type_of(f"{parent}/{leaf}" if layer == "attention" else leaf, layer)


def _type_of(name: str, layer: str) -> ParameterType:
    for part, parameter_type in _PARTS[layer].items():
        if part in name:
            return parameter_type
    raise ValueError(
        f"The parameter {name!r} seems to belong to a {layer} layer, where its name must contain "
        f"one of: {', '.join(_PARTS[layer])}. Rename the parameter or the layer."
    )
