"""Measures a run with its framework's tracer. This is what the worker process is asked to do."""

import contextlib
from dataclasses import replace
from typing import Any

from algoperf.compat import patching
from algoperf.diagnose.estimate.tracing import Trace, Tracer, TraceRequest, loaded
from algoperf.runner.telemetry import disk_space


def trace(request: TraceRequest) -> Trace:
    """Traces a run, and returns its measurements.

    If the submission branches on an array's value, the run is traced once for each answer, and the
    trace that needs more memory is returned.
    """
    tracer_class = _tracer_class(request.settings.framework)
    traces, errors = [], []
    for guess in (False, True):
        with loaded(replace(request, guess=guess), tracer_class) as tracer:
            try:
                traces.append(_measure(tracer))
            except Exception as error:
                errors.append(error)
        if not tracer.guessed_branches:
            break
    if not traces:
        raise errors[0]
    return max(traces, key=lambda t: (t.usage.step_peak, t.usage.optimizer_state))


def _measure(tracer: Tracer) -> Trace:
    """Runs the tracer, and also finds out whether the submission supports --micro_batches."""
    context, workload = tracer.context, tracer.workload
    passes = _passes_class(context.settings.framework)
    backward = passes.backward

    def recording_backward(*arguments: Any, **keywords: Any) -> Any:
        tracer.usage.takes_micro_batches = True
        return backward(*arguments, **keywords)

    with contextlib.ExitStack() as undo:
        patching.patch(passes, "backward", recording_backward, undo)
        usage = tracer.measure()
    return Trace(
        usage=usage,
        batch_size=context.batch_size,
        divisible_rows=workload.rows_in_a_batch(context.batch_size, "")
        // context.backend.device_count,
        eval_batch_size=context.eval_batch_size,
        budget_sec=context.budget_sec,
        checkpoints=disk_space.checkpoints_kept(context),
        jax_memory_fraction=workload.task.jax_memory_fraction,
    )


def _tracer_class(framework: str) -> type[Tracer]:
    if framework == "jax":
        from algoperf.diagnose.estimate.jax import JaxTracer

        return JaxTracer
    from algoperf.diagnose.estimate.pytorch import PyTorchTracer

    return PyTorchTracer


def _passes_class(framework: str) -> Any:
    """Returns the class whose `backward` the train step of `algoperf.training` calls."""
    if framework == "jax":
        from algoperf.training import jax

        return jax.Passes
    from algoperf.training import pytorch

    return pytorch.Passes
