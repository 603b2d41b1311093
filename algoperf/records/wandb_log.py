"""Mirrors a trial's scalars to Weights & Biases."""

import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError
from algoperf.records.csv_writer import Row


class WandbLog:
    """Starts a Weights & Biases run for one trial, and sends it each row."""

    def __init__(
        self, folder: Path, name: str, tags: Sequence[str], config: Mapping[str, Any]
    ) -> None:
        import wandb

        # With a terminal on stdin and no key, W&B would stop and ask for one.
        stdin, sys.stdin = sys.stdin, io.StringIO()
        try:
            self._run = wandb.init(dir=folder, name=name, tags=tags, config=dict(config))
        except wandb.Error as error:
            raise UsageError(
                f"--use_wandb could not start a run: {error} "
                "Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        finally:
            sys.stdin = stdin
        # W&B drops a row whose own step goes backwards, so ours is logged as a metric.
        self._run.define_metric("*", step_metric="global_step")

    def append(self, row: Row, step: int) -> None:
        self._run.log({**row, "global_step": step})

    def close(self) -> None:
        self._run.finish()
