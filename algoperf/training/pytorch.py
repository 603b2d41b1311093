"""The train step of the built-in PyTorch algorithms, which also serves any optimizer of yours."""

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

Tensors: TypeAlias = list[Tensor]

_GROUP_BYTES = 1 << 29


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass
class Passes:
    """The passes that a step can make over its batch, at the model's present parameters."""

    workload: spec.Workload
    model: Any
    model_state: spec.ModelAuxiliaryState
    hyperparameters: spec.Hyperparameters
    batch: spec.Batch
    rng: spec.RandomState
    global_step: int

    def backward(self, update_batch_norm: bool = True) -> Tensor:
        """Sets `.grad` to the gradient of the global batch's mean loss, and returns that loss."""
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
        """A forward pass for that alone, if the model has any."""
        if any(hasattr(module, "running_mean") for module in self.model.modules()):
            with torch.no_grad():
                for batch in self._micro_batches():
                    self._loss(batch, update_batch_norm=True)

    def _micro_batches(self) -> list[spec.Batch]:
        if (count := common.options().micro_batches) == 1:
            return [self.batch]
        if not holds_graphs(self.batch):
            # Slices may differ in length, and `data_selection` may keep any number of rows.
            return [tree_map(lambda rows, i=i: rows[i::count], self.batch) for i in range(count)]
        parts = micro_batches(self.batch, count, tree_map)
        return [tree_map(lambda stack, i=i: stack[i], parts) for i in range(count)]

    def _loss(self, batch: spec.Batch, update_batch_norm: bool) -> tuple[Tensor, Tensor]:
        smoothing, dropout = common.loss_options(self.hyperparameters)
        mode = spec.ForwardPassMode.TRAIN
        logits, self.model_state = self.workload.model_fn(
            self.model, batch, self.model_state, mode, self.rng, update_batch_norm, **dropout
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return losses["summed"], losses["n_valid_examples"]


def _mean_over_ranks(summed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """DDP takes the mean of the ranks' gradients, so each divides by the mean of their counts."""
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
    """An optimizer that needs only its `update`, written on lists of tensors."""

    buffers: ClassVar[tuple[str, ...]] = ()  # Each starts as zeros, of its parameter's shape.
    # Set this if no tensor's update depends on another's. `update` is then called once for each
    # of `in_groups(params)`, which saves memory and changes no result.
    is_per_tensor: ClassVar[bool] = False

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        super().__init__(params, {"lr": 0.0, "t": 0, **settings})

    def update(self, params: Tensors, grads: Tensors, *buffers: Any, **group: Any) -> None:
        """`group` has the settings, the rate `lr`, and the count `t` of updates, from 1."""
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
    """Does v <- b2 v + (1 - b2) g^2, and returns sqrt(v / (1 - b2^t)) + eps."""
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
    """What `update_params` needs.

    `schedule` gives the rate at each step, which a group's `lr_factor` multiplies. `gradient` takes
    the place of `Passes.backward`, for an algorithm that needs other passes than that one.
    """
    for group in optimizer.param_groups:
        if group.get("fused") and group["params"][0].device.type == "xla":
            group["fused"] = False  # It has no such kernels, and fuses by itself.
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
    """Reads `label_smoothing`, `dropout_rate` and `grad_clip`, each of which is optional."""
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
    # On XLA, a step whose results differed from the others' would be another program.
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
    """A whole submission around an optimizer. Give the result the name `submission`.

        submission = wrap(lambda params, h: torch.optim.RAdam(params, h.learning_rate))

    A factory that needs only the parameters gets only those. With a hyperparameter `warmup_factor`,
    each group's rate is the peak of a warm-up and a cosine decay; without, it is left alone.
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
        """Schedule-free optimizers keep other parameters for evals than for training."""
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
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
