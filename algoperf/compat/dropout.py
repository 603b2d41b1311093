"""Restores the dropout of rules 0.5, where the harness gave the model its tuned rate.

In later versions the submission passes the rate to `model_fn` itself.
"""

import inspect
from typing import Any, cast

from absl import logging

from algoperf import spec
from algoperf.mixins import add_mixin

_NOT_PASSED = object()


class TunedDropout(spec.Workload):
    """Makes the tuned dropout rate the default of a workload's `model_fn`. It is a mixin.

    As under rules 0.5, a submission can set other rates by calling `init_model_fn` with them.
    """

    _tuned_dropout_rate: float | None = None
    _dropout_rate_position: int  # Where `dropout_rate` stands among the arguments of `model_fn`.

    # `dropout_rate` is spelt out because some submissions look for it in this signature.
    def model_fn(self, *arguments: Any, dropout_rate: Any = _NOT_PASSED, **keywords: Any) -> Any:
        is_passed_by_position = len(arguments) > self._dropout_rate_position
        if dropout_rate is not _NOT_PASSED:
            keywords["dropout_rate"] = dropout_rate
        elif self._tuned_dropout_rate is not None and not is_passed_by_position:
            keywords["dropout_rate"] = self._tuned_dropout_rate
        return super().model_fn(*arguments, **keywords)  # type: ignore[safe-super]

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        if dropout_rate is not None:
            self._tuned_dropout_rate = dropout_rate
        if aux_dropout_rate is not None:
            self._set_aux_dropout_rate(aux_dropout_rate)
        return super().init_model_fn(rng)  # type: ignore[safe-super]

    def _set_aux_dropout_rate(self, rate: float | None) -> None:
        task = getattr(self, "task", None)
        if (default := getattr(task, "default_aux_dropout_rate", None)) is not None:
            self.aux_dropout_rate = default if rate is None else rate


def add_tuned_dropout(workload: spec.Workload) -> None:
    """Adds the mixin to the workload, if its `model_fn` takes a dropout rate."""
    model_fn = workload.model_fn
    names = list(inspect.signature(model_fn).parameters) if callable(model_fn) else []
    if "dropout_rate" in names:
        cast(TunedDropout, workload)._dropout_rate_position = names.index("dropout_rate")
        add_mixin(workload, TunedDropout)


def use_tuned_rates(workload: TunedDropout, hyperparameters: spec.Hyperparameters) -> None:
    """Gives the workload the dropout rates of the trial that is about to begin."""
    workload._tuned_dropout_rate = rate = getattr(hyperparameters, "dropout_rate", None)
    workload._set_aux_dropout_rate(getattr(hyperparameters, "aux_dropout_rate", None))
    if rate is not None:
        logging.info("As in v0.5, the model's dropout rate is the tuned one, %g.", rate)
