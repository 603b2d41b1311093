"""Saves tensors as views of their storages, so that strides and shared memory are restored too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from algoperf import spec
from algoperf.backends.checksum.pytorch import checksum_on_device
from algoperf.backends.pytorch import current, unwrap_module
from algoperf.backends.serialization import handlers
from algoperf.backends.serialization.autograd import pytorch as autograd
from algoperf.backends.serialization.ddp import pytorch as ddp
from algoperf.backends.serialization.handlers import ArrayData, Parts, TypeHandler
from algoperf.backends.serialization.layers.pytorch import LayerAttributes, hooks_of
from algoperf.backends.serialization.model import ModelSaver
from algoperf.backends.serialization.registry import is_from

_DENSE_TYPES = (Tensor, nn.Parameter, nn.Buffer)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _array_data_of(storage: torch.UntypedStorage) -> ArrayData:
    return ArrayData(
        lambda: _as_bytes(storage).cpu().numpy(), lambda: checksum_on_device(_as_bytes(storage))
    )


def _is_dense(value: Any) -> bool:
    """Returns whether the value is an ordinary tensor, which a storage and strides describe."""
    is_tensor = type(value) in _DENSE_TYPES
    return (
        is_tensor and value.layout is torch.strided and not (value.is_quantized or value.is_conj())
    )


def _owns_plain_storage(tensor: Tensor) -> bool:
    """Returns whether a tensor's values alone, as the model's file has them, can restore it.

    That is not so for a view into a larger storage, for unusual strides, or for other dtypes.
    """
    return tensor.device.type == "xla" or (
        tensor.is_contiguous()
        and tensor.dtype in (torch.float32, torch.int64)
        and tensor.untyped_storage().nbytes() == tensor.nbytes
    )


def _tensor_state(tensor: Tensor) -> Parts:
    """Returns a tensor's state besides its values: its gradient and any Python attributes."""
    values = {k: v for k, v in vars(tensor).items() if k not in ("persistent", "_is_buffer")}
    return values | autograd.autograd_state(tensor)


def _sparse_init_args(tensor: Tensor) -> Parts:
    entries = {"indices": tensor._indices(), "values": tensor._values()}
    return {**entries, "size": tuple(tensor.shape), "is_coalesced": tensor.is_coalesced()}


class PyTorchSaver(ModelSaver):
    """Saves a PyTorch model, and supplies the handlers for tensors and other types of torch."""

    packages = ("torch",)
    stateless_packages = (
        "torch.distributed",
        "torch._C",
        "torch.cuda.streams",
        "torch.utils.hooks",
    )
    stateful_packages = ("torch.distributed.algorithms", "torch.distributed.optim")
    trusted_classes = (
        *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
        torch.amp.GradScaler,
    )

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._unwrapped, self._device = model, unwrap_module(model), device
        self._is_replaced = False
        self._layers = LayerAttributes(self._unwrapped)
        self.handlers = (
            TypeHandler(
                name="tensor",
                covers=_is_dense,
                init_args=self._tensor_init_args,
                make=lambda _, init_args: self._make_tensor(init_args),
                reuse=self._reuse_tensor,
                state=_tensor_state,
                fill=self._fill_tensor,
            ),
            TypeHandler(
                name="sparse tensor",
                covers=lambda t: type(t) is Tensor and t.is_sparse and not t.requires_grad,
                init_args=_sparse_init_args,
                make=lambda _, init_args: torch.sparse_coo_tensor(
                    **init_args, check_invariants=True
                ),
            ),
            TypeHandler(
                name="storage",
                covers=handlers.is_instance_of(torch.UntypedStorage),
                init_args=lambda storage: {"": _array_data_of(storage), "device": storage.device},
                make=lambda _, init_args: (
                    torch.tensor(init_args[""]).to(init_args["device"]).untyped_storage()
                ),
                reuse=_reuse_storage,
            ),
            TypeHandler(
                name="wrapped tensor",  # A DTensor is one.
                covers=lambda value: isinstance(value, Tensor) and hasattr(value, "to_local"),
                reuse=handlers.reuse_unchanged,
                state=lambda tensor: {"_local_tensor": tensor._local_tensor},
            ),
            TypeHandler(
                name="model wrapper",  # This is a copy of a model in DDP, or of a compiled one.
                covers=lambda value: (
                    isinstance(value, nn.Module) and value is not unwrap_module(value)
                ),
                init_args=lambda model: {
                    "": unwrap_module(model),
                    "compiled": hasattr(model, "_orig_mod"),
                    "bucket order": ddp.bucket_order(model),
                },
                make=lambda _, init_args: _with_buckets(_wrap_model(init_args), init_args),
                reuse=_with_buckets,
                state=ddp.wrapper_state,
                fill=ddp.fill_wrapper,
            ),
            TypeHandler(
                name="Size",
                covers=handlers.is_instance_of(torch.Size),
                init_args=lambda size: {"": tuple(size)},
                make=lambda _, init_args: torch.Size(init_args[""]),
            ),
            handlers.text_handler("torch dtype", torch.dtype, _DTYPES.__getitem__),
            handlers.text_handler(
                "device", torch.device, self._device_of, lambda device: device.type
            ),
            handlers.generator_handler(
                "torch Generator",
                torch.Generator,
                lambda generator: (generator.device, generator.get_state()),
                lambda generator, state: generator.set_state(state[1]),
                lambda init_args: torch.Generator(init_args["state"][0]),
            ),
        )

    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, Tensor]:
        self._is_replaced = unwrap_module(params) is not self._unwrapped
        return dict(unwrap_module(params).state_dict(keep_vars=True))

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        with torch.no_grad():
            for name, tensor in self._unwrapped.state_dict(keep_vars=True).items():
                saved = torch.from_numpy(arrays[name])
                if _owns_plain_storage(tensor):
                    tensor.copy_(saved)
                else:  # If it was a view into a shared storage, the extra state makes it one again.
                    is_parameter = isinstance(tensor, nn.Parameter)
                    tensor.data = saved.to(tensor.device) if is_parameter else tensor.copy_(saved)

    def bucket_order(self) -> tuple[int, ...]:
        return ddp.bucket_order(self._model)

    def arrange_buckets(
        self, order: Sequence[int] | None, compute_loss: Callable[[], Tensor]
    ) -> None:
        if order is not None:
            ddp.arrange_buckets(self._model, order)
        elif ddp.order_matters(self._model):
            compute_loss().backward()
            hook_states = [state for _, state in ddp.wrapper_state(self._model)["hooks"]]
            if any(is_from(type(state), self.stateful_packages) for state in hook_states):
                self.note_inexact("the checkpoint did not hold the state of DDP's hook")

    def checksum(self, tensor: Tensor) -> int:
        return checksum_on_device(torch.as_tensor(tensor))

    def externals(self) -> dict[str, Any]:
        tensors = dict(self._unwrapped.named_parameters()) | dict(self._unwrapped.named_buffers())
        non_persistent = self._non_persistent_buffers()
        in_memory = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.device.type != "xla"
            and _owns_plain_storage(tensor)
            and name not in non_persistent
        }
        return {
            "the model": self._model,
            "the model in the compiler": getattr(self._model, "_orig_mod", self._model),
            **{f"the module {name!r}": module for name, module in self._unwrapped.named_modules()},
            **tensors,
            **{f"the memory of {name}": t.untyped_storage() for name, t in in_memory.items()},
        }

    def extra_state(self) -> Parts:
        """Returns the state on the model that its `state_dict` leaves out.

        That is mainly the gradients, which a submission may accumulate over steps. The key "."
        holds the tensors' shardings. If the submission has replaced the model, the key "" holds the
        values of the first model.
        """
        parts: Parts = {name: _tensor_state(p) for name, p in self._unwrapped.named_parameters()}
        storage_owners: dict[torch.UntypedStorage, str] = {}
        for name, p in self._unwrapped.named_parameters():
            is_tied = p.device.type != "xla" and (
                storage_owners.setdefault(p.untyped_storage(), name) != name
            )
            if is_tied or not _owns_plain_storage(p):
                parts[name]["data"] = p.data
        non_persistent = self._non_persistent_buffers()
        for name, buffer in self._unwrapped.named_buffers():
            if name in non_persistent or not _owns_plain_storage(buffer):
                parts[name] = buffer.detach()
        tensors = self._unwrapped.state_dict(keep_vars=True).items()
        if tiles := {name: sharding for name, t in tensors if (sharding := self._sharding_of(t))}:
            parts["."] = tiles
        if self._is_replaced:  # The model's file then has the values of the replacement.
            values = self._unwrapped.state_dict()
            parts[""] = {name: tensor.detach().cpu().clone() for name, tensor in values.items()}
        return parts

    def set_extra_state(self, parts: Parts) -> None:
        for name, p in self._unwrapped.named_parameters():
            if (data := parts[name].pop("data", None)) is not None:
                p.data = data
            self._fill_tensor(p, parts[name])
        for name, buffer in self._unwrapped.named_buffers():
            if name in parts:
                buffer.data = parts[name]
        for name, tensor in self._unwrapped.state_dict(keep_vars=True).items():
            self._shard(tensor, parts.get(".", {}).get(name))
        if "" in parts:
            self._unwrapped.load_state_dict(parts[""])

    def layer_state(self) -> Parts:
        return {"attributes": self._layers.state(), "wrapper": ddp.wrapper_state(self._model)}

    def set_layer_state(self, parts: Parts) -> None:
        self._layers.fill(parts["attributes"])
        ddp.fill_wrapper(self._model, parts["wrapper"])

    def hooks(self, owner: Any) -> list[Any]:
        return hooks_of(owner)

    def unsaved_versions(self) -> dict[str, Any]:
        return self._layers.unsaved_versions()

    def generators(self) -> Parts:
        states: Parts = {"cpu": torch.get_rng_state()}
        # This rate decides which kernel draws attention's dropout, and so which numbers are drawn.
        if (rate := current().constant_attention_rate) is not None:
            states["constant_attention_rate"] = rate
        if self._device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state(self._device)
        return states

    def set_generators(self, parts: Parts) -> None:
        torch.set_rng_state(parts["cpu"])
        current().constant_attention_rate = parts.get("constant_attention_rate")
        if self._device.type == "cuda" and "cuda" in parts:
            torch.cuda.set_rng_state(parts["cuda"], self._device)

    def attributes(self, value: Any) -> Parts:
        state = handlers.attributes(value)
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            # Hooks are left out because their keys differ between processes, and so is the wrapper
            # that a scheduler puts around `step`.
            return {
                name: member
                for name, member in state.items()
                if not (name.endswith("_hooks") and member)
                and not hasattr(member, "_wrapped_by_lr_sched")
            }
        return state

    def _non_persistent_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that the model's `state_dict` leaves out."""
        persistent = self._unwrapped.state_dict(keep_vars=True)
        return {
            name: buffer
            for name, buffer in self._unwrapped.named_buffers()
            if name not in persistent
        }

    def _device_of(self, device_type: str) -> torch.device:
        """Returns this rank's device for a saved type of device, since each rank has its own."""
        return torch.device(device_type) if device_type in ("cpu", "meta") else self._device

    def _tensor_init_args(self, tensor: Tensor) -> Parts:
        init_args = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "device": tensor.device}
        init_args["is_parameter"] = isinstance(tensor, nn.Parameter)
        if tensor.device.type == "xla":  # An XLA tensor has no storage that we can read.
            return {
                **init_args,
                "": ArrayData(lambda: _flat_bytes(tensor)),
                "tiles": self._sharding_of(tensor),
            }
        layout = {"offset": tensor.storage_offset(), "stride": tensor.stride()}
        if (parameter := autograd.viewed_parameter(tensor)) is not None:
            init_args["view of"] = parameter
        return {**init_args, **layout, "": tensor.untyped_storage()}

    def _view(self, init_args: Parts) -> Tensor:
        """Builds a tensor from saved bytes, or as a view of a restored storage."""
        if isinstance(init_args[""], np.ndarray):
            flat = torch.empty(init_args["shape"], dtype=init_args["dtype"]).view(-1)
            flat.view(torch.uint8).copy_(torch.from_numpy(init_args[""]))
            return flat.view(init_args["shape"]).to(init_args["device"])
        empty = torch.empty(0, dtype=init_args["dtype"], device=init_args[""].device)
        return empty.set_(
            init_args[""], init_args["offset"], init_args["shape"], init_args["stride"]
        )

    def _make_tensor(self, init_args: Parts) -> Tensor:
        view = self._view(init_args)
        base = init_args.get("view of", view)  # The new view itself requires no gradient.
        if base.requires_grad and base.untyped_storage() is view.untyped_storage():
            return base.as_strided(view.shape, view.stride(), view.storage_offset())
        tensor = nn.Parameter(view, requires_grad=False) if init_args["is_parameter"] else view
        return self._shard(tensor, init_args.get("tiles"))

    def _reuse_tensor(self, tensor: Tensor, init_args: Parts) -> Tensor | None:
        view = self._view(init_args)
        if (tensor.dtype, tensor.device) != (view.dtype, view.device):
            return None
        tensor.data = view
        return self._shard(tensor, init_args.get("tiles"))

    def _fill_tensor(self, tensor: Tensor, state: Parts) -> None:
        def on_backward() -> None:
            self.note_inexact("a backward pass reached a tensor whose graph no checkpoint can hold")

        autograd.fill_autograd_state(tensor, state, self._unwrapped.parameters(), on_backward)
        vars(tensor).update(state)

    def _sharding_of(self, tensor: Tensor) -> tuple[Any, ...] | None:
        """Returns how a tensor is split among devices. Only XLA splits tensors."""
        return None

    def _shard(self, tensor: Tensor, sharding: tuple[Any, ...] | None) -> Tensor:
        """Splits a tensor among devices as `_sharding_of` described it."""
        return tensor


def _wrap_model(init_args: Parts) -> Any:
    """Wraps a restored copy of a model in DDP and torch.compile, as the saved one was."""
    model = current().replicated(init_args[""])
    return torch.compile(model) if init_args["compiled"] else model


def _with_buckets(model: nn.Module, init_args: Parts) -> nn.Module:
    ddp.arrange_buckets(model, init_args.get("bucket order", ()))
    return model


def _flat_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _reuse_storage(storage: torch.UntypedStorage, init_args: Parts) -> torch.UntypedStorage | None:
    if (storage.nbytes(), storage.device) != (init_args[""].nbytes, init_args["device"]):
        return None
    _as_bytes(storage).copy_(torch.from_numpy(init_args[""]))
    return storage


_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
