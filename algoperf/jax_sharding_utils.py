"""Provides the sharding helpers that JAX submissions import, under the reference's names.

All devices form one mesh axis, named "batch". No helper changes an array's shape.

>>> import numpy as np
>>> replicate({"kernel": np.ones((4, 2))})["kernel"].sharding == get_replicate_sharding()
True
>>> inputs = shard_along_batch_dim(np.ones((jax.device_count(), 2)))
>>> inputs.addressable_shards[0].data.shape
(1, 2)
"""

from typing import Any

import jax
from jax.sharding import NamedSharding

from algoperf.backends.jax import put_on_devices, sharding

__all__ = [
    "display_shard_info",
    "get_batch_dim_sharding",
    "get_replicate_sharding",
    "replicate",
    "shard_along_batch_dim",
]


def get_replicate_sharding() -> NamedSharding:
    """Returns the sharding of parameters and model state: a whole copy on every device."""
    return sharding()


def get_batch_dim_sharding() -> NamedSharding:
    """Returns the sharding of batches: split among the devices along the first axis."""
    return sharding("batch")


def replicate(x: Any) -> Any:
    """Puts a whole copy of each array on every device.

    Args:
        x: An array or a pytree of arrays, with the same values in every process.
    """
    return jax.tree.map(lambda leaf: put_on_devices(leaf, get_replicate_sharding()), x)


def shard_along_batch_dim(x: Any) -> Any:
    """Splits each array among the devices along its first axis.

    Args:
        x: An array or a pytree of arrays. The number of devices must divide each first axis.
    """
    return jax.device_put(x, get_batch_dim_sharding())


def display_shard_info(x: jax.Array) -> None:
    """Prints which part of an array each of this process's devices holds.

    Args:
        x: A JAX array.
    """
    for shard in x.addressable_shards:
        print(f"device {shard.device}: index {shard.index}, replica {shard.replica_id}")
