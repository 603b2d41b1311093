"""Imports a user's Python file from any path, and tells the user's code from ours."""

import ast
import contextlib
import hashlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import algoperf
from algoperf import algorithms
from algoperf.compat.patching import patch
from algoperf.errors import OutageError, UsageError, require_file
from algoperf.runner.loading import libraries

_ROOT_PACKAGE = "_algoperf_user"
_MAX_BYTES = 8 << 20
_TRAIN_STEPS = {"algoperf.training.pytorch": "torch", "algoperf.training.jax": "jax"}
_HARNESS_AND_STDLIB = (f"{Path(algoperf.__file__).parent}{os.sep}", sysconfig.get_path("stdlib"))


def imported_packages(path: Path, flag: str) -> set[str]:
    """Returns the top-level packages that a file imports, without running any of it.

    A file that is not valid Python is refused, with the `flag` that named it.
    """
    require_file(path, flag)
    if path.suffix != ".py" or path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{flag} {path} must be a .py file of at most 8 MiB.")
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError, OSError, RecursionError) as error:
        raise UsageError(f"{flag} {path} is not valid Python: {error}.") from None
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    # Importing a framework's train step counts as importing the framework.
    for module, package in _TRAIN_STEPS.items():
        names += [package for name in names if f"{name}.".startswith(f"{module}.")]
    return {name.partition(".")[0] for name in names}


def import_file(path: Path) -> ModuleType:
    """Imports a file, and returns its module.

    The file may import its helpers relatively, by their bare names, or from the working folder.
    """
    path = Path(os.path.abspath(path))
    # They go last, so that a submission named muon.py can still import the library muon.
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]
    # Each folder above the file becomes a package, so that relative imports can climb.
    for folder in reversed(path.parents):
        if (name := _module_name(folder)) not in sys.modules:
            initialiser = folder / "__init__.py"
            if folder == path.parent and initialiser.is_file():
                _execute(name, initialiser)
            else:
                sys.modules[name] = importlib.util.module_from_spec(
                    ModuleSpec(name, None, is_package=True)
                )
                sys.modules[name].__path__ = [str(folder)]
    name = _module_name(path.with_suffix(""))
    return sys.modules.get(name) or _execute(name, path)


def stand_in_for(path: Path, members: Mapping[str, object]) -> None:
    """Has `import_file` return a module with these members, in place of running the file."""
    name = _module_name(Path(os.path.abspath(path)).with_suffix(""))
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def forget_modules(kept_names: Collection[str]) -> None:
    """Removes the user's modules from `sys.modules`, apart from those named and any libraries."""
    own_modules = {module.__name__ for module in users_modules()}
    for name in [name for name in sys.modules if name not in kept_names]:
        leads_to_own_module = any(f"{own}.".startswith(f"{name}.") for own in own_modules)
        if name.startswith(_ROOT_PACKAGE) or leads_to_own_module:
            module, (parent, _, attribute) = sys.modules.pop(name), name.rpartition(".")
            if getattr(sys.modules.get(parent), "__dict__", {}).get(attribute) is module:
                delattr(sys.modules[parent], attribute)


def _module_name(path: Path) -> str:
    """Returns the module's name for an absolute path. Dots are escaped, as they would split it."""
    return ".".join([_ROOT_PACKAGE, *(part.replace(".", "%2E") for part in path.parts[1:])])


def _execute(name: str, path: Path) -> ModuleType:
    """Runs a file as the module of this name, and forgets the module again if that fails."""
    module_spec = importlib.util.spec_from_file_location(name, path)
    if module_spec is None or module_spec.loader is None:
        raise ImportError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def as_usage_error(action: str) -> Iterator[None]:
    """Turns an error in the user's code into a `UsageError` that gives its file and line."""
    try:
        yield
    except (UsageError, OutageError):
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"{action} failed{place}: {type(error).__name__}: {error}") from error


def record_imports(undo: contextlib.ExitStack) -> dict[Path, str]:
    """Returns a dict that gains the path and SHA-256 of each of the user's files as it loads.

    It grows until `undo` closes. `sys.modules` would not do, because a module that is loaded by
    its path through `importlib` is not entered there.
    """
    hashes: dict[Path, str] = {}
    usual_get_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if is_users_file(file := os.path.abspath(loader.path)):
            hashes.setdefault(Path(file), hashlib.sha256(loader.get_data(file)).hexdigest())
        return usual_get_code(loader, name)

    patch(SourceFileLoader, "get_code", get_code, undo)
    return hashes


def users_modules() -> list[ModuleType]:
    """Returns the modules of the user's files that have been imported, without any library's."""
    modules = [
        m for m in list(sys.modules.values()) if is_users_module(m) and "__file__" in vars(m)
    ]
    entries = [Path(module.__file__ or "") for module in modules if _is_entry(module)]
    files = without_editable_libraries((Path(m.__file__ or "") for m in modules), entries)
    return [module for module in modules if Path(module.__file__ or "") in files]


def without_editable_libraries(files: Iterable[Path], entries: Collection[Path]) -> set[Path]:
    """Returns the files that are not part of a library that was installed with `pip install -e`.

    A project that holds one of the `entries`, such as the submission, is the user's and no library.
    """
    projects = [
        project
        for project in libraries.editable_projects()
        if not any(entry.resolve().is_relative_to(project) for entry in entries)
    ]
    return {
        file
        for file in files
        if file.is_relative_to(algorithms.ROOT)
        or not any(file.resolve().is_relative_to(project) for project in projects)
    }


def _is_entry(module: ModuleType) -> bool:
    """Returns whether a module was loaded by `import_file`, or relatively from such a module."""
    return module.__name__.startswith(_ROOT_PACKAGE)


def is_users_module(module: ModuleType | None) -> bool:
    """Returns whether a module is the user's own, as `is_users_file` decides, or a notebook."""
    return is_outside_site_packages(module) and not libraries.is_installed(
        vars(module).get("__file__") or ""
    )


def is_outside_site_packages(module: ModuleType | None) -> bool:
    """Returns whether a module is the user's own, or is from a library in a folder of the user's.

    Checkpoints may name the classes and functions of both, and stored ones do.
    """
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    if not file:
        return module is sys.modules.get("__main__")
    # torch.compile writes the code that it generates to a temporary folder.
    return _is_outside_site_packages(file) and not module.__name__.startswith("torch._inductor.")


def is_users_file(file: str) -> bool:
    """Returns whether a file is the user's own, and not Python's, a library's or the harness's.

    The built-in algorithms count as the user's, because they are submissions. So do the files of an
    editable install, because they can change while the library's version stays the same.
    """
    return _is_outside_site_packages(file) and not libraries.is_installed(file)


def _is_outside_site_packages(file: str) -> bool:
    if file.startswith(str(algorithms.ROOT)):
        return True
    is_library = "site-packages" in file or "dist-packages" in file
    return file.endswith(".py") and not is_library and not file.startswith(_HARNESS_AND_STDLIB)
