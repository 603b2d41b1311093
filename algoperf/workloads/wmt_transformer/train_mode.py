"""Follows whether a PyTorch trial of `wmt` trains in eval mode, and so without dropout.

The reference's `model_fn` calls `model.eval()` for an eval and never `model.train()`, and published
entries were timed that way. Earlier releases of algoperf did call `train()`. A trial that one of
them began goes on as it began, so that its time is not that of a mixture of the two.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from absl import logging

from algoperf import spec

NO_DROPOUT = (
    "The submission trains without dropout, because it leaves the model in eval mode. As in the "
    "reference, an eval of wmt calls model.eval(), and its model_fn never calls model.train(). To "
    "keep dropout after the first eval, call model.train() in update_params."
)
_KEPT_DROPOUT = (
    "it was begun by an earlier release, so wmt keeps its dropout after an eval although the "
    "submission does not call model.train()"
)
_STORED_KEY = "restores_train_mode"


@dataclass
class TrainMode:
    """Tells `model_fn` what to do about a training pass in eval mode, and records any such pass.

    `model_fn` itself logs nothing, because a submission may compile it into one graph.
    """

    is_restored: bool = False  # Whether `model_fn` calls `train()`, as in earlier releases.
    was_off: bool = False  # Whether a pass that asked for dropout has met a model in eval mode.
    _is_reported: bool = False

    @classmethod
    def begin_trial(
        cls, workload: spec.Workload, progress: Mapping[str, Any] | None
    ) -> "TrainMode":
        """Returns a trial's record, given any checkpoint's progress, and hands it to `wmt`."""
        mode = cls()
        if isinstance(getattr(workload, "train_mode", None), cls):
            mode.is_restored = progress is not None and progress.get(_STORED_KEY, True)
            vars(workload)["train_mode"] = mode
        return mode

    def progress(self) -> dict[str, bool]:
        """Returns the entries of a checkpoint's progress that `begin_trial` reads."""
        return {_STORED_KEY: self.is_restored}

    def after_restore(self, model: spec.ParameterContainer, has_just_evaluated: bool) -> None:
        """Puts the model in the mode that an earlier release had it in, but did not save."""
        if self.is_restored and has_just_evaluated:
            model.eval()

    def report(self, note_unofficial: Callable[[str], None]) -> None:
        """Says once what has become of the dropout of a submission that trains in eval mode."""
        if self.was_off and not self._is_reported:
            self._is_reported = True
            if self.is_restored:
                note_unofficial(_KEPT_DROPOUT)
            else:
                logging.warning(NO_DROPOUT)
