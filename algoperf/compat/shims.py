"""Decides which compatibility shims a submission needs, and applies them for one launch."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from absl import logging

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.compat import dropout, old_names
from algoperf.compat.source_scan import SourceScan
from algoperf.mixins import add_mixin

_SIGNS_OF_JIT = ("in_shardings", "get_batch_dim_sharding", "get_replicate_sharding")


def convention_of(scan: SourceScan) -> str:
    """Returns "pmap" or "jit", whichever a JAX submission is written for.

    It looks at what the step uses, because a file that was converted to jit may still contain a
    pmap.
    """
    if "pmap" not in scan.union_of("names") or scan.sources[0].uses("algoperf.training"):
        return "jit"
    if scan.uses(old_names.OLD_PACKAGE):
        return "pmap"
    used_names = scan.reached_from("init_optimizer_state", "update_params")
    return "pmap" if "pmap" in used_names and used_names.isdisjoint(_SIGNS_OF_JIT) else "jit"


class LegacyShims:
    """Applies the shims that a submission needs. It must be made before the submission's import.

    Args:
        scan: What the submission's files use.
        backend: The run's back end.
        convention: The value of --jax_convention.
        rules: The version of the rules.
        undo: Receives the callbacks that restore the process when the launch ends.
    """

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
            sys.meta_path.insert(0, finder := _HelperPackageFinder(scan.packages))
            undo.callback(sys.meta_path.remove, finder)
        if backend.framework == "jax":
            self.convention = convention_of(scan) if convention == "auto" else convention
        self.advice: str | None = None  # This is shown if the first step fails.
        if self.convention and convention == "auto" and "pmap" in scan.union_of("names"):
            other_convention = "jit" if self.convention == "pmap" else "pmap"
            self.advice = (
                f"The submission was taken to be written for {self.convention}. If it is not, "
                f"pass --jax_convention={other_convention}."
            )
        is_old = scan.uses(old_names.OLD_PACKAGE) or self.convention == "pmap"
        self._has_old_dropout = is_old or rules == "0.5"
        if backend.framework == "pytorch":
            from algoperf.compat import pytorch

            pytorch.prepare(scan, backend, undo)
            return
        from algoperf.compat import jax

        jax.restore_removed_names(undo)
        if self.convention == "pmap":
            logging.info(
                "The submission runs under pmap. If it uses jit, pass --jax_convention=jit."
            )
            jax.use_pmap(backend)

    def adapt(self, workload: spec.Workload) -> None:
        """Adds to the workload the older behaviour that the submission relies on."""
        if self._has_old_dropout:
            dropout.add_tuned_dropout(workload)
        if self._uses_jraph and importlib.util.find_spec("jraph"):
            # Batches use jraph's GraphsTuple only once jraph is imported, and the submission might
            # not import it before its first step.
            importlib.import_module("jraph")
        if self.convention == "pmap":
            from algoperf.compat.jax import ReplicatedModels

            add_mixin(workload, ReplicatedModels)

    def begin_trial(self, workload: spec.Workload, hyperparameters: spec.Hyperparameters) -> None:
        """Gives the workload this trial's dropout rates, if the submission expects that."""
        if isinstance(workload, dropout.TunedDropout):
            dropout.use_tuned_rates(workload, hyperparameters)


class _HelperPackageFinder:
    """Finds a submission's helper modules under the package names that it imports them by.

    It hides no library. It does come before a mere folder of the same name on Python's path, such
    as the `algorithms` of the harness's checkout, and a package that holds the submission comes
    before a namesake in the working folder, such as another clone's.
    """

    def __init__(self, folders: dict[str, list[str]]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._folders:
            return None
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        usual_specs = (finder.find_spec(name, path, target) for finder in other_finders)
        usual_spec = next(filter(None, usual_specs), None)
        own_folders = [Path(f) for f in self._folders.get(name, ()) if Path(f).name == name]
        if usual_spec and usual_spec.origin:
            is_in_working_folder = Path(usual_spec.origin).absolute().parent == Path.cwd() / name
            if not (own_folders and is_in_working_folder):
                return usual_spec
        # The parent may have been found as another folder of that name.
        if name not in self._folders:
            folders = self._folders.get(name.rpartition(".")[0], [])
            return PathFinder.find_spec(name, folders) or usual_spec
        initialisers = (folder / "__init__.py" for folder in own_folders)
        initialiser = next(filter(Path.is_file, initialisers), None)
        module_spec = initialiser and importlib.util.spec_from_file_location(name, initialiser)
        module_spec = module_spec or ModuleSpec(name, None, is_package=True)
        other_folders = (usual_spec and usual_spec.submodule_search_locations) or ()
        module_spec.submodule_search_locations = [*self._folders[name], *other_folders]
        return module_spec
