"""Makes PyTorch allocate fake tensors as one rank on a CUDA device would.

The fake tensors are on the CPU, because autograd on fake CUDA tensors needs a CUDA driver or a
compiled extension. Where the CPU's kernels allocate differently from CUDA's, the stand-ins in this
file replace them. They keep similar memory, but do not compute the same values.

Shapes: B batch, T frames, D features, V vocabulary, L length of the labels.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from algoperf.distributed.env import Launch
from algoperf.distributed.group import ControlGroup

# This maps a fake tensor's storage to the value that reading it should give, where one is known.
LIKELY_VALUES = WeakIdKeyDictionary()

_CUDA_CALLS = "synchronize", "current_device", "set_device", "empty_cache", "memory_allocated"
# A tensor with at most this many elements is assumed to go to the host only to be logged.
_LARGE_NUMEL = 1 << 20


class FakeControlGroup(ControlGroup):
    """Acts as rank 0 of a group whose other ranks do not exist, and always agree with it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        if size > 1:
            self.size, self.launch = size, Launch(launcher="variables", size=size, local_size=size)
            self.launch.export()
        if size > 1 and not dist.is_initialized():
            # Importing these registers the fake collectives and the fake process group.
            import torch.distributed._tools.fake_collectives
            import torch.testing._internal.distributed.fake_pg  # noqa: F401

            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)

    def gather(self, topic: str, value: Any = None, timeout_sec: float | None = None) -> list[Any]:
        return [value] * self.size


class FakeDDP(nn.parallel.DistributedDataParallel):
    """Stands in for DDP, with its interface and buckets but not its reducer.

    The reducer needs real tensors.
    """

    has_comm_hook = False
    __getstate__, __setstate__ = nn.Module.__getstate__, nn.Module.__setstate__  # For deepcopy.

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.require_backward_grad_sync = True
        self.buckets = [torch.empty_like(p) for p in module.parameters() if p.requires_grad]

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return dist.group.WORLD

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self.has_comm_hook = True


class RedirectCudaToCpu(TorchFunctionMode):
    """Replaces the device "cuda" by the CPU, where the fake tensors are, in all torch calls."""

    def __init__(self, add_caveat: Callable[[str], None]) -> None:
        self._add_caveat = add_caveat

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.cpu and args[0].numel() > _LARGE_NUMEL:
            self._add_caveat(
                "Tensors that the submission moves to the host are counted as if they stayed on "
                "the device."
            )
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        index = 1 if func is Tensor.to else 0  # This is where the device is among the arguments.
        if func in (Tensor.to, torch._C._nn._parse_to) and len(args) > index:
            args = (*args[:index], _cpu_for_cuda(args[index]), *args[index + 1 :])
        return func(*args, **kwargs)


def _cpu_for_cuda(device: Any) -> Any:
    """Returns "cpu" if the argument names a CUDA device, and otherwise the argument itself."""
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if is_named or type(device) is int else device


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Replaces attention with the memory-efficient kernel, which CUDA picks for float32."""
    if torch.is_autocast_enabled(device_type := query.device.type):
        query, key, value = (
            x.to(torch.get_autocast_dtype(device_type)) for x in (query, key, value)
        )
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Replaces dropout with one that keeps a mask of bytes, as CUDA does, and not of floats."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _ctc_loss(log_p_TBV: Tensor, ids_BL: Tensor, *_: Any, **__: Any) -> Tensor:
    """Replaces the CTC loss with one that keeps a table as large as the forward algorithm's."""
    states = ids_BL.new_zeros(len(log_p_TBV), len(ids_BL), 2 * ids_BL.shape[1] + 1)
    return log_p_TBV.gather(2, states[..., :1].expand_as(states)).exp().sum((0, 2))


def _pack(x: Tensor, lengths_B: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Replaces `pack_padded_sequence`, and assumes that every sequence has the full length."""
    x_TBD = x.transpose(0, 1) if batch_first else x
    batch_sizes_T = lengths_B.new_empty(len(x_TBD))
    LIKELY_VALUES[batch_sizes_T.untyped_storage()] = x_TBD.shape[1]
    return x_TBD.flatten(0, 1).contiguous(), batch_sizes_T


def _unpack(rows: Tensor, batch_sizes_T: Tensor, batch_first: bool, *_: Any) -> tuple[Tensor, ...]:
    """Replaces `pad_packed_sequence`, as the inverse of `_pack`."""
    x_TBD = rows.unflatten(0, (len(batch_sizes_T), -1)).clone()
    return x_TBD.transpose(0, 1) if batch_first else x_TBD, batch_sizes_T.new_empty(x_TBD.shape[1])


def _lstm(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Replaces cuDNN's LSTM with the same matrix products and as many saved activations.

    Those are the gates and two states for each frame.
    """
    is_packed = isinstance(arguments[0], Tensor)
    (hidden, cell), weights, _, layers, _, _, is_bidirectional = arguments[is_packed:][:7]
    directions, width = 1 + is_bidirectional, cell.shape[-1]
    weights_per_cell = len(weights) // layers // directions
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            input_kernel, hidden_kernel, *biases = weights[
                number * weights_per_cell : (number + 1) * weights_per_cell
            ]
            gates = F.linear(x, input_kernel, *biases[:1])
            gates = gates + F.linear(gates[..., :width].tanh(), hidden_kernel, *biases[1:2])
            outputs.append(gates.sigmoid().unflatten(-1, (4, width)).sum(-2).tanh())
        x = torch.cat(outputs, dim=-1)
    return x, hidden, cell


def _cpu_and_cuda(supports_xla: bool = True) -> list[str]:
    """Replaces torch.optim's lists of supported devices, so that the CPU takes CUDA's paths."""
    return ["cpu", "cuda"]


def _gather_object(objects: list[Any], value: Any, group: Any = None) -> None:
    """Replaces `all_gather_object`, as if every rank had sent the same value."""
    objects[:] = [value] * len(objects)


@functools.cache
def install() -> None:
    """Patches the stand-ins into torch, for the rest of this process."""
    torch.compiler.set_stance("force_eager")
    vars(F).update(scaled_dot_product_attention=_attention, dropout=_dropout, ctc_loss=_ctc_loss)
    vars(torch._VF).update(_pack_padded_sequence=_pack, _pad_packed_sequence=_unpack, lstm=_lstm)
    vars(dist).update(all_gather_object=_gather_object, broadcast_object_list=lambda *_, **__: None)
    vars(torch.cuda).update(dict.fromkeys(_CUDA_CALLS, lambda *_, **__: 0))
    start_autocast = torch.autocast.__init__

    def autocast_on_the_cpu(self: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        start_autocast(
            self, "cpu" if device_type == "cuda" else device_type, *arguments, **keywords
        )

    torch.autocast.__init__ = autocast_on_the_cpu  # type: ignore[method-assign]
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, "_get_capturable_supported_devices"):
            vars(module)["_get_capturable_supported_devices"] = _cpu_and_cuda
    # On CUDA, torch.optim updates all tensors at once by default, with temporaries to match.
    optimizer._foreach_supported_types.append(FakeTensor)
    vars(optimizer)["_get_foreach_kernels_supported_devices"] = _cpu_and_cuda
