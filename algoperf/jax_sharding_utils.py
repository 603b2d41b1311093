"""Helpers that JAX submissions import by name."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from algoperf.backends.jax import put_on_devices, sharding


def get_replicate_sharding() -> NamedSharding:
    """How parameters and model state lie: whole, on every device."""
    return sharding()


def get_batch_dim_sharding() -> NamedSharding:
    """How batches lie: split among the devices along their first axis."""
    return sharding("batch")


def replicate(x: Any) -> Any:
    return jax.tree.map(lambda leaf: put_on_devices(leaf, get_replicate_sharding()), x)


def shard_along_batch_dim(x: Any) -> Any:
    return jax.device_put(x, get_batch_dim_sharding())


def display_shard_info(x: jax.Array) -> None:
    for shard in x.addressable_shards:
        print(f"device {shard.device}: index {shard.index}, replica {shard.replica_id}")
