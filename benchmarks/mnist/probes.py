"""Wraps `update_params` to take measurements from inside a real run."""

import functools
import importlib
import json
import os
import resource
import time
from collections.abc import Callable
from typing import Any, NoReturn

STEPS_PER_BLOCK = 128
BLOCKS = 40

Update = Callable[..., Any]


def report(*figures: object) -> NoReturn:
    """Prints the figures as JSON for the benchmark that started this process, and exits at once."""
    print(json.dumps(figures), flush=True)
    os._exit(0)


def report_first_step() -> NoReturn:
    """Reports the time of day and the peak memory in MiB."""
    report(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def until_first_step(update: Update, wait: Callable[[Any], object]) -> Update:
    """Wraps `update` so that the process reports and exits once its first step is done."""

    def update_params(**arguments: Any) -> None:
        wait(update(**arguments)[1])
        report_first_step()

    return update_params


def empty_update(**arguments: Any) -> Any:
    """Changes nothing, so that a step costs only what the harness adds."""
    return arguments["optimizer_state"], arguments["current_param_container"], None


def logging_only(**arguments: Any) -> Any:
    """Logs one row and changes nothing, so that a trial quickly gets a long history."""
    arguments["workload"].metrics_logger.append_scalar_metrics({"a": 0.1}, arguments["global_step"])
    return empty_update(**arguments)


def beside_bare_loop(update: Update, wait: Callable[[Any], object], framework: str) -> Update:
    """Times blocks of whole harness steps, and pauses after each for a block of the bare loop."""
    make_loop = importlib.import_module(f"{__package__}.bare_{framework}").make_loop
    # The bare loop reuses the run's first batches, so that both sides compute on similar numbers.
    batches: list[tuple[Any, Any]] = []
    bare_steps = functools.cache(lambda: make_loop(batches))
    harness_sec: list[float] = []
    bare_sec: list[float] = []
    started = 0.0

    def update_params(**arguments: Any) -> Any:
        nonlocal started
        if len(batches) < STEPS_PER_BLOCK:
            batches.append((arguments["batch"]["inputs"], arguments["batch"]["targets"]))
        result = update(**arguments)
        if (arguments["global_step"] + 1) % STEPS_PER_BLOCK == 0:
            wait(result[1])
            paused = time.perf_counter()
            harness_sec.append((paused - started) / STEPS_PER_BLOCK)
            bare_steps()()
            started = time.perf_counter()
            bare_sec.append((started - paused) / STEPS_PER_BLOCK)
            if len(harness_sec) > BLOCKS:
                if os.environ.get("RANK", "0") != "0":
                    time.sleep(60)  # torchrun stops this rank when rank 0 exits.
                report(harness_sec[1:], bare_sec[1:])  # The first round compiles.
        return result

    return update_params
