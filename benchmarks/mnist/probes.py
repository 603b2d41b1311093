"""Wrappers for `update_params` that take measurements from inside a real run."""

import functools
import importlib
import json
import os
import resource
import time
from collections.abc import Callable
from typing import Any, NoReturn

STEPS_PER_BLOCK = 128
BLOCKS = 80

Update = Callable[..., Any]


def report(*figures: object) -> NoReturn:
    print(json.dumps(figures), flush=True)
    os._exit(0)


def report_first_step() -> NoReturn:
    report(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def until_first_step(update: Update, wait: Callable[[Any], object]) -> Update:
    def update_params(**arguments: Any) -> None:
        wait(update(**arguments)[1])
        report_first_step()

    return update_params


def idle(**arguments: Any) -> Any:
    return arguments["optimizer_state"], arguments["current_param_container"], None


def logging_only(**arguments: Any) -> Any:
    arguments["workload"].metrics_logger.append_scalar_metrics({"a": 0.1}, arguments["global_step"])
    return idle(**arguments)


def beside_bare_loop(update: Update, wait: Callable[[Any], object], framework: str) -> Update:
    """Times blocks of whole harness steps, and pauses after each for a block of the bare loop."""
    make_loop = importlib.import_module(f"{__package__}.bare_{framework}").make_loop
    batches: list[tuple[Any, Any]] = []  # The run's first ones, so both sides see like numbers.
    bare_steps = functools.cache(lambda: make_loop(batches))
    ours: list[float] = []
    bare: list[float] = []
    started = 0.0

    def update_params(**arguments: Any) -> Any:
        nonlocal started
        if len(batches) < STEPS_PER_BLOCK:
            batches.append((arguments["batch"]["inputs"], arguments["batch"]["targets"]))
        result = update(**arguments)
        if (arguments["global_step"] + 1) % STEPS_PER_BLOCK == 0:
            wait(result[1])
            paused = time.perf_counter()
            ours.append((paused - started) / STEPS_PER_BLOCK)
            bare_steps()()
            started = time.perf_counter()
            bare.append((started - paused) / STEPS_PER_BLOCK)
            if len(ours) > BLOCKS:
                if os.environ.get("RANK", "0") != "0":
                    time.sleep(60)  # Rank 0's exit ends it.
                report(ours[1:], bare[1:])  # The first round compiles.
        return result

    return update_params
