"""Writes the files of one trial."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from algoperf.errors import UsageError
from algoperf.records.events import EventLog
from algoperf.records.files import write_json
from algoperf.records.folders import HPARAMS_FILE
from algoperf.records.summary import Summary
from algoperf.records.table import Cell, CsvLog, Row


class Mirror(Protocol):
    """A second home for the rows of measurements.csv."""

    def append(self, row: Row, step: int) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a trial was run with."""

    flags: Mapping[str, Any]
    meta_data: Mapping[str, Any]
    hyperparameters: Mapping[str, Any] | None
    sources: Mapping[str, bytes]  # By relative path.


def as_cell(value: Any) -> Cell:
    """A plain value for a number of any framework. What is not a scalar becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if value is None or isinstance(value, int | float) else str(value)


class TrialWriter:
    """Also the `metrics_logger` that submissions see."""

    def __init__(self, folder: Path, provenance: Provenance) -> None:
        self.folder = folder
        self._claim_folder()
        write_json(folder / "flags_0.json", provenance.flags)
        write_json(folder / "meta_data_0.json", provenance.meta_data)
        if provenance.hyperparameters is not None:
            write_json(folder / HPARAMS_FILE, provenance.hyperparameters)
        for name, content in provenance.sources.items():
            copy = folder / "source" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        self._measurements = CsvLog(folder / "measurements.csv")
        self._evals = CsvLog(folder / "eval_measurements.csv")
        self.mirrors: list[Mirror] = [EventLog(folder)]

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Adds a row to measurements.csv.

        `is_eval` changes nothing: eval_measurements.csv is what gets scored, so no row of a
        submission's goes there.
        """
        row = {str(name): as_cell(value) for name, value in metrics.items()}
        row["global_step"] = step = int(global_step)
        if preemption_count is not None:
            row["preemption_count"] = preemption_count
        self._measurements.append(row)
        for mirror in self.mirrors:
            mirror.append(row, step)

    def append_eval(self, row: Row, global_step: int) -> None:
        self._evals.append(row)
        self.append_scalar_metrics(row, global_step)

    def write_summary(self, summary: Summary) -> None:
        summary.write(self.folder)

    def close(self) -> None:
        self._measurements.close()
        self._evals.close()
        for mirror in self.mirrors:
            mirror.close()

    def _claim_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            (self.folder / "flags_0.json").touch(exist_ok=False)
        except FileExistsError:
            raise UsageError(
                f"Another launch has started to write {self.folder}. Give each launch its own "
                "--experiment_name, or its own --hparam_start_index and --hparam_end_index."
            ) from None
