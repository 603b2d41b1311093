"""Steps a PyTorch optimizer with the closure or the differentiable gradient that it needs.

Signatures rarely tell: nearly every `step` has an optional closure. So a first step that fails for
want of either is undone, and is taken again with it. These keys of the optimizer state, which are
named for the options of `wrap`, hold what is needed:

    closure        "all_passes" if the closure computes every gradient, as for L-BFGS, or
                   "later_passes" if the first gradient must be there before `step`, as for SAM.
    create_graph   Whether the optimizer differentiates the gradient.
    takes_closure  Whether `step` has a required argument. Without `closure`, it means "all_passes".
"""

import copy
import traceback
from typing import Any

import torch
from torch import Tensor

from algoperf import spec
from algoperf.training.harness import UsageError
from algoperf.training.passes.pytorch import Passes, gradients
from algoperf.training.step.pytorch import FinishGradient

CLOSURES = ("all_passes", "later_passes")


def advance(passes: Passes, state: spec.OptimizerState, finish_gradient: FinishGradient) -> None:
    """Updates the parameters. In the first step, it also finds out what the optimizer needs."""
    start = _Start(passes.model, state["optimizer"]) if passes.global_step == 0 else None
    attempt = _Attempt(passes, state, finish_gradient)
    while True:
        try:
            return attempt.run()
        except Exception as error:
            if not (need := attempt.need_behind(error)):
                raise
            if start is None or start.has_changed_tensors():
                raise UsageError(_advice(need, error, passes.global_step)) from error
        start.restore()
        state |= need
        # An optimizer that refuses to step without a closure does not say which kind it wants.
        is_guess = need.get("closure") == "later_passes" and not state["takes_closure"]
        attempt = _Attempt(passes, state, finish_gradient, start if is_guess else None)


class _Attempt:
    """Takes one step in the way that the optimizer state prescribes.

    With `start`, it checks a guess of "later_passes". If the first call of the closure finds the
    parameters where they started, the gradient before it was needless.
    """

    def __init__(
        self,
        passes: Passes,
        state: spec.OptimizerState,
        finish_gradient: FinishGradient,
        start: "_Start | None" = None,
    ) -> None:
        self._passes, self._state, self._start = passes, state, start
        self._finish_gradient = finish_gradient
        self._closure = state.get("closure") or ("all_passes" if state["takes_closure"] else None)
        self._pass_count = 0

    def run(self) -> None:
        if self._closure != "all_passes":
            self._backward()
        self._state["optimizer"].step(*[self._backward] if self._closure else [])
        if self._state.get("create_graph"):
            for gradient in gradients(self._passes.model):
                gradient.detach_()  # This frees the graph.

    def need_behind(self, error: Exception) -> dict[str, Any]:
        """Returns the option that an error of this attempt calls for, or an empty dict."""
        line = traceback.extract_tb(error.__traceback__)[-1].line
        text = f"{error!r} {line}"
        if "does not require grad" in text and "create_graph" not in self._state:
            return {"create_graph": True}
        calls_none = "'NoneType' object is not callable" in text
        lacks_closure = (calls_none or "closure" in text.lower()) and not self._closure
        lacks_gradient = "None" in text and not self._pass_count and "closure" not in self._state
        return {"closure": "later_passes"} if lacks_closure or lacks_gradient else {}

    def _backward(self) -> Tensor:
        passes, state = self._passes, self._state
        if self._start and self._pass_count == 1 and not self._start.has_moved_params():
            self._start.forget_passes()
            state["closure"], self._start, self._pass_count = "all_passes", None, 0
        # Later passes, as of SAM, are at weights that are never evaluated. But a step that requires
        # its closure, as a line search does, may well end at the weights of its last pass.
        update_batch_norm = not self._pass_count or "closure" not in state
        self._pass_count += 1
        backward = passes.backward_with_graph if state.get("create_graph") else passes.backward
        with torch.enable_grad():
            loss = backward(update_batch_norm)
        self._finish_gradient(loss)
        return loss


class _Start:
    """Remembers the model and the optimizer before the first step, without copying their tensors.

    Containers, buffers and random generators can be put back. A change to any other tensor can
    only be noticed.
    """

    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self._params = list(model.parameters())
        self._norms = _norms(self._params)
        self._versions: dict[Tensor, int] = {p: p._version for p in self._params}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._visit(optimizer)
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        self._cpu_generator = torch.get_rng_state()
        self._cuda_generator = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def has_moved_params(self) -> bool:
        if any(p._version != self._versions[p] for p in self._params):
            return True
        # Writing through `.data` leaves the version as it is.
        return not all(map(torch.equal, _norms(self._params), self._norms))

    def has_changed_tensors(self) -> bool:
        is_changed = (tensor._version != version for tensor, version in self._versions.items())
        return any(is_changed) or self.has_moved_params()

    def forget_passes(self) -> None:
        """Undoes what passes leave behind: batch statistics, and the random numbers of dropout."""
        with torch.no_grad():
            for buffer, value in self._buffers:
                buffer.copy_(value)
        torch.set_rng_state(self._cpu_generator)
        if self._cuda_generator is not None:
            torch.cuda.set_rng_state(self._cuda_generator)

    def restore(self) -> None:
        """Undoes the passes, and what the optimizer has noted, such as its count of steps."""
        self.forget_passes()
        for container, content in self._containers.values():
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._versions[value] = value._version
        elif isinstance(value, dict | list) and id(value) not in self._containers:
            self._containers[id(value)] = value, copy.copy(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(item)
        elif hasattr(value, "param_groups"):  # An optimizer may hold others.
            self._visit(getattr(value, "__dict__", None))


def _norms(params: list[Any]) -> list[Tensor]:
    return [p.detach().norm() for p in params if p.requires_grad]


def _advice(need: dict[str, Any], error: Exception, step: int) -> str:
    """Returns the message for a need that showed itself too late to take the step again."""
    problem = f"In step {step}, the optimizer raised {error!r}."
    if "create_graph" in need:
        return f"{problem} It seems to differentiate the gradient. Pass create_graph=True to wrap."
    return (
        f'{problem} It seems to need a closure. Pass closure="later_passes" to wrap if it reads '
        'the gradient before it calls the closure, as SAM does, or else closure="all_passes". '
        "Of several optimizers, only the first gets the closure."
    )
