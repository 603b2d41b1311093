"""Compiles a JAX function for GPUs that this machine does not have, from a description of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from algoperf.diagnose.estimate.gpu_compiler import CHIPS
from algoperf.rules.hardware import Devices

# These are a run's options, except that autotuning is off, because it times kernels on a real GPU.
_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


@functools.cache
def _mesh(devices: Devices) -> Mesh:
    """Returns a mesh of GPUs that XLA can compile for, but cannot run anything on."""
    assert devices.compute_capability is not None
    cores, shared_kib, block_kib, cache_mib, bandwidth = CHIPS[devices.compute_capability]
    properties = {
        "core_count": cores,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.41,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": block_kib << 10,
        "shared_memory_per_core": shared_kib << 10,
        "l2_cache_size": cache_mib << 20,
        "memory_bandwidth": bandwidth * 10**9,
        "device_memory_size": int(devices.memory_gib * 2**30),
        "cuda_compute_capability": f"{{ major: {devices.compute_capability} }}",
    }
    chip = " ".join(f"{name}: {value}" for name, value in properties.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{devices.model}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {chip} }}"
    )
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=target, topology=f"1x1x{devices.count}"
    )
    return Mesh(np.array(topology.devices), ("batch",))


def compile_for(
    devices: Devices, function: Callable[..., Any], arrays: Sequence[Any], donated: Sequence[int]
) -> jax.stages.Compiled:
    """Compiles a function for the GPUs.

    `arrays` must be sharded over as many CPU devices as there are GPUs. `donated` has the positions
    of the arrays whose memory the function may reuse.
    """
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*arrays)
    on_gpus = [a.update(sharding=NamedSharding(_mesh(devices), a.sharding.spec)) for a in arrays]
    jitted = jax.jit(exported.call, donate_argnums=donated, keep_unused=True)
    return jitted.lower(*on_gpus).compile(_OPTIONS)
