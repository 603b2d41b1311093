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
from algoperf.backends.serialization.decode import decode
from algoperf.backends.serialization.encode import Snapshot
from algoperf.backends.serialization.handlers import Parts, StateMismatchError
from algoperf.backends.serialization.registry import ObjectRegistry
from algoperf.backends.serialization.savers import saver_for
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.records.checkpoints import (
    Checkpoint,
    Checkpoints,
    Draft,
    file_name,
    pack,
    sha256,
    unpack,
)
from algoperf.runner.loading import user_code
from algoperf.runner.resume.unsaved_state import snapshot_globals
from algoperf.runner.state import TrialState

_NAMES_SHOWN = 5
# Under this stored key goes what hangs on the model besides its tensors' values.
_EXTRA_STATE_KEY = "parameters"
_LAYERS_KEY, _HOOKS_KEY, _BUCKETS_KEY = "layers", "hooks and closures", "bucket order"


class StateSaver:
    """Saves and restores the parameters, the optimizer state and the random generators.

    It must be made right after `init_optimizer_state`, while the state is fresh. It then notes the
    objects of that state, so that a restore can fill the same objects in a new process. `externals`
    are the harness's own objects, which a checkpoint refers to by name and does not hold.
    """

    def __init__(self, backend: Backend, state: TrialState, externals: Mapping[str, Any]) -> None:
        self._backend, self._group, self._state = backend, backend.group, state
        self._model_saver = saver_for(backend, state.params)
        externals = {name: value for name, value in externals.items() if value is not None}
        self._registry = ObjectRegistry(
            self._model_saver, externals, user_code.is_outside_site_packages
        )
        self._hooks: tuple[Any, ...] = ()
        fresh_objects = encode.register_objects(self._registry, self._roots())
        # Hooks and closures may hold state that nothing else refers to. They are registered last,
        # so that every other object keeps the path that stored checkpoints know it by.
        self._hooks = tuple(
            holder
            for owner in (*self._model_saver.externals().values(), *fresh_objects)
            for holder in (*self._model_saver.hooks(owner), *self._registry.captured_data(owner))
        )
        encode.register_objects(self._registry, {_HOOKS_KEY: self._hooks})
        self._workload = externals["the workload"]
        self._versions = self._unsaved_versions()
        self._changed_names: set[str] = set()
        self._model_names = set(self._model_saver.tensors(state.params, state.model_state))
        self._reported_names: set[str] = set()

    def model_bytes(self) -> int:
        """Returns the size of the model's parameters and buffers."""
        tensors = self._model_saver.tensors(self._state.params, self._state.model_state)
        return sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())

    def warn_of_unsaved_state(self) -> None:
        """Warns of whatever a checkpoint of the present state would lack."""
        self._warn_of_gaps(encode.encode(self._registry, roots := self._roots()))
        encode.drop_replaced_objects(self._registry, roots)

    def save(self, checkpoints: Checkpoints, progress: Callable[[], dict[str, Any]]) -> bool:
        """Writes a checkpoint, and returns whether a trial could go on from it.

        The ranks compare checksums on their devices. Only rank 0, and any rank whose state is its
        own, copies arrays to the host. They go to rank 0, so the hosts need share no disk.
        """
        group, state = self._group, self._state
        self._backend.broadcast_buffers(state.params)
        roots = self._roots()
        snapshot = encode.encode(self._registry, roots)
        encode.drop_replaced_objects(self._registry, roots)
        tensors = self._model_saver.tensors(state.params, state.model_state)
        writing = (
            checkpoints.writing(state.global_step)
            if group.is_rank_zero
            else contextlib.nullcontext()
        )

        def model_checksum() -> str:
            return str({name: self._model_saver.checksum(t) for name, t in tensors.items()})

        def fetch_model() -> Arrays:
            return {name: self._backend.to_host(tensor) for name, tensor in tensors.items()}

        with writing as draft:
            per_rank_state = []
            if self._save_part(draft, "model", model_checksum, fetch_model):
                per_rank_state.append("the parameters")
            if self._save_part(draft, "state", snapshot.fingerprint, snapshot.fetch):
                per_rank_state += _differing_names(group.gather("checksums", snapshot.checksums()))
            generators = encode.encode(self._registry, self._generators())
            self._save_part(draft, "generators", generators.fingerprint, generators.fetch)
            fields = progress() | {
                "lost": self._warn_of_gaps(snapshot),
                "reset": sorted(self._changed_names)[:_NAMES_SHOWN],
                "differs_by_rank": per_rank_state[:_NAMES_SHOWN],
                "fresh_state": {} if self._backend.is_spmd else self._registry.fresh_values,
            }
            if draft is not None:
                draft.progress = fields
        return not fields["lost"]

    def restore(
        self,
        checkpoint: Checkpoint | None,
        progress: Mapping[str, Any],
        compute_loss: Callable[[], spec.Tensor],
        note_unofficial: Callable[[str], None] = logging.warning,
    ) -> None:
        """Fills the fresh state from `checkpoint`, which is None on all ranks but 0.

        If the trial may now differ from an uninterrupted one, `note_unofficial` is told why. That
        can also happen in a later step.
        """
        state, saver = self._state, self._model_saver
        prefix = f"it was resumed at step {state.global_step}, and "
        saver.note_inexact = functools.cache(lambda reason: note_unofficial(prefix + reason))
        if names := progress.get("reset"):
            saver.note_inexact(f"the checkpoint did not hold {', '.join(names)}")
        try:
            if len(progress["positions"]) != self._group.size:
                self._require_same_fresh_state(progress)
            tree, arrays = self._read_tree(checkpoint, "state")
            saver.arrange_buckets(tree.get(_BUCKETS_KEY), compute_loss)
            self._load_model(self._read_arrays(checkpoint, "model"))
            roots = decode(self._registry, tree, arrays)
            saver.set_extra_state(roots[_EXTRA_STATE_KEY])
            if _LAYERS_KEY in roots:  # A checkpoint of an earlier release has none.
                saver.set_layer_state(roots[_LAYERS_KEY])
        except StateMismatchError as error:
            raise UsageError(
                f"The checkpoint of step {state.global_step} does not fit this run: {error}. "
                "Repeat the command that wrote it, or pass --overwrite to start again."
            ) from None
        state.optimizer_state, state.params = roots["optimizer_state"], roots["params"]
        state.model_state = roots["model_state"]
        if (eval_results := roots.get("eval_results")) is not None:
            state.eval_results[:] = eval_results
        generators = decode(self._registry, *self._read_tree(checkpoint, "generators"))
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])  # noqa: NPY002
        saver.set_generators(generators["framework"])
        encode.drop_replaced_objects(self._registry, self._roots())

    def _save_part(
        self,
        draft: Draft | None,
        part: str,
        checksum: Callable[[], str],
        fetch: Callable[[], Arrays],
    ) -> bool:
        """Writes one part of a checkpoint, and returns whether any rank's differs from rank 0's.

        Rank 0's copy is always written. Another rank's is written only if its checksum differs.
        """
        group, content = self._group, functools.cache(lambda: pack(fetch()))
        if self._backend.is_spmd:  # All the processes must take part in fetching a global array.
            content()
        ranks = [0]
        if group.size > 1:
            evidence = content() if self._backend.is_spmd else checksum().encode()
            digests = group.gather(f"the checksum of {part}", sha256(evidence))
            ranks += [rank for rank, digest in enumerate(digests) if digest != digests[0]]
        own_content = content() if group.rank in ranks else b""
        for rank, packed in group.send_to_rank_zero(ranks, own_content):
            assert draft is not None
            draft.add(file_name(part, rank), packed, sha256(packed))
        return len(ranks) > 1

    def _read_arrays(self, checkpoint: Checkpoint | None, part: str) -> dict[str, np.ndarray]:
        """Returns this rank's arrays of one part. Rank 0 reads the files, and sends them."""

        def read(rank: int) -> bytes:
            assert checkpoint is not None
            return checkpoint.read(part, rank)

        try:
            return unpack(self._group.receive_from_rank_zero(read))
        except ValueError:
            raise StateMismatchError(f"{part}.npz is not plain arrays") from None

    def _read_tree(self, checkpoint: Checkpoint | None, part: str) -> tuple[Parts, Arrays]:
        """Returns the JSON tree of one part, and the arrays that it refers to."""
        arrays = self._read_arrays(checkpoint, part)
        return json.loads(arrays.pop("tree").tobytes()), arrays

    def _roots(self) -> Parts:
        """Returns the objects from which all that goes into state.npz can be reached."""
        state = self._state
        self._model_saver.tensors(state.params, state.model_state)
        return {
            "optimizer_state": state.optimizer_state,
            "params": state.params,
            "model_state": state.model_state,
            _EXTRA_STATE_KEY: self._model_saver.extra_state(),
            _LAYERS_KEY: self._model_saver.layer_state(),
            _HOOKS_KEY: self._hooks,
            _BUCKETS_KEY: self._model_saver.bucket_order(),
            "eval_results": state.changed_eval_results(),
        }

    def _unsaved_versions(self) -> dict[str, Any]:
        """Describes each place that no checkpoint holds, with a token that changes with it."""
        hook_counts = {
            f"the hooks of {path}": len(self._model_saver.hooks(owner))
            for path, owner in self._registry.fresh.items()
        }
        return snapshot_globals(self._workload) | self._model_saver.unsaved_versions() | hook_counts

    def _generators(self) -> Parts:
        """Returns the states of the global random generators."""
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),  # noqa: NPY002
            "framework": self._model_saver.generators(),
        }

    def _load_model(self, arrays: dict[str, np.ndarray]) -> None:
        """Copies saved arrays into the model, if each of its tensors has one of the right shape."""
        tensors = self._model_saver.tensors(self._state.params, self._state.model_state)
        for name, tensor in tensors.items():
            if name not in arrays or arrays[name].shape != tuple(tensor.shape):
                saved_shape = arrays[name].shape if name in arrays else "nothing"
                raise StateMismatchError(
                    f"it has {saved_shape} for {name}, which is {tuple(tensor.shape)}"
                )
        self._model_saver.load(arrays)

    def _require_same_fresh_state(self, progress: Mapping[str, Any]) -> None:
        """Refuses to resume on another number of ranks if that changes the fresh optimizer state.

        It does if the state holds the number of ranks, or if the ranks divide it among themselves.
        """
        outline = {} if self._backend.is_spmd else self._registry.fresh_values
        saved_outline = progress["fresh_state"]
        own_names = _differing_names([saved_outline, outline]) if saved_outline else []
        own_names = [name for name in own_names if name.startswith("optimizer_state")]
        names_by_rank = self._group.gather("the fresh state", own_names[:1])
        if names := [name for rank_names in names_by_rank for name in rank_names]:
            raise StateMismatchError(
                f"it is from {len(progress['positions'])} process(es), and {names[0]} is not the "
                f"same on {self._group.size}"
            )

    def _warn_of_gaps(self, snapshot: Snapshot) -> list[str]:
        """Warns once of each thing that checkpoints do not hold, on any rank.

        Returns the names of the first few that keep a checkpoint from being restored at all.
        """
        versions, state = self._unsaved_versions(), self._state
        changed = [name for name, now in versions.items() if self._versions.get(name, now) != now]
        self._versions = versions
        lost = snapshot.lost
        if not self._model_saver.allows_new_arrays:
            added = (
                self._model_saver.tensors(state.params, state.model_state).keys()
                - self._model_names
            )
            lost = lost + [f"{name} (added to the model during training)" for name in added]
        lists_by_rank = self._group.gather("what is unsaved", [lost, snapshot.renewed, changed])
        lost, renewed, changed = (
            sorted(set().union(*lists)) for lists in zip(*lists_by_rank, strict=True)
        )
        self._changed_names.update(changed)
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
                "depends on it, move it into the optimizer state. A resume would make the trial "
                "unofficial.",
            ),
        ):
            if new_names := [name for name in names if name not in self._reported_names]:
                text = ", ".join(new_names[:_NAMES_SHOWN])
                if len(new_names) > _NAMES_SHOWN:
                    text += f" and {len(new_names) - _NAMES_SHOWN} more"
                logging.warning(message, text)
                self._reported_names.update(new_names)
        return lost[:_NAMES_SHOWN]


def _differing_names(tables: list[Mapping[str, Any]]) -> list[str]:
    """Returns the keys whose values are not the same in all the tables."""
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]
