"""Mirrors a trial's scalars to Weights & Biases."""

import io
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError
from algoperf.records.csv_writer import Row
from algoperf.storage.files import replacing


class WandbLog:
    """Starts or resumes the Weights & Biases run of one trial, and sends it each row."""

    def __init__(
        self, folder: Path, name: str, tags: Sequence[str], config: Mapping[str, Any]
    ) -> None:
        import wandb

        # With a terminal on stdin and no key, W&B would stop and ask for one.
        stdin, sys.stdin = sys.stdin, io.StringIO()
        try:
            self._run = wandb.init(
                dir=folder,
                name=name,
                tags=tags,
                config=dict(config),
                id=_run_id(folder),
                resume="allow",
            )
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


def _run_id(trial_folder: Path) -> str:
    """Returns the id of a trial's run, which its first launch chooses and stores.

    The file goes with the trial's other records, so a trial that starts afresh gets a new run.
    """
    path = trial_folder / "wandb" / "run_id"
    if path.exists() and (run_id := path.read_text(errors="replace").strip()):
        return run_id
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(f"{run_id}\n")
    return run_id
