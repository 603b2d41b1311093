"""Finds the shapes and types of a model's parameters. A type is inferred from the name.

The answer is the reference's wherever it has one. For a name that it refuses, we guess.

>>> import numpy as np
>>> shapes = jax_param_shapes({"Dense_0": {"kernel": np.zeros((4, 2)), "bias": np.zeros(2)}})
>>> shapes
{'Dense_0': {'kernel': ShapeTuple((4, 2)), 'bias': ShapeTuple((2,))}}
>>> jax_param_types(shapes)["Dense_0"]["kernel"].name
'WEIGHT'
>>> pytorch_param_types({"bn1.weight": ShapeTuple((64,))})["bn1.weight"].name
'BATCH_NORM_SCALE'
"""

import re
from collections.abc import Iterable, Mapping, Sequence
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

# These patterns are for guessing. Each must match whole words of a name, and the first match wins.
_ATTENTION_WORDS = {
    "w?qkv|query key value|c attn|in proj|w pack": ParameterType.ATTENTION_QKV,
    "w?kv|key value": ParameterType.ATTENTION_KV,
    "w?q|query|queries": ParameterType.ATTENTION_Q,
    "w?k|keys?": ParameterType.ATTENTION_K,
    "w?v|values?": ParameterType.ATTENTION_V,
    r"w?o|out|output|(?<!gate )proj|projection|dense(?! \d)": ParameterType.ATTENTION_OUT,
}
_EMBEDDING_WORDS = r"\w*emb|\w*embed\w*|wte|wpe|(cls|class|mask|reg) token"
_LINEAR_CLASS = r"linear|dense|conv|einsum"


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
    return {
        name: _type_of(name, _pytorch_layer(name)) or guess_type(name.split("."))
        for name in param_shapes
    }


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
        else _jax_type(parent, key.lower()) or guess_type([*parent.split("/"), key.lower()])
        for key, node in param_shapes.items()
    }


def reference_knows_pytorch_names(names: Iterable[str]) -> bool:
    """Tells whether the reference has a type for each of these parameter names."""
    return all(_type_of(name, _pytorch_layer(name)) for name in names)


def reference_knows_jax_paths(paths: Iterable[Sequence[str]]) -> bool:
    """Tells whether the reference has a type for the parameter at each of these paths."""
    return all(_jax_type("/".join(path[:-1]).lower(), path[-1].lower()) for path in paths)


def guess_type(
    path: Sequence[str], classes: Mapping[tuple[str, ...], type] | None = None, ndim: int = 1
) -> ParameterType:
    """Returns the likeliest type of a parameter of any model, in either framework.

    Args:
        path: The names of the layers that lead to the parameter, and then its own name.
        classes: The class of each of the model's layers by its path, as far as they are known.
        ndim: The number of the parameter's axes.
    """

    def class_names(layer_path: Sequence[str]) -> str:
        layer_class = (classes or {}).get(tuple(layer_path))
        return " ".join(cls.__name__.lower() for cls in getattr(layer_class, "__mro__", ()))

    layer = class_names(path[:-1])
    is_bias = _has_words(r"bias\w*|b|beta|offset", path[-1:])
    # A layer's class says more than its name, so names count only outside the usual linear layers.
    telling_names = () if re.search(_LINEAR_CLASS, layer) else path[-2:]
    if "batchnorm" in layer or (ndim == 1 and _has_words("bn|batch ?norm", telling_names)):
        return ParameterType.BATCH_NORM_BIAS if is_bias else ParameterType.BATCH_NORM_SCALE
    if re.search(r"norm(\dd)?\b", layer) or (
        ndim == 1 and _has_words(r"ln|\w*norm", telling_names)
    ):
        return ParameterType.LAYER_NORM_BIAS if is_bias else ParameterType.LAYER_NORM_SCALE
    is_table = re.search(r"embed(ding|dingbag)?\b", layer)
    if ndim > 1 and (is_table or _has_words(_EMBEDDING_WORDS, telling_names)):
        return ParameterType.EMBEDDING
    if ndim > 2 and ("conv" in layer or _has_words(r"conv\w*", telling_names)):
        return ParameterType.CONV_WEIGHT  # GPT-2's `Conv1D` is a linear layer, with two axes.
    for depth in reversed(range(len(path))):
        outer_names, inner_names = path[:depth], path[depth:]
        is_attention = re.search(
            "attention|attn", f"{class_names(outer_names)} {outer_names[-1:]}", re.I
        )
        if is_attention and not _has_words("c attn", outer_names[-1:]):
            if _has_words("mlp|ffn?|feed ?forward", inner_names):
                break
            roles = (
                role for words, role in _ATTENTION_WORDS.items() if _has_words(words, inner_names)
            )
            return ParameterType.ATTENTION_BIAS if is_bias else next(roles, ParameterType.WEIGHT)
    return ParameterType.BIAS if is_bias else ParameterType.WEIGHT


def _has_words(pattern: str, names: Sequence[str]) -> bool:
    """Tells whether a pattern matches whole words of the names, as `ln` does in `ln_1` or `ln1`."""
    words = " ".join(re.findall(r"[a-z]+|\d+", " ".join(names).lower()))
    return re.search(rf"\b({pattern})\b", words) is not None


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


def _jax_type(parent: str, leaf: str) -> ParameterType | None:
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


def _type_of(name: str, layer: str) -> ParameterType | None:
    """Returns the reference's type for a name in this kind of layer, or None if it has none."""
    return next((role for part, role in _PARTS[layer].items() if part in name), None)
