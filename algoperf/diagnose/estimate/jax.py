"""Traces a JAX submission's step as one program, and asks XLA how much memory it takes."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from algoperf.backends.base import Backend, BackendOptions
from algoperf.backends.jax import JaxBackend, sharding
from algoperf.compat import patching
from algoperf.diagnose.estimate.gpu_compiler import jax as gpu_compiler
from algoperf.diagnose.estimate.program.jax import Program, arrays_in, is_array, shapes_of
from algoperf.diagnose.estimate.tracing import Tracer, TraceRequest, Usage
from algoperf.distributed.group import ControlGroup
from algoperf.rules.hardware import Devices
from algoperf.runner.loading import user_code
from algoperf.runner.loading.context import RunContext
from algoperf.runner.state import TrialState

# The program is never run, so the first option turns optimisation off. The other two make the CPU
# compiler behave like an accelerator's: it orders operations for the least memory, and does not
# hand them to a library that makes its own copies.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# XLA's GPU compiler recomputes activations when a program needs over 76% of a device. On four
# workloads that saved 6% to 35% of the activations' memory. The CPU-based figure assumes 15%.
_RECOMPUTES_ABOVE, _RECOMPUTED_SHARE = 0.76, 0.15
# These give a made-up result for each method that reads the value of a traced array.
_GUESSES: dict[str, Callable[..., Any]] = {
    "__int__": lambda tracer: 1,
    "__float__": lambda tracer: 1.0,
    "item": lambda tracer: tracer.dtype.type(tracer.dtype != bool).item(),
    "__array__": lambda tracer, *_, **__: np.ones(tracer.shape, tracer.dtype),
    "__format__": lambda tracer, spec: format(1.0, spec),
    "block_until_ready": lambda tracer: tracer,
}


class JaxTracer(Tracer):
    """Measures a JAX run by compiling its step and its eval, without executing them.

    A `carry` is the tuple of optimizer state, parameters and model state that one step passes to
    the next.
    """

    def __init__(self, context: RunContext, request: TraceRequest) -> None:
        super().__init__(context, request)
        self._state_layouts: dict[Any, jax.sharding.Sharding] = {}

    @classmethod
    def start_backend(cls, options: BackendOptions, devices: Devices) -> Backend:
        if jax.config.values["jax_num_cpu_devices"] != devices.count:
            jax.config.update("jax_num_cpu_devices", devices.count)
        JaxBackend.configure_process(options, group := ControlGroup())
        return JaxBackend(options, group)

    def measure(self) -> Usage:
        usage, step = self.usage, self.traced_step()
        state, params, _ = carry = self.with_shardings(step.result)
        usage.parameters = usage.gradients = _bytes_on_a_device(params)
        usage.optimizer_state = _bytes_on_a_device(state)
        uses_pmap = self.context.shims.convention == "pmap"
        total_bytes = sum(array.size * array.dtype.itemsize for array in arrays_in(carry))
        usage.checkpoint = _bytes_on_a_device(carry) if uses_pmap else total_bytes
        usage.flops = step.flops
        usage.method = f"XLA's {'GPU' if self.request.use_gpu_compiler else 'CPU'} compiler"
        if self.context.settings.precision == "bfloat16":
            self.add_caveat(
                "Attention was traced without cuDNN's fused kernel, so a real run may need less "
                "memory."
            )
        if not self.request.state_only:
            usage.step_peak = self._step_peak(step)
            if (
                unfused_peak := step.peak_between_calls(self._bytes_in_step)
            ) > 1.02 * usage.step_peak:
                usage.step_peak = unfused_peak
                self.add_caveat(
                    "The step is not jitted as a whole, which takes more memory and makes the "
                    "figure only a rough one."
                )
            usage.eval_peak = peak_bytes(self.compiled(self.traced_eval(carry)))
        return usage

    def traced_step(self) -> Program:
        """Traces the second training step, since the first may still create some of the state."""
        batch, rng = self._batch("train"), self._rng()
        self.usage.batch = _bytes_on_a_device(batch)
        model = self.with_shardings(Program.of(self.workload.init_model_fn, rng).result)

        def init(model: Any, rng: Any) -> Any:
            state = TrialState(params=model[0], model_state=model[1])
            self.init_optimizer_state(state, rng)
            return state.optimizer_state

        def step(carry: Any, batch: Any, rng: Any, number: int) -> Any:
            state = _trial_state(carry, number)
            self.take_step(state, itertools.repeat(batch), rng)
            return state.optimizer_state, state.params, state.model_state

        with self._guessing_values():
            init_program = Program.of(init, model, rng)
            self._state_layouts = self._output_layouts(init_program)
            first_step = Program.of(
                step, self.with_shardings((init_program.result, *model)), batch, rng, 0
            )
            return Program.of(step, self.with_shardings(first_step.result), batch, rng, 1)

    def traced_eval(self, carry: Any) -> Program:
        """Traces `prepare_for_eval` and the part of an eval that takes the most memory."""

        def evaluate(carry: Any, batch: Any, rng: Any) -> Any:
            self.prepare_for_eval(state := _trial_state(carry, 2), rng)
            model = self.context.backend.unreplicate((state.params, state.model_state))
            return self.workload._heaviest_eval_work(*model, batch, rng)

        batch = self._batch("validation")
        with self._guessing_values():
            return Program.of(evaluate, carry, batch, self._rng())

    def compiled(self, program: Program) -> jax.stages.Compiled:
        """Compiles a program for the GPUs if the request says so, or else for the CPU."""
        function, donated = core.jaxpr_as_fun(program.jaxpr), program.donated()
        if self.request.use_gpu_compiler:
            return gpu_compiler.compile_for(self.request.devices, function, program.arrays, donated)
        lowered = jax.jit(function, donate_argnums=donated, keep_unused=True).lower(*program.arrays)
        return lowered.compile(_CPU_OPTIONS)

    def _step_peak(self, step: Program) -> int:
        """Returns the step's peak in bytes, less what a GPU would save by recomputing."""
        peak = peak_bytes(self.compiled(step))
        limit = int(_RECOMPUTES_ABOVE * self.request.devices.memory_gib * 2**30)
        if self.request.use_gpu_compiler or peak <= limit:
            return peak
        activations = max(0, peak - self.usage.persistent)
        self.add_caveat(
            f"Keeping every activation would take {peak / 2**30:.1f} GiB. The figure assumes that "
            "XLA recomputes some, as it does when memory is short."
        )
        return max(limit, int(peak - _RECOMPUTED_SHARE * activations))

    def _bytes_in_step(self, array: Any) -> int:
        """Returns the bytes that one device holds of an intermediate value of the step.

        The value is assumed to be sharded if its shape is like that of a batch or of a sharded part
        of the optimizer state.
        """
        shape, count = getattr(array, "shape", ()), self.request.devices.count
        rows = self.context.batch_size if self.context.shims.convention == "jit" else count
        is_split = shape[:1] == (rows,) or any(
            shape == state_shape for _, state_shape in self._state_layouts
        )
        return math.prod(shape) * array.dtype.itemsize // (count if is_split else 1) if shape else 0

    def _output_layouts(self, init: Program) -> dict[Any, jax.sharding.Sharding]:
        """Returns the sharding of each sharded array of the optimizer state, by path and shape."""
        if not (arrays := arrays_in(init.result)):
            return {}
        lowered = jax.jit(core.jaxpr_as_fun(init.jaxpr), keep_unused=True).lower(*init.arrays)
        layouts = lowered.compile(_CPU_OPTIONS).output_shardings
        paths = [path for path, leaf in jax.tree.leaves_with_path((init.result,)) if is_array(leaf)]
        triples = zip(paths, arrays, layouts, strict=True)
        return {
            (p, array.shape): layout
            for p, array, layout in triples
            if not layout.is_fully_replicated
        }

    def with_shardings(self, tree: Any) -> Any:
        """Returns the tree with each array given the sharding that it would have in a run."""
        pmap_axis = (jax.device_count(),) if self.context.shims.convention == "pmap" else None

        def with_layout(path: Any, leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf
            default = sharding("batch") if leaf.shape[:1] == pmap_axis else sharding()
            return leaf.update(sharding=self._state_layouts.get((path, leaf.shape), default))

        return jax.tree.map_with_path(with_layout, tree)

    def _batch(self, split: str) -> Any:
        """Returns the shapes and shardings of a batch of the split."""
        with contextlib.closing(self.open_queue(split)) as queue:
            return jax.tree.map(lambda x: shapes_of(x).update(sharding=x.sharding), next(queue))

    def _rng(self) -> jax.ShapeDtypeStruct:
        return shapes_of(self.keys.for_purpose("step")).update(sharding=sharding())

    @contextlib.contextmanager
    def _guessing_values(self) -> Iterator[None]:
        """Makes reads of a traced array, such as `float(loss)`, return a made-up value.

        JAX would raise an error for them, but in a real run the array has a value.
        """

        def guessing_method(name: str) -> Callable[..., Any]:
            original = vars(jax.core.Tracer).get(name)

            def read(tracer: Any, *arguments: Any, **keywords: Any) -> Any:
                is_users_code = user_code.is_users_file(sys._getframe(1).f_code.co_filename)
                if is_users_code and name == "__bool__":
                    return self.guess_a_branch()
                if is_users_code or not callable(original):
                    self.note_guess()
                    return _GUESSES[name](tracer, *arguments, **keywords)
                return original(tracer, *arguments, **keywords)

            return read

        with contextlib.ExitStack() as undo:
            for name in (*_GUESSES, "__bool__"):
                patching.patch(jax.core.Tracer, name, guessing_method(name), undo)
            patching.patch(jax, "device_put", _device_put_in_a_trace, undo)
            if not self.request.use_gpu_compiler:
                patching.patch(jax.random, "bernoulli", _fusable_mask, undo)
            yield


def _device_put_in_a_trace(
    x: Any, device: Any = None, *, original: Any = jax.device_put, **keywords: Any
) -> Any:
    """Replaces `jax.device_put`, which applies a sharding only outside a trace."""
    if isinstance(device, jax.sharding.NamedSharding):
        return jax.lax.with_sharding_constraint(x, device)
    return original(x, device, **keywords)


def _fusable_mask(key: Any, p: Any = 0.5, shape: Any = None, **_: Any) -> Any:
    """Replaces dropout's `jax.random.bernoulli` with one draw that is broadcast to the mask.

    A GPU fuses the draws into other kernels, but the CPU compiler would store them in large arrays,
    and so overstate the memory.
    """
    return jax.numpy.broadcast_to(jax.random.uniform(key) < p, shape or np.shape(p))


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that a program takes on one device: inputs, outputs and temporaries."""
    sizes: Any = compiled.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes


def _trial_state(carry: Any, step: int) -> TrialState:
    state, params, model_state = carry
    return TrialState(
        optimizer_state=state, params=params, model_state=model_state, global_step=step
    )


def _bytes_on_a_device(tree: Any) -> int:
    shards = ((array.sharding.shard_shape(array.shape), array.dtype) for array in arrays_in(tree))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
