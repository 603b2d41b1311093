"""The flags by which `check` and `estimate` are given a submission, and what they default to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import algorithms, backends
from algoperf.diagnose.check import reading
from algoperf.fields import REQUIRED, flag, same_flag
from algoperf.runner.loading.submission import in_folder, or_built_in
from algoperf.runner.settings import Settings as RunSettings


@dataclass(frozen=True, kw_only=True)
class SubmissionFlags:
    submission_path: str = flag(
        REQUIRED,
        "SUBMISSION: a .py file, a folder with a submission.py, or a built-in algorithm.",
        positional="SUBMISSION",
    )
    framework: str | None = flag(
        None, "If unset, the one that it imports.", choices=tuple(backends.FRAMEWORKS)
    )
    tuning_ruleset: str | None = flag(
        None, "If unset, external if there is a search space.", choices=("external", "self")
    )
    tuning_search_space: Path | None = flag(
        None, f"If unset, the {algorithms.SPACE} beside the submission or in the folder above."
    )
    hparams: str | None = same_flag(RunSettings, "hparams")
    jax_convention: str = same_flag(RunSettings, "jax_convention")

    def as_run(self, **more: Any) -> RunSettings:
        """Returns a run's settings, with the framework and the search space that were meant."""
        given, space, framework = self.submission_path, self.tuning_search_space, self.framework
        has_points = given in algorithms.BUILT_IN or space or self.hparams
        if given not in algorithms.BUILT_IN:
            path = in_folder(or_built_in(Path(given).expanduser()))
            given, framework = str(path), framework or reading.framework_of(path)
            if not has_points and self.tuning_ruleset != "self":
                has_points = space = reading.search_space_of(path)
        return RunSettings(
            framework=framework or ("jax" if backends.missing_packages("pytorch") else "pytorch"),
            submission_path=given,
            tuning_ruleset=self.tuning_ruleset or ("external" if has_points else "self"),
            tuning_search_space=space,
            hparams=self.hparams,
            jax_convention=self.jax_convention,
            workload="mnist",
            experiment_dir=Path(),
            experiment_name="unused",
            **more,
        )
