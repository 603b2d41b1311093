"""Compiles the real JAX step for GPUs that are not there, in a worker that has XLA's plugin."""

import collections
import re
from dataclasses import dataclass

from algoperf.diagnose.estimate import tracing
from algoperf.diagnose.estimate.jax import JaxTracer, peak_bytes

COLLECTIVES = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"


@dataclass
class Step:
    """Holds what a compiled step needs: its memory, its collectives and its kernel launches."""

    peak_bytes: int
    pool_bytes: float
    collectives: dict
    kernels: int


def compile_step(request, with_eval=False):
    with tracing.loaded(request, JaxTracer) as tracer:
        step = tracer.traced_step()
        compiled = tracer.compiled(step)
        peak, text = peak_bytes(compiled), compiled.as_text()
        if with_eval:
            evaluation = tracer.traced_eval(tracer.with_shardings(step.result))
            peak = max(peak, peak_bytes(tracer.compiled(evaluation)))
        pool = tracer.workload.task.jax_memory_fraction * request.devices.memory_gib * 2**30
    names = re.findall(rf" ({COLLECTIVES})(?:-start)?\(", text)
    return Step(peak, pool, dict(collections.Counter(names)), kernel_launches(text))


def kernel_launches(text):
    """Counts the kernels of a compiled program, those of a loop once for each of its rounds."""
    pattern = r"^(ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}"
    computations = re.findall(pattern, text, re.DOTALL | re.MULTILINE)
    bodies = {name: body for _, name, body in computations}

    def count(name):
        total = 0
        for line in bodies[name].splitlines():
            if called := re.search(r" (?:while|call)\(.*(?:body|to_apply)=%?([\w.-]+)", line):
                rounds = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                total += count(called[1]) * (int(rounds[1]) if rounds else 1)
            elif re.search(r" (fusion|custom-call|copy|fft)\(", line):
                total += 1
        return total

    return count(next(name for entry, name, _ in computations if entry))
