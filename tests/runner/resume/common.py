"""Holds what the tests of resuming share."""

import json
import shutil
from pathlib import Path

from tests.support import POINT

RESTLESS = {
    "submission_path": Path(__file__).with_name("restless.py"),
    "hparams": POINT | {"learning_rate": 0.003, "dropout_rate": 0.1},
}


def untimed(rows):
    timed = ("accumulated_", "score", "total_duration", "preemption_count")
    return [{k: v for k, v in row.items() if not k.startswith(timed)} for row in rows]


def outcome(result, number=1):
    """Returns all that has to be the same, bit for bit, however often a trial was stopped."""
    summary = result.json(number=number)
    assert summary["params_sha256"]
    assert summary["diverged_at_step"] is None
    return {
        **{key: summary[key] for key in ("status", "global_step", "params_sha256")},
        "evals": untimed(result.rows(number=number)),
        "rows": untimed(result.rows("measurements.csv", number)),
    }


def checkpoint_steps(root):
    try:
        return sorted(int(path.name.rpartition("_")[2]) for path in root.rglob("checkpoint_[0-9]*"))
    except FileNotFoundError:  # A draft has just been renamed.
        return checkpoint_steps(root)


def as_if_killed(result, after_step, number=1):
    """Leaves the records of a trial that got further than its last checkpoint, and was killed."""

    folder = result.trial(number)
    for step in checkpoint_steps(folder):
        if step > after_step:
            shutil.rmtree(folder / f"checkpoint_{step}")
    summary = result.json(number=number) | {"status": "running", "params_sha256": None}
    (folder / "summary.json").write_text(json.dumps(summary))
