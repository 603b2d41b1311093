"""Runs JAX on the devices of all hosts, with the state replicated and each batch split by rows."""

import collections
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from algoperf import spec
from algoperf.backends.base import (
    STEPS_AHEAD,
    Backend,
    BackendOptions,
    StepEnd,
    require_process_count,
)
from algoperf.backends.monitors.jax import JaxMonitor
from algoperf.backends.transfer.jax import JaxTransfer
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError, require_packages


def sharding(*axes: str | None) -> NamedSharding:
    """Returns a sharding on the mesh that submissions expect: all devices on the axis 'batch'.

    `sharding()` replicates an array, and `sharding("batch")` splits it by rows.
    """
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))


def put_on_devices(values: Any, layout: NamedSharding) -> Array:
    """Places an array, which every process must hold in full, on the devices.

    Unlike `jax.device_put`, it needs no communication between the processes.
    """
    if layout.is_fully_addressable:
        return jax.device_put(values, layout)
    if isinstance(values, Array) and not values.is_fully_addressable:
        return jax.device_put(values, layout)
    if isinstance(values, Array) and jax.dtypes.issubdtype(values.dtype, jax.dtypes.prng_key):
        data = put_on_devices(jax.random.key_data(values), layout)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(values))
    host = np.asarray(values)
    return jax.make_array_from_callback(host.shape, layout, lambda index: host[index])


def gather_to_host(array: Any) -> np.ndarray:
    """Copies a whole array to the host, gathering the shards of other processes if necessary."""
    if isinstance(array, Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        array = _replicated(array)
    return np.asarray(array)


def _replicated(array: Array) -> Array:
    return jax.jit(_same, out_shardings=sharding())(array)


def _same(array: Array) -> Array:
    return array


def named_leaves(tree: Any) -> Iterator[tuple[str, Array]]:
    """Yields each leaf of a pytree with its path, such as "Dense_0/kernel"."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield jax.tree_util.keystr(path, simple=True, separator="/"), leaf


@jax.jit
def _to_device(arrays: list[np.ndarray]) -> Sequence[spec.Tensor]:
    """Copies arrays to the device. For many small ones it is ten times as fast as `device_put`."""
    return arrays


@jax.jit
def _first_value(array: Array) -> Array:
    return array[(0,) * array.ndim]


def _add_xla_flag(name: str, value: str) -> None:
    """Adds a flag to XLA_FLAGS, unless the user has set that flag already."""
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def _join_processes(group: ControlGroup) -> None:
    """Connects this process to JAX's distributed runtime, which rank 0 coordinates."""
    launch, (server, port) = group.launch, group.open_server_socket()
    if server:
        server.close()
    # Several processes on one host take one GPU each, unless the launcher has assigned them.
    has_own_gpus = launch.local_size == 1 or os.environ.get("CUDA_VISIBLE_DEVICES", ",").isdigit()
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.distributed.initialize(
        f"{launch.host}:{port}",
        group.size,
        group.rank,
        local_device_ids=None if has_own_gpus else launch.local_rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{launch.bind_host or '[::]'}:{port}",
    )


def _join_pathways() -> None:
    """Connects to a Pathways cluster, or raises a UsageError if it cannot be reached."""
    require_packages("JAX_PLATFORMS=proxy selects Pathways, which", "pathwaysutils")
    importlib.import_module("pathwaysutils").initialize()
    try:
        jax.devices()
    except RuntimeError as error:
        target = os.environ.get("JAX_BACKEND_TARGET", "unset")
        raise UsageError(
            f"Pathways cannot be reached. Check JAX_BACKEND_TARGET, which is {target}. {error}"
        ) from None


class ArrayLayout:
    """Decides how a submission's arrays are laid out on the devices.

    In this layout, for jit, arrays have their true shapes. `compat.jax.PmapLayout` adds a device
    axis.
    """

    def training_batch(self, batch: spec.Batch) -> spec.Batch:
        """Returns a training batch in the shape that the submission expects."""
        return batch

    def model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """Replicates a fresh model on all devices."""
        return jax.tree.map(lambda x: put_on_devices(x, sharding()), model)

    def optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """Replicates those arrays of a fresh optimizer state that have no sharding yet.

        Otherwise they would gain one in the first step, and the second step would compile again.
        """

        def is_unplaced(leaf: object) -> bool:
            return isinstance(leaf, Array) and not leaf.committed and len(leaf.devices()) == 1

        if not any(map(is_unplaced, jax.tree.leaves(state))):
            return state
        return jax.tree.map(lambda x: put_on_devices(x, sharding()) if is_unplaced(x) else x, state)

    def unreplicate(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """Returns the model without any device axis."""
        return model


class JaxBackend(Backend):
    """Runs JAX under SPMD, on CPUs, GPUs or TPUs."""

    framework = "jax"
    compile_cache_variable = "JAX_COMPILATION_CACHE_DIR"
    compiles = is_spmd = True

    def __init__(self, options: BackendOptions, group: ControlGroup) -> None:
        super().__init__(options, group)
        self.process_index = jax.process_index() if group.size > 1 else 0
        self.device_kind = jax.devices()[0].device_kind
        self.device_count = jax.device_count()
        self.platform = jax.devices()[0].platform
        self.fuses_attention = False
        if self.platform == "gpu":
            self.warm_cache_description = "XLA keeps the kernels that it chose"
            # cuDNN's kernel needs an A100 or later, and its gradient does not repeat.
            is_fast_mode = options.precision == "bfloat16" and not options.deterministic
            capability = getattr(jax.local_devices()[0], "compute_capability", "")
            self.fuses_attention = is_fast_mode and capability.startswith(("8.", "9.", "10."))
        self.layout = ArrayLayout()
        self.monitor = JaxMonitor(group)
        self._step_ends: collections.deque[Any] = collections.deque()

    @classmethod
    def configure_process(cls, options: BackendOptions, group: ControlGroup) -> None:
        if options.device != "cpu" and importlib.util.find_spec("jax_plugins"):
            _add_xla_flag("xla_gpu_enable_triton_gemm", "false")
            if options.deterministic:
                _add_xla_flag("xla_gpu_deterministic_ops", "true")
        # JAX refuses to start if the variable is set under both of its names.
        if options.jax_memory_fraction and "XLA_CLIENT_MEM_FRACTION" not in os.environ:
            fraction = str(options.jax_memory_fraction)
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction)
        if options.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_default_prng_impl", "threefry2x32")
        jax.config.update("jax_threefry_partitionable", True)
        if group.size > 1:
            _join_processes(group)
        if "proxy" in (jax.config.values["jax_platforms"] or ""):
            _join_pathways()
        else:
            require_process_count("JAX", jax.process_count(), group)
        owners = [device.process_index for device in jax.devices()]
        if group.size > 1 and owners != sorted(owners):
            logging.warning(
                "JAX does not list its devices host by host. Batches have the same examples as on "
                "one host, but in another order."
            )
        if options.device == "cuda" and jax.default_backend() != "gpu":
            raise UsageError(
                "--device=cuda was given, but JAX finds no CUDA device. "
                "Run `algoperf doctor`, or pass --device=cpu."
            )

    def close(self) -> None:
        self._step_ends.clear()
        if self.group.size > 1:
            jax.distributed.shutdown()

    def begin_trial(self, seed: int) -> None:
        self._step_ends.clear()
        jax.clear_caches()

    def keys(self, words: np.ndarray) -> Sequence[spec.RandomState]:
        return _to_device(list(words))

    def device_transfer(
        self, preprocess: DevicePreprocess | None, *, for_training: bool = False
    ) -> JaxTransfer:
        reshape = self._training_batch if for_training else None
        return JaxTransfer(
            sharding("batch"), preprocess, reshape, is_multi_process=self.group.size > 1
        )

    def _training_batch(self, batch: spec.Batch) -> spec.Batch:
        # `compat` may replace the layout after a workload has made its transfers.
        return self.layout.training_batch(batch)

    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        params, state = self.layout.model(model)
        self.end_step(params)  # This compiles `_first_value` before the clock starts.
        return params, state

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return self.layout.optimizer_state(state)

    def unreplicate(self, model: spec.ModelInitState) -> spec.ModelInitState:
        return self.layout.unreplicate(model)

    def end_step(self, params: spec.ParameterContainer) -> StepEnd | None:
        # The next step may donate the parameters, so we wait on a scalar computed from one of them.
        while isinstance(params, dict) and params:
            params = params[min(params)]
        for leaf in jax.tree.leaves(params)[:1]:
            self._step_ends.append(_first_value(leaf))
        if len(self._step_ends) > STEPS_AHEAD:
            self._step_ends.popleft().block_until_ready()
        return self._step_ends[-1] if self._step_ends else None

    def wait(self) -> None:
        # This waits for every array, because a submission can keep results in a global or a
        # closure.
        jax.block_until_ready([array for array in jax.live_arrays() if not array.is_deleted()])
        jax.effects_barrier()

    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        array = gather_to_host(tensor)
        return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array

    def from_host(self, array: np.ndarray) -> Array:
        return put_on_devices(array, sharding("batch"))

    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, gather_to_host(leaf)) for name, leaf in named_leaves(params))

    def match_cpu_threads(self, count: int | None) -> int | None:
        """Returns the number of usable cores. XLA runs one thread on each, whatever `count` is."""
        is_known = self.device_kind == "cpu" and hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if is_known else None
