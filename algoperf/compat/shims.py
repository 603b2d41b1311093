"""Applies to one launch what its submission needs."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from absl import logging

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.compat import dropout, old_names
from algoperf.compat.source_scan import SourceScan
from algoperf.mixins import add_mixin

_SIGNS_OF_JIT = ("in_shardings", "get_batch_dim_sharding", "get_replicate_sharding")


def convention_of(scan: SourceScan) -> str:
    """By what a step uses, since a file that was converted to jit may have a pmap left in it."""
    if "pmap" not in scan.all_of("names") or scan.sources[0].uses("algoperf.training"):
        return "jit"
    if scan.uses(old_names.OLD_PACKAGE):
        return "pmap"
    used_names = scan.reached_from("init_optimizer_state", "update_params")
    return "pmap" if "pmap" in used_names and used_names.isdisjoint(_SIGNS_OF_JIT) else "jit"


class LegacyShims:
    """Made before the submission is imported. `undo` gets what puts the process back as it was."""

    def __init__(
        self,
        scan: SourceScan,
        backend: Backend,
        convention: str,
        rules: str,
        undo: contextlib.ExitStack,
    ) -> None:
        self.convention = None
        self._backend = backend
        self._uses_jraph = scan.uses("jraph")
        if scan.uses(old_names.OLD_PACKAGE):
            old_names.install()
        if scan.packages:
            sys.meta_path.append(finder := _HelperPackageFinder(scan.packages))
            undo.callback(sys.meta_path.remove, finder)
        if backend.framework == "jax":
            self.convention = convention_of(scan) if convention == "auto" else convention
        self.advice: str | None = None  # For an error in the first step.
        if self.convention and convention == "auto" and "pmap" in scan.all_of("names"):
            other_convention = "jit" if self.convention == "pmap" else "pmap"
            self.advice = f"If it is no {self.convention} submission, pass --jax_convention={other_convention}."
        self._is_old = scan.uses(old_names.OLD_PACKAGE) or self.convention == "pmap"
        self._has_old_dropout = self._is_old or rules == "0.5"
        if backend.framework == "pytorch":
            from algoperf.compat import pytorch

            pytorch.prepare(scan, backend, self._is_old, undo)
            return
        from algoperf.compat import jax

        jax.prepare(scan, self._is_old, undo)
        if self.convention == "pmap":
            logging.info(
                "The submission runs under pmap; --jax_convention=jit would say otherwise."
            )
            jax.use_pmap(backend)

    def adapt(self, workload: spec.Workload) -> None:
        if self._has_old_dropout:
            dropout.add_tuned_dropout(workload)
        if self._uses_jraph and importlib.util.find_spec("jraph"):
            # Graphs come in its tuple once it is loaded, which a step may be the first to do.
            importlib.import_module("jraph")
        if self.convention == "pmap":
            from algoperf.compat.jax import ReplicatedModels

            add_mixin(workload, ReplicatedModels)

    def begin_trial(self, workload: spec.Workload, hyperparameters: spec.Hyperparameters) -> None:
        if isinstance(workload, dropout.TunedDropout):
            dropout.use_tuned_rates(workload, hyperparameters)


class _HelperPackageFinder:
    """The last resort of an import, so that it hides nothing that is really there."""

    def __init__(self, folders: dict[str, list[str]]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._folders:  # Its parent may exist, but be another folder of that name.
            return PathFinder.find_spec(name, self._folders.get(name.rpartition(".")[0], []))
        module_spec = ModuleSpec(name, None, is_package=True)
        module_spec.submodule_search_locations = self._folders[name]
        return module_spec
