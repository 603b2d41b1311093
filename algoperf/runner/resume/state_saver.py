"""Puts a trial's arrays and objects into a checkpoint, and takes them out again, on every rank."""

import contextlib
import functools
import json
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from absl import logging

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.backends.serialization import encode
from algoperf.backends.serialization.decode import StateMismatchError, decode
from algoperf.backends.serialization.encode import Snapshot
from algoperf.backends.serialization.handlers import Parts
from algoperf.backends.serialization.registry import ObjectRegistry
from algoperf.backends.serialization.savers import saver_for
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.records.checkpoints import Checkpoint, Checkpoints, file_name, pack, sha256, unpack
from algoperf.runner.loading import user_code
from algoperf.runner.resume.unsaved_state import outside_state
from algoperf.runner.state import TrialState

_NAMES_SHOWN = 5
_ON_THE_MODEL = "parameters"


class StateSaver:
    """Made right after `init_optimizer_state`, while the state is fresh."""

    def __init__(self, backend: Backend, state: TrialState, given: Mapping[str, Any]) -> None:
        self._backend, self._group, self._state = backend, backend.group, state
        self._model = saver_for(backend, state.params)
        given = {name: value for name, value in given.items() if value is not None}
        self._inventory = ObjectRegistry(self._model, given, user_code.is_users)
        encode.register_objects(self._inventory, self._roots())
        self._workload = given["the workload"]
        self._globals = outside_state(self._workload)
        self._model_names = set(self._model.tensors(state.params, state.model_state))
        self._reported: set[str] = set()

    def model_bytes(self) -> int:
        tensors = self._model.tensors(self._state.params, self._state.model_state)
        return sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())

    def warn_of_unsaved_state(self) -> None:
        """Says what a checkpoint would lack."""
        self._report(encode.encode(self._inventory, roots := self._roots()))
        encode.forget_what_is_gone(self._inventory, roots)

    def save(self, checkpoints: Checkpoints, progress: Callable[[], dict[str, Any]]) -> bool:
        """Writes a checkpoint, and returns whether a trial could go on from it.

        The ranks compare checksums on their devices. Only rank 0, and any rank whose state is its
        own, copies arrays to the host. They go to rank 0, so the hosts need share no disk.
        """
        group, state = self._group, self._state
        self._backend.broadcast_buffers(state.params)
        roots = self._roots()
        snapshot = encode.encode(self._inventory, roots)
        encode.forget_what_is_gone(self._inventory, roots)
        tensors = self._model.tensors(state.params, state.model_state)
        writing = (
            checkpoints.writing(state.global_step)
            if group.is_rank_zero
            else contextlib.nullcontext()
        )
        with writing as draft:

            def add(part: str, fingerprint: Callable[[], str], fetch: Callable[[], Arrays]) -> bool:
                """Writes the part, and returns whether any rank's differs from rank 0's."""
                content = functools.cache(lambda: pack(fetch()))
                if self._backend.is_spmd:  # Fetching a global array takes all the processes.
                    content()
                ranks = [0]
                if group.size > 1:
                    own = content() if self._backend.is_spmd else fingerprint().encode()
                    digests = group.gather(f"the checksum of {part}", sha256(own))
                    ranks += [rank for rank, digest in enumerate(digests) if digest != digests[0]]
                for rank, packed in group.send_to_rank_zero(
                    ranks, content() if group.rank in ranks else b""
                ):
                    assert draft is not None
                    draft.add(file_name(part, rank), packed, sha256(packed))
                return len(ranks) > 1

            def model_fingerprint() -> str:
                return str({name: self._model.checksum(t) for name, t in tensors.items()})

            def fetch_model() -> Arrays:
                return {name: self._backend.to_host(t) for name, t in tensors.items()}

            differs = []
            if add("model", model_fingerprint, fetch_model):
                differs.append("the parameters")
            if add("state", snapshot.fingerprint, snapshot.fetch):
                differs += _differences(group.gather("checksums", snapshot.checksums()))
            generators = encode.encode(self._inventory, self._generators())
            add("generators", generators.fingerprint, generators.fetch)
            fields = progress() | {
                "lost": self._report(snapshot),
                "differs_by_rank": differs[:_NAMES_SHOWN],
                "fresh_state": {} if self._backend.is_spmd else self._inventory.outline,
            }
            if draft is not None:
                draft.progress = fields
        return not fields["lost"]

    def restore(
        self,
        checkpoint: Checkpoint | None,
        progress: Mapping[str, Any],
        compute_loss: Callable[[], spec.Tensor],
    ) -> None:
        """Fills the fresh state from `checkpoint`, which is None on all ranks but 0."""
        self._model.warm_up_ddp_buckets(compute_loss)

        def arrays_of(part: str) -> dict[str, np.ndarray]:
            def read(rank: int) -> bytes:
                assert checkpoint is not None
                return checkpoint.read(part, rank)

            try:
                return unpack(self._group.receive_from_rank_zero(read))
            except ValueError:
                raise StateMismatchError(f"{part}.npz is not plain arrays") from None

        def objects_of(part: str) -> Parts:
            arrays = arrays_of(part)
            return decode(self._inventory, json.loads(arrays.pop("tree").tobytes()), arrays)

        state = self._state
        try:
            if len(progress["positions"]) != self._group.size:
                self._require_same_fresh_state(progress)
            self._load_model(arrays_of("model"))
            roots = objects_of("state")
            self._model.set_surroundings(roots[_ON_THE_MODEL])
        except StateMismatchError as error:
            raise UsageError(
                f"The checkpoint of step {state.global_step} does not fit this run: {error}. "
                "Repeat the command that wrote it, or pass --overwrite to start again."
            ) from None
        state.optimizer_state, state.params = roots["optimizer_state"], roots["params"]
        state.model_state = roots["model_state"]
        generators = objects_of("generators")
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])  # noqa: NPY002
        self._model.set_generators(generators["framework"])
        encode.forget_what_is_gone(self._inventory, self._roots())

    def _roots(self) -> Parts:
        state = self._state
        self._model.tensors(state.params, state.model_state)
        return {
            "optimizer_state": state.optimizer_state,
            "params": state.params,
            "model_state": state.model_state,
            _ON_THE_MODEL: self._model.surroundings(),
        }

    def _generators(self) -> Parts:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),  # noqa: NPY002
            "framework": self._model.generators(),
        }

    def _load_model(self, arrays: dict[str, np.ndarray]) -> None:
        tensors = self._model.tensors(self._state.params, self._state.model_state)
        for name, tensor in tensors.items():
            if name not in arrays or arrays[name].shape != tuple(tensor.shape):
                found = arrays[name].shape if name in arrays else "nothing"
                raise StateMismatchError(
                    f"it has {found} for {name}, which is {tuple(tensor.shape)}"
                )
        self._model.load(arrays)

    def _require_same_fresh_state(self, progress: Mapping[str, Any]) -> None:
        """Catches a state that holds the number of ranks, or that only several ranks divide up."""
        ours = {} if self._backend.is_spmd else self._inventory.outline
        names = _differences([progress["fresh_state"], ours]) if progress["fresh_state"] else []
        if names := [n for its in self._group.gather("the fresh state", names[:1]) for n in its]:
            raise StateMismatchError(
                f"it is from {len(progress['positions'])} process(es), and {names[0]} is not the "
                f"same on {self._group.size}"
            )

    def _report(self, snapshot: Snapshot) -> list[str]:
        """Warns once of each name. Returns what keeps the state from being restored."""
        now, state = outside_state(self._workload), self._state
        changed = [name for name, value in now.items() if self._globals.get(name, value) != value]
        self._globals = now
        lost = snapshot.lost
        if not self._model.takes_new_names:
            added = self._model.tensors(state.params, state.model_state).keys() - self._model_names
            lost = lost + [f"{name} (added to the model during training)" for name in added]
        found = self._group.gather("what is unsaved", [lost, snapshot.renewed, changed])
        lost, renewed, changed = (sorted(set().union(*its)) for its in zip(*found, strict=True))
        for names, message in (
            (
                lost,
                "Checkpoints cannot hold %s. A resume would have to start from step 0. Keep plain "
                "data there, or give its owner state_dict() and load_state_dict().",
            ),
            (renewed, "Checkpoints do not hold %s. After a resume it is as it was at first."),
            (
                changed,
                "The submission changes %s, which checkpoints do not hold. If training "
                "depends on it, move it into the optimizer state.",
            ),
        ):
            if news := [name for name in names if name not in self._reported]:
                more = f" and {len(news) - _NAMES_SHOWN} more" * (len(news) > _NAMES_SHOWN)
                logging.warning(message, ", ".join(news[:_NAMES_SHOWN]) + more)
                self._reported.update(news)
        return lost[:_NAMES_SHOWN]


def _differences(tables: list[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]
