"""In v0.5 the harness, and not the submission, gave the model its tuned dropout rate."""

import functools
import inspect
from typing import Any

from absl import logging

from algoperf import spec


class TunedDropout:
    """Makes that rate the default of `model_fn`, and lets `init_model_fn` set another."""

    def __init__(self, workload: spec.Workload) -> None:
        self._workload = workload
        self._rate: float | None = None
        model_fn, init_model_fn = workload.model_fn, workload.init_model_fn
        names = list(inspect.signature(model_fn).parameters) if callable(model_fn) else []
        self._takes_rate = "dropout_rate" in names
        if not self._takes_rate:
            return

        @functools.wraps(model_fn)
        def with_rate(*arguments: Any, **keywords: Any) -> Any:
            if self._rate is not None and len(arguments) <= names.index("dropout_rate"):
                keywords.setdefault("dropout_rate", self._rate)
            return model_fn(*arguments, **keywords)

        def init_with_rate(
            rng: spec.RandomState, dropout_rate: float | None = None, aux_dropout_rate: Any = None
        ) -> spec.ModelInitState:
            self._rate = self._rate if dropout_rate is None else dropout_rate
            if aux_dropout_rate is not None:
                self._set_aux_rate(aux_dropout_rate)
            return init_model_fn(rng)

        vars(workload).update(model_fn=with_rate, init_model_fn=init_with_rate)

    def begin_trial(self, hyperparameters: spec.Hyperparameters) -> None:
        if self._takes_rate:
            self._rate = getattr(hyperparameters, "dropout_rate", None)
            self._set_aux_rate(getattr(hyperparameters, "aux_dropout_rate", None))
        if self._rate is not None:
            logging.info("As in v0.5, the model's dropout rate is the tuned one, %g.", self._rate)

    def _set_aux_rate(self, rate: float | None) -> None:
        task = getattr(self._workload, "task", None)
        if (default := getattr(task, "default_aux_dropout_rate", None)) is not None:
            vars(self._workload)["aux_dropout_rate"] = default if rate is None else rate
