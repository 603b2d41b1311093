"""Holds the trials that the Python API returns, in forms that pandas and Jupyter understand."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from algoperf.records import bucket_store
from algoperf.records.evals import read_eval_rows
from algoperf.records.summary import Summary
from algoperf.rows import Rows
from algoperf.storage import client
from algoperf.storage.files import to_json

_LEADING_COLUMNS = ("experiment", "workload", "framework", "trial")
_RESULT_COLUMNS = (
    *("status", "global_step", "best_validation_value", "time_to_target_sec", "steps_to_target"),
    *("submission_sec", "diverged_at_step", "error"),
)


class Trial(Mapping[str, Any]):
    """Is one trial's result. As a mapping, it is the trial's row in a table of trials.

    That row has the hyperparameters as columns, the main entries of the summary, and the reasons
    why the trial is unofficial.

    Attributes:
        summary: The content of the trial's summary.json, which docs/results.md describes.
        evals: A dict for each row of its eval_measurements.csv.
        path: Its folder, as a `Path`, or as a URL if it is in a bucket.
    """

    summary: dict[str, Any]
    evals: Rows[dict[str, float]]
    path: Path | str

    def __init__(
        self, summary: Summary, root: Path | str, name: str, experiment: str, timeout_sec: float
    ) -> None:
        """Reads the evals of the trial that lies at `name` below the folder or URL `root`."""
        self.summary = json.loads(to_json(summary))
        self.path = f"{root}/{name}" if client.is_url(root) else Path(root, name).absolute()
        with bucket_store.on_disk(self.path, timeout_sec) as folder:
            self.evals = Rows(read_eval_rows(folder))
        fields = self.summary | {"experiment": experiment}
        taken_names = {*fields, *(self.evals[0] if self.evals else ())}
        self._labels = {name: fields[name] for name in _LEADING_COLUMNS} | {
            f"hyperparameters.{name}" if name in taken_names else name: value
            for name, value in (summary.hyperparameters or {}).items()
        }
        self._row = self._labels | {name: fields[name] for name in _RESULT_COLUMNS}
        self._row["unofficial"] = "; ".join(summary.unofficial)

    def __getitem__(self, column: str) -> Any:
        return self._row[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __repr__(self) -> str:
        return f"Trial({self._row})"

    def _repr_html_(self) -> str:
        return Rows([self])._repr_html_()


class Trials(Rows[Trial]):
    """Is a list of trials. `pandas.DataFrame(trials)` has a row for each."""

    @property
    def evals(self) -> Rows[dict[str, Any]]:
        """The evals of all the trials, each with its trial's number and hyperparameters."""
        return Rows(trial._labels | row for trial in self for row in trial.evals)

    def __add__(self, others: list[Trial]) -> "Trials":  # type: ignore[override]
        return Trials([*self, *others])
