"""Intercepts each operation on fake tensors, to count its memory and FLOPs."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from algoperf.diagnose.estimate.stand_ins.pytorch import LIKELY_VALUES
from algoperf.diagnose.estimate.tracing import Tracer

aten = torch.ops.aten

_BLOCK_BYTES = 512  # CUDA's allocator rounds each tensor up to a multiple of this.
_FACTORIES = (aten.zeros, aten.ones, aten.full)
# In a healthy run, tests for NaN and infinity give these answers. The operations below them pass
# such an answer on, or negate it.
_LIKELY_ANSWERS = {aten.isnan: False, aten.isinf: False, aten.isfinite: True}
_KEEP_THE_ANSWER = (aten.all, aten.any, aten.stack, aten._to_copy, aten.mul, aten.bitwise_and)
_NEGATE_THE_ANSWER = (aten.logical_not, aten.bitwise_not)


class AllocationMeter(TorchDispatchMode):
    """Counts the live bytes, their peak and the FLOPs of all operations on fake tensors.

    It also answers the operations that need a tensor's value, which a fake tensor lacks.
    """

    def __init__(self, device: torch.device, tracer: Tracer) -> None:
        super().__init__()
        self.live = self.peak = self.flops = 0
        self.is_loading = False
        # This maps each live storage to whether it was created while a batch was loading.
        self.storages = WeakIdKeyDictionary()
        self.written = WeakIdKeyDictionary()  # These storages were changed in place.
        self._device, self._tracer = device, tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, func.overloadpacket
        is_unknown = bool(args) and isinstance(args[0], FakeTensor) and args[0].constant is None
        if operation is aten._local_scalar_dense and is_unknown:
            return self.guess(args[0])
        if operation in (aten.equal, aten.allclose):
            return self._tracer.guess_a_branch()
        if operation in _FACTORIES and args[0] in ([], [1]) and str(kwargs["device"]) == "cpu":
            # This may be an optimizer's step counter. As a constant it keeps its true value, for
            # as long as only other constants go into it.
            with unset_fake_temporarily():
                counter = func(*args, **kwargs)
            return aten.lift_fresh(counter)

        result = self._as_if_all_were_selected(operation, *args)
        if result is None:
            result = func(*args, **kwargs)
        self._propagate_likely_value(operation, args, result)
        if operation in flop_registry:
            self.flops += flop_registry[operation](*args, **kwargs, out_val=result)
        if func._schema.is_mutable:
            changed = tensors_in((args[:1], kwargs.get("out")))
            self.written.update({tensor.untyped_storage(): True for tensor in changed})
        for tensor in tensors_in(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == self._device.type:
                self._count(tensor.untyped_storage())
        return result

    def guess(self, tensor: Tensor) -> float:
        """Returns a made-up value for the tensor, such as a healthy run might find in it."""
        likely = LIKELY_VALUES.get(tensor.untyped_storage())
        if likely is None and tensor.dtype is torch.bool:
            return self._tracer.guess_a_branch()
        self._tracer.note_guess()
        return (1.0 if tensor.is_floating_point() else 1) if likely is None else likely

    def _as_if_all_were_selected(self, operation: Any, *args: Any) -> Tensor | None:
        """Returns the largest result that a selection by a mask can have, or else None."""
        if operation is aten.nonzero:
            result = args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        elif operation is aten.masked_select:
            result = args[0].new_empty(args[0].numel())
        elif operation is aten.index and len(args[1]) == 1 and args[1][0].dtype is torch.bool:
            result = args[0].new_empty(args[1][0].numel(), *args[0].shape[args[1][0].ndim :])
        else:
            return None
        self._tracer.note_guess("selects by a mask, which was assumed to select everything")
        return result

    def _propagate_likely_value(self, operation: Any, args: Any, result: Any) -> None:
        """Makes a test for NaN or infinity find none, even once it is reduced or negated."""
        if operation is aten._amp_foreach_non_finite_check_and_unscale_:  # GradScaler's test.
            LIKELY_VALUES[args[1].untyped_storage()] = 0.0
        if not (isinstance(result, FakeTensor) and result.dtype is torch.bool):
            return
        first_input = next(iter(tensors_in(args)), result)
        input_answer, answer = (
            LIKELY_VALUES.get(first_input.untyped_storage()),
            _LIKELY_ANSWERS.get(operation),
        )
        is_self_comparison = operation is aten.eq and args[0] is args[1]  # `isfinite` does this.
        if is_self_comparison or (operation is aten.any and first_input.is_floating_point()):
            answer = True
        elif operation in _KEEP_THE_ANSWER:
            answer = input_answer
        elif operation in _NEGATE_THE_ANSWER and input_answer is not None:
            answer = not input_answer
        if answer is not None:
            LIKELY_VALUES[result.untyped_storage()] = answer

    def _count(self, storage: torch.UntypedStorage) -> None:
        """Adds a new storage to the live bytes, until it is garbage collected."""
        if storage not in self.storages:
            self.storages[storage] = self.is_loading
            size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self.live -= size


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
