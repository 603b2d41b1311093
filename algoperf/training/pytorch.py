"""Provides the train step of the built-in PyTorch algorithms, which fits any optimizer.

`wrap` makes a whole submission from an optimizer. For more control, return `optimizer_state(...)`
from your `init_optimizer_state`, and use this module's `update_params`.

This example takes one step of SGD on the loss p^2, with a stand-in for the workload:

>>> from types import SimpleNamespace
>>> workload = SimpleNamespace(
...     model_fn=lambda model, *_: (model[0], None),
...     loss_fn=lambda _, logits, *__: {"summed": logits**2, "n_valid_examples": 1},
...     metrics_logger=None,
... )
>>> model, batch = torch.nn.ParameterList([torch.tensor(1.0)]), {"targets": None}
>>> state = optimizer_state(torch.optim.SGD(model.parameters()), lambda step: 0.25)
>>> state, model, _ = update_params(workload, model, None, None, batch, state, 0, None)
>>> model[0].item()
0.5
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.utils._pytree import tree_map

from algoperf import spec
from algoperf.backends import pytorch
from algoperf.data.pipeline.batches import holds_graphs, micro_batches
from algoperf.training import common

__all__ = [
    "Passes",
    "Rule",
    "Tensors",
    "adam_denominator",
    "in_groups",
    "optimizer_state",
    "ranks",
    "update_params",
    "wrap",
]

Tensors: TypeAlias = list[Tensor]

_GROUP_BYTES = 1 << 29


def ranks() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, which is (0, 1) without a launcher."""
    return (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass
class Passes:
    """Runs forward and backward passes over one step's batch, at the model's current parameters.

    An algorithm that needs more than one gradient, such as SAM, gets this object in its `gradient`
    function. See `optimizer_state`.

    Args:
        workload: The problem to train on.
        model: The model, with its DDP and torch.compile wrappers.
        model_state: The model's state, which each pass replaces with the new one.
        hyperparameters: The trial's values.
        batch: This rank's share of the step's batch.
        rng: The step's random key.
        global_step: The number of steps taken so far.
    """

    workload: spec.Workload
    model: Any
    model_state: spec.ModelAuxiliaryState
    hyperparameters: spec.Hyperparameters
    batch: spec.Batch
    rng: spec.RandomState
    global_step: int

    def backward(self, update_batch_norm: bool = True) -> Tensor:
        """Sets `.grad` to the gradient of the global batch's mean loss, and returns that loss.

        Args:
            update_batch_norm: Whether the pass updates the running statistics of batch norm.
        """
        self.model.zero_grad()
        *earlier, last = self._micro_batches()
        if not earlier:
            summed, count = self._loss(last, update_batch_norm)
            mean_sum, count = _mean_over_ranks(summed.detach(), count)
            (summed / count).backward()
            return mean_sum / count

        def accumulate(batch: spec.Batch) -> Tensor:
            summed, count = self._loss(batch, update_batch_norm)
            summed.backward()
            return torch.stack([summed.detach(), torch.as_tensor(count).to(summed)])

        with getattr(self.model, "no_sync", contextlib.nullcontext)():
            totals = [accumulate(batch) for batch in earlier]
        mean_sum, count = _mean_over_ranks(*torch.stack([*totals, accumulate(last)]).sum(0))
        torch._foreach_div_(_gradients(self.model), count)
        return mean_sum / count

    def update_batch_norm(self) -> None:
        """Runs a forward pass only to update the batch statistics, if the model has any."""
        if any(hasattr(module, "running_mean") for module in self.model.modules()):
            with torch.no_grad():
                for batch in self._micro_batches():
                    self._loss(batch, update_batch_norm=True)

    def _micro_batches(self) -> list[spec.Batch]:
        """Splits the batch into as many parts as --micro_batches asks for."""
        if (count := common.options().micro_batches) == 1:
            return [self.batch]
        if not holds_graphs(self.batch):
            # The slices may differ in length, since `data_selection` may keep any number of rows.
            return [tree_map(lambda rows, i=i: rows[i::count], self.batch) for i in range(count)]
        parts = micro_batches(self.batch, count, tree_map)
        return [tree_map(lambda stack, i=i: stack[i], parts) for i in range(count)]

    def _loss(self, batch: spec.Batch, update_batch_norm: bool) -> tuple[Tensor, Tensor]:
        """Returns the summed loss of a batch, and its number of valid examples."""
        smoothing, dropout = common.loss_options(self.hyperparameters)
        mode = spec.ForwardPassMode.TRAIN
        logits, self.model_state = self.workload.model_fn(
            self.model, batch, self.model_state, mode, self.rng, update_batch_norm, **dropout
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return losses["summed"], losses["n_valid_examples"]


def _mean_over_ranks(summed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the means over the ranks of the summed loss and of the number of examples.

    DDP averages the ranks' gradients. So if each rank divides its sum by the mean count, the result
    is the gradient of the global mean loss.
    """
    if not _has_group():
        return summed, count
    totals = torch.stack([summed, torch.as_tensor(count).to(summed)])
    dist.all_reduce(totals)
    totals /= dist.get_world_size()
    return totals[0], totals[1]


def _gradients(model: torch.nn.Module) -> Tensors:
    return [p.grad for p in model.parameters() if p.grad is not None]


def in_groups(params: Tensors) -> Iterator[Tensors]:
    """Yields the parameters in order, in groups of at most 0.5 GiB or of one larger tensor.

    A `torch._foreach_` operation allocates all of its results at once. An update that takes one
    group at a time needs temporaries of a group's size, and not of the whole model's.

    Args:
        params: The tensors to divide into groups.

    >>> [len(group) for group in in_groups([torch.ones(2), torch.ones(3)])]
    [2]
    """
    group: Tensors = []
    size = 0
    for p in params:
        if group and size + p.nbytes > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(p)
        size += p.nbytes
    if group:
        yield group


class Rule(torch.optim.Optimizer):
    """Serves as the base of an optimizer that defines only `update`, on lists of tensors.

    Args:
        params: The parameters or parameter groups, as for any torch.optim.Optimizer.
        **settings: Hyperparameters, which `update` receives as keywords.

    >>> class HeavyBall(Rule):
    ...     buffers = ("m",)
    ...
    ...     def update(self, params, grads, m, *, lr, beta, **_):
    ...         torch._foreach_mul_(m, beta)
    ...         torch._foreach_add_(m, grads)
    ...         torch._foreach_add_(params, m, alpha=-lr)
    >>> p = torch.nn.Parameter(torch.tensor(1.0))
    >>> p.grad = torch.tensor(2.0)
    >>> HeavyBall([p], lr=0.25, beta=0.9).step()
    >>> p.item()
    0.5
    """

    # These name the state tensors of each parameter, which start as zeros of its shape.
    buffers: ClassVar[tuple[str, ...]] = ()
    # Set this if no tensor's update depends on another's. `update` is then called once for each
    # of `in_groups(params)`, which saves memory and changes no result.
    is_per_tensor: ClassVar[bool] = False

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        super().__init__(params, {"lr": 0.0, "t": 0, **settings})

    def update(self, params: Tensors, grads: Tensors, *buffers: Any, **group: Any) -> None:
        """Updates the parameters and the buffers in place.

        Args:
            params: The parameters that have a gradient.
            grads: Their gradients.
            *buffers: One list of tensors for each name in `self.buffers`.
            **group: The settings, the learning rate `lr`, and the number `t` of this update, which
                counts from 1.
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["t"] += 1
            params = [p for p in group["params"] if p.grad is not None]
            for p in params:
                if self.buffers and self.buffers[0] not in self.state[p]:
                    self.state[p] |= {name: torch.zeros_like(p) for name in self.buffers}
            settings = {name: value for name, value in group.items() if name != "params"}
            for part in in_groups(params) if self.is_per_tensor else filter(None, [params]):
                buffers = ([self.state[p][name] for p in part] for name in self.buffers)
                grads: list[Any] = [p.grad for p in part]
                self.update(part, grads, *buffers, **settings)


def adam_denominator(v: Tensors, grads: Tensors, b2: float, t: int, eps: float = 1e-8) -> Tensors:
    """Updates Adam's second moment in place, and returns sqrt(v / (1 - b2^t)) + eps.

    Args:
        v: The second moments. Each becomes b2 v + (1 - b2) g^2.
        grads: The gradients g.
        b2: The decay rate of the second moment.
        t: The number of this update, which counts from 1.
        eps: A small number that keeps the result above 0.

    >>> adam_denominator([torch.zeros(1)], [torch.tensor([3.0])], b2=0.75, t=1)
    [tensor([3.])]
    """
    torch._foreach_mul_(v, b2)
    torch._foreach_addcmul_(v, grads, grads, 1 - b2)
    root = list(torch._foreach_sqrt(v))
    torch._foreach_div_(root, (1 - b2**t) ** 0.5)
    torch._foreach_add_(root, eps)
    return root


def optimizer_state(
    optimizer: torch.optim.Optimizer,
    schedule: Callable[[int], float] | None,
    gradient: Callable[[Passes], Tensor] | None = None,
) -> spec.OptimizerState:
    """Builds the state that this module's `update_params` needs.

    Args:
        optimizer: Any optimizer of the model's parameters.
        schedule: A function from the step to the learning rate, or None to leave the optimizer's
            rate alone. A parameter group's `lr_factor`, if it has one, multiplies the rate.
        gradient: A function to call in place of `Passes.backward`, for an algorithm that needs
            other passes. It must set each `.grad` and return the loss.
    """
    for group in optimizer.param_groups:
        if group.get("fused") and group["params"][0].device.type == "xla":
            group["fused"] = False  # XLA has no fused optimizer kernels, and fuses by itself.
    state = {"optimizer": optimizer, "schedule": schedule}
    return state | {"gradient": gradient} if gradient else state


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: spec.Batch,
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **_: Any,
) -> spec.UpdateReturn:
    """Takes one step, and returns (optimizer_state, model, model_state).

    It logs the loss and the gradient's norm at each step up to 100, and then every 500 steps.

    Args:
        workload: The problem to train on.
        current_param_container: The model, which is updated in place.
        model_state: The model's state besides its parameters.
        hyperparameters: The trial's values. The step reads `label_smoothing`, `dropout_rate` and
            `grad_clip`, each of which is optional.
        batch: This rank's share of the step's batch.
        optimizer_state: The result of this module's `optimizer_state`.
        global_step: The number of steps taken so far.
        rng: The step's random key.
        **_: The harness's other arguments, which are ignored.
    """
    model, optimizer = current_param_container, optimizer_state["optimizer"]
    passes = Passes(workload, model, model_state, hyperparameters, batch, rng, global_step)

    def clipped_backward() -> Tensor:
        loss = optimizer_state.get("gradient", Passes.backward)(passes)
        if (clip := getattr(hyperparameters, "grad_clip", None)) is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        return loss

    if schedule := optimizer_state["schedule"]:
        for group in optimizer.param_groups:
            group["lr"] = schedule(global_step) * group.get("lr_factor", 1)
    logger = workload.metrics_logger if global_step <= 100 or global_step % 500 == 0 else None
    # On XLA every step computes the norms. A step with extra results would be compiled separately.
    on_xla = common.options().device == "xla"
    computes_grad_norm = on_xla or logger is not None
    computes_all_norms = computes_grad_norm and common.options().log_norms
    before = [p.detach().clone() for p in model.parameters()] if computes_all_norms else []

    metrics = {}
    if optimizer_state.get("takes_closure"):
        metrics["loss"] = optimizer.step(clipped_backward)
    else:
        metrics["loss"] = clipped_backward()
        if computes_grad_norm:
            metrics["grad_norm"] = get_total_norm(_gradients(model))
        optimizer.step()

    if computes_all_norms:
        after = [p.detach() for p in model.parameters()]
        metrics["update_norm"] = get_total_norm(torch._foreach_sub(after, before))
        metrics["param_norm"] = get_total_norm(after)
    if on_xla:
        optimizer_state["metrics"] = metrics
    if logger is not None:
        if on_xla:
            pytorch.current().flush()
        logger.append_scalar_metrics(metrics, global_step)
    return optimizer_state, model, passes.model_state


def wrap(make_optimizer: Callable[..., torch.optim.Optimizer]) -> common.Wrapped:
    """Builds a whole submission around an optimizer. Name the result `submission`.

    If the hyperparameters have a `warmup_factor`, each group's learning rate becomes the peak of a
    warm-up and a cosine decay over the step hint. Otherwise the rate is left alone.

    Args:
        make_optimizer: A function `(params, hyperparameters)` that returns the optimizer. One that
            requires a single argument, such as an optimizer's class, gets only the parameters.

    >>> submission = wrap(lambda params, h: torch.optim.RAdam(params, h.learning_rate))
    >>> submission.get_batch_size("ogbg")
    512
    """

    def init_optimizer_state(
        workload: spec.Workload, model: Any, model_state: Any, h: spec.Hyperparameters, rng: Any
    ) -> spec.OptimizerState:
        params = list(model.parameters())
        needs_both = _required_arguments(make_optimizer) > 1
        optimizer = make_optimizer(params, h) if needs_both else make_optimizer(params)
        schedule = None
        if (warmup_factor := getattr(h, "warmup_factor", None)) is not None:
            schedule = common.warmup_cosine(1.0, warmup_factor, workload.step_hint)
            for group in optimizer.param_groups:
                group["lr_factor"] = group["lr"]
        takes_closure = _required_arguments(optimizer.step) > 0
        return optimizer_state(optimizer, schedule) | {"takes_closure": takes_closure}

    def set_mode(state: spec.OptimizerState, mode: str) -> None:
        """Calls the optimizer's `train` or `eval`, by which a schedule-free one swaps weights."""
        if callable(switch := getattr(state["optimizer"], mode, None)):
            switch()

    def update(**arguments: Any) -> spec.UpdateReturn:
        set_mode(arguments["optimizer_state"], "train")
        return update_params(**arguments)

    def prepare_for_eval(
        optimizer_state: Any, current_param_container: Any, model_state: Any, **_: Any
    ) -> spec.UpdateReturn:
        set_mode(optimizer_state, "eval")
        return optimizer_state, current_param_container, model_state

    return common.Wrapped(init_optimizer_state, update, prepare_for_eval)


def _required_arguments(function: Callable[..., Any]) -> int:
    """Returns how many positional arguments the function cannot do without."""
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
