"""Holds all that changes in the course of a trial, and the view of it that submissions get."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from algoperf import spec


@dataclass(kw_only=True)
class TrialState:
    """Holds a trial's model, optimizer state and progress. The names of its fields are stored."""

    params: spec.ParameterContainer = None
    model_state: spec.ModelAuxiliaryState = None
    optimizer_state: spec.OptimizerState = None

    global_step: int = 0
    submission_sec: float = 0.0  # The ranks agree on it after each step and eval.
    eval_rows: list[dict[str, Any]] = field(default_factory=list)  # As they were logged.
    eval_results: spec.EvalResults = field(default_factory=list)  # The submission may change it.
    last_eval_sec: float | None = None  # The submission time of the latest eval.
    last_eval_step: int = 0
    prepared_at_step: int = 0  # It keeps a resume from calling `prepare_for_eval` twice.
    eval_sec: float = 0.0  # These three are what rank 0 had at the latest eval.
    logging_sec: float = 0.0
    last_eval_unix_time: float = 0
    last_step_unix_time: float = 0

    # Each of these two stays true from the first eval that beat its target.
    validation_goal_reached: bool = False
    test_goal_reached: bool = False
    training_complete: bool = False  # The step limit is reached, or the submission has stopped.
    submission_stopped: bool = False  # The submission has raised `TrainingCompleteError`.

    higher_is_better: bool | None = None
    best_validation_value: float | None = None
    time_to_target_sec: float | None = None
    steps_to_target: int | None = None
    diverged_at_step: int | None = None

    @classmethod
    def from_progress(cls, progress: Mapping[str, Any], step_limit: int | None) -> "TrialState":
        """Returns a checkpoint's state, but for the arrays, which are restored into it later.

        A trial that ended at its step limit is open again if `step_limit` is higher.
        """
        state = cls(**progress["state"])
        for row in progress["logs"]["evals"]:
            state.add_eval(row)
        state.training_complete = state.submission_stopped or state.global_step == step_limit
        return state

    def add_eval(self, row: dict[str, Any]) -> None:
        self.eval_rows.append(dict(row))
        self.eval_results.append((row["global_step"], dict(row)))

    def changed_eval_results(self) -> spec.EvalResults | None:
        """Returns a copy of `eval_results` if the submission has changed it, and otherwise None."""

        def is_as_logged(result: Any, row: dict[str, Any]) -> bool:
            # Values are compared by identity, since the submission may have put arrays there.
            match result:
                case (step, dict(metrics)) if step is row["global_step"]:
                    return metrics.keys() == row.keys() and all(metrics[k] is row[k] for k in row)
            return False

        is_unchanged = len(self.eval_results) == len(self.eval_rows) and all(
            map(is_as_logged, self.eval_results, self.eval_rows)
        )
        return None if is_unchanged else list(self.eval_results)

    def plain_fields(self) -> dict[str, Any]:
        """Returns the fields that a checkpoint's JSON holds as they are."""
        saved_apart = ("params", "model_state", "optimizer_state", "eval_rows", "eval_results")
        return {name: value for name, value in vars(self).items() if name not in saved_apart}


class TrainStateView(Mapping[str, Any]):
    """Is the `train_state` that `update_params` gets: live, read-only and the same on all ranks."""

    def __init__(self, state: TrialState, budget_sec: float) -> None:
        self._readers: dict[str, Callable[[], Any]] = {
            "validation_goal_reached": lambda: state.validation_goal_reached,
            "test_goal_reached": lambda: state.test_goal_reached,
            "is_time_remaining": lambda: state.submission_sec < budget_sec,
            "training_complete": lambda: state.training_complete,
            "accumulated_submission_time": lambda: state.submission_sec,
            "accumulated_eval_time": lambda: state.eval_sec,
            "accumulated_logging_time": lambda: state.logging_sec,
            "last_eval_time": lambda: state.last_eval_unix_time,
            "last_step_end_time": lambda: state.last_step_unix_time,
        }

    def __getitem__(self, key: str) -> Any:
        return self._readers[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return repr(dict(self))
