"""Runs PyTorch's forward and backward passes, and averages the gradients over the ranks."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map

from algoperf import spec
from algoperf.training import common, harness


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
        sets_train_mode: Whether a pass first calls `model.train()`, as the baselines do. Without
            that call, `wmt` has no dropout after its first eval.
    """

    workload: spec.Workload
    model: Any
    model_state: spec.ModelAuxiliaryState
    hyperparameters: spec.Hyperparameters
    batch: spec.Batch
    rng: spec.RandomState
    global_step: int
    sets_train_mode: bool = True

    def backward(self, update_batch_norm: bool = True) -> Tensor:
        """Sets `.grad` to the gradient of the global batch's mean loss, and returns that loss.

        Args:
            update_batch_norm: Whether the pass updates the running statistics of batch norm.
        """
        self.model.zero_grad()
        if harness.options().micro_batches == 1:
            summed, count = self.forward(self.batch, update_batch_norm)
            mean_sum, count = _mean_over_ranks(summed.detach(), count)
            (summed / count).backward()
            return mean_sum / count

        def accumulate(batch: spec.Batch) -> Tensor:
            summed, count = self.forward(batch, update_batch_norm)
            summed.backward()
            return torch.stack([summed.detach(), torch.as_tensor(count).to(summed)])

        *earlier, last = self.micro_batches()
        with self._without_sync():
            totals = [accumulate(batch) for batch in earlier]
        mean_sum, count = _mean_over_ranks(*torch.stack([*totals, accumulate(last)]).sum(0))
        torch._foreach_div_(gradients(self.model), count)
        return mean_sum / count

    def backward_with_graph(self, update_batch_norm: bool = True) -> Tensor:
        """Does what `backward` does, and leaves gradients that can be differentiated once more."""
        if harness.options().micro_batches > 1:
            raise harness.UsageError(
                "This optimizer differentiates the gradient, so the graph of the whole batch must "
                "stay in memory. Drop --micro_batches, or use a smaller batch."
            )
        self.model.zero_grad()
        params = [p for p in self.model.parameters() if p.requires_grad]
        # Neither compiled code nor the fused kernels for attention have a second derivative.
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
            with self._without_sync():
                summed, count = self.forward(self.batch, update_batch_norm)
            mean_sum, count = _mean_over_ranks(summed.detach(), count)
            grads = torch.autograd.grad(
                summed / count, params, create_graph=True, allow_unused=True
            )
        local = {p: grad for p, grad in zip(params, grads, strict=True) if grad is not None}
        averages = _GlobalGradient.apply(list(local.values()), *local)
        for p, average in zip(local, averages, strict=True):
            p.grad = average
        return mean_sum / count

    def update_batch_norm(self) -> None:
        """Runs a forward pass only to update the batch statistics, if the model has any."""
        if any(hasattr(module, "running_mean") for module in self.model.modules()):
            with torch.no_grad():
                for batch in self.micro_batches():
                    self.forward(batch, update_batch_norm=True)

    def micro_batches(self) -> list[spec.Batch]:
        """Returns the parts of the batch. There are as many as --micro_batches asks for."""
        if (count := harness.options().micro_batches) == 1:
            return [self.batch]
        if not harness.holds_graphs(self.batch):
            # The slices may differ in length, since `data_selection` may keep any number of rows.
            return [tree_map(lambda rows, i=i: rows[i::count], self.batch) for i in range(count)]
        parts = harness.micro_batches(self.batch, count, tree_map)
        return [tree_map(lambda stack, i=i: stack[i], parts) for i in range(count)]

    def _without_sync(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which DDP does not average the gradients."""
        return getattr(self.model, "no_sync", contextlib.nullcontext)()

    def forward(self, batch: spec.Batch, update_batch_norm: bool) -> tuple[Tensor, Tensor]:
        """Returns the summed loss of a batch, and its number of valid examples."""
        smoothing, dropout = common.loss_options(self.hyperparameters)
        mode = spec.ForwardPassMode.TRAIN
        # The model inside any DDP wrapper is the one whose mode decides on dropout.
        if self.sets_train_mode and not getattr(self.model, "module", self.model).training:
            self.model.train()
        logits, self.model_state = self.workload.model_fn(
            self.model, batch, self.model_state, mode, self.rng, update_batch_norm, **dropout
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return losses["summed"], losses["n_valid_examples"]


class _GlobalGradient(torch.autograd.Function):
    """Averages the ranks' gradients, so that differentiating the result averages too.

    DDP would average only the values, and each rank would get the curvature of its own examples.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.grads, ctx.params = grads, params
        return _averaged_copies(grads)

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            terms = [(g * v).sum() for g, v in zip(ctx.grads, vectors, strict=True)]
            slope = torch.stack(terms).sum()
        products = torch.autograd.grad(slope, ctx.params, retain_graph=True, materialize_grads=True)
        return None, *_averaged_copies(products)


def _averaged_copies(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    copies = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    average_over_ranks(copies)
    return copies


def average_over_ranks(tensors: Iterable[Tensor]) -> None:
    """Replaces each tensor, in place, by its mean over the ranks."""
    if _has_group():
        for tensor in tensors:
            dist.all_reduce(tensor)
            tensor /= dist.get_world_size()


def _mean_over_ranks(summed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the means over the ranks of the summed loss and of the number of examples.

    DDP averages the ranks' gradients. So if each rank divides its sum by the mean count, the result
    is the gradient of the global mean loss.
    """
    if not _has_group():
        return summed, count
    totals = torch.stack([summed, torch.as_tensor(count).to(summed)])
    average_over_ranks([totals])
    return totals[0], totals[1]


def gradients(model: torch.nn.Module) -> list[Tensor]:
    """Returns the `.grad` of each parameter that has one."""
    return [p.grad for p in model.parameters() if p.grad is not None]
