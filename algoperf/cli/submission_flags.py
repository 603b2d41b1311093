"""Defines the flags that `check` and `estimate` share, and infers those that are left unset."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import algorithms, backends
from algoperf.diagnose.check import static_checks
from algoperf.fields import REQUIRED, copy_flag, flag
from algoperf.runner.loading.submission import (
    resolve_built_in_path,
    search_space_of,
    submission_file,
)
from algoperf.runner.settings import Settings as RunSettings


@dataclass(frozen=True, kw_only=True)
class SubmissionFlags:
    """Holds the flags that name a submission, its framework and its hyperparameters."""

    submission_path: str = flag(
        REQUIRED,
        "Examine this submission: a .py file, a folder with a submission.py, or a built-in "
        "algorithm from `algoperf list`. You can also give it as the argument SUBMISSION.",
        positional="SUBMISSION",
    )
    framework: str | None = flag(
        None,
        "Name the framework that the submission is written for. If unset, it is jax for a file "
        "that imports JAX and not PyTorch, and otherwise pytorch if that is installed.",
        choices=tuple(backends.FRAMEWORKS),
    )
    tuning_ruleset: str | None = flag(
        None,
        "Say whether the submission gets its hyperparameters from a search space (external) or "
        "takes none (self). If unset, it is external when there is a search space or --hparams.",
        choices=("external", "self"),
    )
    tuning_search_space: Path | None = flag(
        None,
        "Draw hyperparameters from this JSON file. If unset, the command looks for "
        f"{algorithms.SPACE} beside the submission, and then in the folder above.",
    )
    hparams: str | None = copy_flag(RunSettings, "hparams")
    jax_convention: str = copy_flag(RunSettings, "jax_convention")

    def as_run(self, **overrides: Any) -> RunSettings:
        """Returns a run's settings, inferring the framework, ruleset and search space if unset."""
        submission, space = self.submission_path, self.tuning_search_space
        framework, is_built_in = self.framework, submission in algorithms.BUILT_IN
        if not is_built_in:
            path = submission_file(resolve_built_in_path(Path(os.path.expanduser(submission))))
            submission, framework = str(path), framework or static_checks.framework_of(path)
            if not (space or self.hparams) and self.tuning_ruleset != "self":
                space = search_space_of(path)
        has_hyperparameters = is_built_in or space or self.hparams
        return RunSettings(
            framework=framework or ("jax" if backends.missing_packages("pytorch") else "pytorch"),
            submission_path=submission,
            tuning_ruleset=self.tuning_ruleset or ("external" if has_hyperparameters else "self"),
            tuning_search_space=space,
            hparams=self.hparams,
            jax_convention=self.jax_convention,
            workload="mnist",
            experiment_dir=Path(),
            experiment_name="unused",
            **overrides,
        )
