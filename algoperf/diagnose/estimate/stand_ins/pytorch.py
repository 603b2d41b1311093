"""Makes PyTorch on fake tensors allocate as one rank on a CUDA device would.

The fake tensors are on the CPU, since autograd on fake CUDA tensors needs a CUDA driver or a
compiled extension. Where a CPU has other kernels than CUDA, these stand-ins take their place.
B batch, T frames, N heads, L queries, M keys, H hidden width.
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

# What a read of a fake tensor should give, by its storage, where that is known.
LIKELY_VALUES = WeakIdKeyDictionary()

_CUDA_CALLS = "synchronize", "current_device", "set_device", "empty_cache", "memory_allocated"
_LARGE_NUMEL = 1 << 20  # Elements. A smaller tensor that goes to the host is there to be logged.


class FirstRank(ControlGroup):
    """Rank 0 of ranks that are not there, and that would all say what it says."""

    def __init__(self, size: int) -> None:
        super().__init__()
        if size > 1:
            self.size, self.launch = size, Launch(launcher="variables", size=size, local_size=size)
            self.launch.export()
        if size > 1 and not dist.is_initialized():
            import torch.distributed._tools.fake_collectives  # Each registers what it names.
            import torch.testing._internal.distributed.fake_pg  # noqa: F401

            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)

    def gather(self, topic: str, value: Any = None, patience_sec: float | None = None) -> list[Any]:
        return [value] * self.size


class Replica(nn.parallel.DistributedDataParallel):
    """Has DDP's buckets and its face, but not its reducer, which needs real tensors."""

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
    """Lets a submission that names the device "cuda" reach the fake tensors."""

    def __init__(self, add_caveat: Callable[[str], None]) -> None:
        self._add_caveat = add_caveat

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.cpu and args[0].numel() > _LARGE_NUMEL:
            self._add_caveat(
                "What the submission moves to the host is counted as if on the device."
            )
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        if func in (Tensor.to, torch._C._nn._parse_to) and len(args) > (at := func is Tensor.to):
            args = (*args[:at], _cpu_for_cuda(args[at]), *args[at + 1 :])
        return func(*args, **kwargs)


def _cpu_for_cuda(device: Any) -> Any:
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
    """Calls the memory-efficient kernel, which CUDA picks for float32."""
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Keeps a mask of bytes, as CUDA does. A CPU keeps one of floats."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _ctc_loss(log_p_TBV: Tensor, ids_BL: Tensor, *_: Any, **__: Any) -> Tensor:
    """Keeps a table of the forward algorithm's size, and returns a loss for each example."""
    states = ids_BL.new_zeros(len(log_p_TBV), len(ids_BL), 2 * ids_BL.shape[1] + 1)
    return log_p_TBV.gather(2, states[..., :1].expand_as(states)).exp().sum((0, 2))


def _pack(x: Tensor, lengths_B: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Packs sequences as if each had the full length."""
    x_TBD = x.transpose(0, 1) if batch_first else x
    batch_sizes_T = lengths_B.new_empty(len(x_TBD))
    LIKELY_VALUES[batch_sizes_T.untyped_storage()] = x_TBD.shape[1]
    return x_TBD.flatten(0, 1).contiguous(), batch_sizes_T


def _unpack(rows: Tensor, batch_sizes_T: Tensor, batch_first: bool, *_: Any) -> tuple[Tensor, ...]:
    x_TBD = rows.unflatten(0, (len(batch_sizes_T), -1)).clone()
    return x_TBD.transpose(0, 1) if batch_first else x_TBD, batch_sizes_T.new_empty(x_TBD.shape[1])


def _lstm(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Has the products of cuDNN's LSTM, and keeps as much: the gates and two states a frame."""
    is_packed = isinstance(arguments[0], Tensor)
    (hidden, cell), weights, _, layers, _, _, is_bidirectional = arguments[is_packed:][:7]
    directions, width = 1 + is_bidirectional, cell.shape[-1]
    each = len(weights) // layers // directions
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            input_kernel, hidden_kernel, *biases = weights[number * each : (number + 1) * each]
            gates = F.linear(x, input_kernel, *biases[:1])
            gates = gates + F.linear(gates[..., :width].tanh(), hidden_kernel, *biases[1:2])
            outputs.append(gates.sigmoid().unflatten(-1, (4, width)).sum(-2).tanh())
        x = torch.cat(outputs, dim=-1)
    return x, hidden, cell


def _cpu_and_cuda(supports_xla: bool = True) -> list[str]:
    return ["cpu", "cuda"]


def _gather_object(objects: list[Any], own: Any, group: Any = None) -> None:
    objects[:] = [own] * len(objects)


@functools.cache
def install() -> None:
    """Puts the stand-ins in place, for the rest of this process."""
    torch.compiler.set_stance("force_eager")
    vars(F).update(scaled_dot_product_attention=_attention, dropout=_dropout, ctc_loss=_ctc_loss)
    vars(torch._VF).update(_pack_padded_sequence=_pack, _pad_packed_sequence=_unpack, lstm=_lstm)
    vars(dist).update(all_gather_object=_gather_object, broadcast_object_list=lambda *_, **__: None)
    vars(torch.cuda).update(dict.fromkeys(_CUDA_CALLS, lambda *_, **__: 0))
    start_autocast = torch.autocast.__init__

    def autocast_on_the_cpu(self: Any, device_type: str, *more: Any, **keywords: Any) -> None:
        start_autocast(self, "cpu" if device_type == "cuda" else device_type, *more, **keywords)

    torch.autocast.__init__ = autocast_on_the_cpu  # type: ignore[method-assign]
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, "_get_capturable_supported_devices"):
            vars(module)["_get_capturable_supported_devices"] = _cpu_and_cuda
    # On CUDA, torch.optim updates all tensors at once by default, with temporaries to match.
    optimizer._foreach_supported_types.append(FakeTensor)
    vars(optimizer)["_get_foreach_kernels_supported_devices"] = _cpu_and_cuda
