"""Copies a submission's source files, with the imports among them made relative.

The reference imports a submission by its dotted path from the working folder. So a relative import
is the only kind that finds a helper wherever the exported folder is put.
"""

import ast
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from algoperf import algorithms
from algoperf.backends import FRAMEWORKS
from algoperf.compat.source_scan import MAX_BYTES, MAX_FILES
from algoperf.errors import UsageError
from algoperf.export import folding, reference
from algoperf.export.imports import TRAINING, Finder, Target, dotted_name, is_ours
from algoperf.export.source import Edit, Source, bound_name

ENTRY = PurePath("submission.py")
HARNESS = TRAINING / "harness.py"
_PLAIN_HARNESS = Path(__file__).with_name("plain_harness.py")
_ENCODING_LINE = re.compile(r"\A((?:.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


@dataclass(frozen=True)
class Module:
    """Holds one file of a submission, and what each of its imports of another stands for."""

    source: Source
    targets: dict[ast.alias, Target]


def read_modules(submission: Path) -> dict[Path, Module]:
    """Returns the submission and every file that it needs, by their absolute paths."""
    finder, modules = Finder(submission), dict[Path, Module]()
    queue = [submission]
    while queue:
        if (file := queue.pop(0)) in modules:
            continue
        if len(modules) == MAX_FILES:
            raise UsageError(
                f"{submission} imports more than the limit of {MAX_FILES} files. Install the "
                "largest package among them with pip, so that it counts as a library."
            )
        source = _read(file)
        targets = {
            alias: target
            for statement in source.imports()
            for alias in statement.names
            if (target := finder.target(file, statement, alias))
        }
        modules[file] = Module(source, targets)
        queue += [target.file for target in targets.values()]
        queue += _initialisers(file, submission)
    return modules


def _read(file: Path) -> Source:
    if file.stat().st_size > MAX_BYTES:
        raise UsageError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        content = (_PLAIN_HARNESS if file == HARNESS else file).read_bytes()
        source = Source(_ENCODING_LINE.sub(r"\1utf-8", importlib.util.decode_source(content)))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid Python: {error}.") from None
    return folding.fold(source) if file.is_relative_to(TRAINING) else source


def _initialisers(file: Path, submission: Path) -> list[Path]:
    """Returns each `__init__.py` that runs before one of the user's files does."""
    if is_ours(file):
        return []
    folders = [folder for folder in file.parents if folder not in submission.parents[1:]]
    return [path for folder in folders if os.path.isfile(path := folder / "__init__.py")]


def choose_places(modules: dict[Path, Module], submission: Path) -> dict[Path, PurePath]:
    """Returns where each file goes in the exported folder. The user's files keep their layout."""
    places = {submission: ENTRY}
    users_files = [file for file in modules if not is_ours(file) and file != submission]
    outside = [file for file in users_files if not file.is_relative_to(submission.parent)]
    inside = {f: f.relative_to(submission.parent) for f in users_files if f not in outside}
    taken = {ENTRY.stem, *(PurePath(place.parts[0]).stem for place in inside.values())}

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for file, place in inside.items():
        places[file] = PurePath(f"{free(ENTRY.stem)}.py") if place == ENTRY else place
    train_step, helpers = PurePath(free("train_step")), PurePath(free("helpers"))
    for file in (file for file in modules if file not in places):
        if file.is_relative_to(TRAINING):
            places[file] = train_step / file.relative_to(TRAINING)
        elif file.is_relative_to(algorithms.ROOT):
            places[file] = PurePath(f"{free(name_of(file))}.py")
        else:
            root = os.path.commonpath([submission.parent, *outside])
            folders = map(as_identifier, file.parent.relative_to(root).parts)
            places[file] = helpers.joinpath(*folders, file.name)
    return places


def name_of(file: Path) -> str:
    """Returns the name of the algorithm in a file: the file's own, or else that of its folder."""
    names = [file.stem, *(folder.name for folder in file.parents)]
    return as_identifier(next(name for name in names if name not in (ENTRY.stem, *FRAMEWORKS)))


def as_identifier(name: str) -> str:
    """Returns a name that can be part of a dotted module name."""
    return re.sub(r"\W|^(?=\d|$)", "_", name)


def relocated(module: Module, place: PurePath, places: dict[Path, PurePath]) -> Source:
    """Returns a file's source as it must be at its place in the exported folder."""
    source, edits = module.source, list(_with_types_spelt_out(module.source))
    for statement in source.imports():
        if not any(alias in module.targets for alias in statement.names):
            continue
        items_by_prefix: dict[str, list[str]] = {}
        for alias in statement.names:
            variable = bound_name(alias)
            prefix, item = ast.unparse(statement).partition("import ")[0], ast.unparse(alias)
            if target := module.targets.get(alias):
                if "." in alias.name and not alias.asname:
                    variable = alias.name.removeprefix("algoperf.").replace(".", "_")
                    edits += _renamed_chains(source, alias.name, variable)
                prefix, item = _relative_import(place, places[target.file], target.name, variable)
            items_by_prefix.setdefault(prefix, []).append(item)
        lines = [f"{prefix}import {', '.join(items)}" for prefix, items in items_by_prefix.items()]
        edits.append(source.replace_statement(statement, lines))
    return source.edited(set(edits))


def _relative_import(
    importer: PurePath, imported: PurePath, name: str | None, variable: str
) -> tuple[str, str]:
    """Returns the two halves of an import, such as ("from ..step ", "logs as step_logs")."""
    parts = list(
        (imported.parent if imported.stem == "__init__" else imported.with_suffix("")).parts
    )
    if name is None and not parts:
        raise UsageError(
            f"{importer} imports the submission's own folder as {variable}, but an export renames "
            "that folder. Import the names that it needs, as in `from . import name`."
        )
    name = name or parts.pop()
    shared = len(PurePath(os.path.commonpath([importer.parent, PurePath(*parts)])).parts)
    dots = "." * (len(importer.parts) - shared)
    item = name if name == variable else f"{name} as {variable}"
    return f"from {dots}{'.'.join(parts[shared:])} ", item


def _renamed_chains(source: Source, dotted: str, variable: str) -> Iterator[Edit]:
    """Yields the edits that replace each `a.b.c` by a variable, which a relative import can set."""
    for name in source.globals_named(dotted.partition(".")[0]):
        if (node := imported_part(source, name)) and ast.unparse(node) == dotted:
            yield source.replace(node, variable)


def imported_part(source: Source, variable: ast.Name) -> ast.expr | None:
    """Returns the longest start of a chain `a.b.c` that an import statement names, if any."""
    imported = {alias.name for statement in source.imports() for alias in statement.names}
    chain = reversed(source.chain_from(variable))
    return next((node for node in chain if ast.unparse(node) in imported), None)


def uses_of_packages(source: Source, packages: tuple[str, ...]) -> Iterator[tuple[ast.expr, str]]:
    """Yields each expression that reaches into these packages, with its full dotted name.

    For `spec.Tensor` after `from algoperf import spec`, the name is "algoperf.spec.Tensor".
    """
    for statement in source.imports():
        for alias in statement.names:
            if (name := dotted_name(statement, alias)).partition(".")[0] in packages:
                is_whole = alias.asname or isinstance(statement, ast.ImportFrom)
                root = name if is_whole else bound_name(alias)
                for variable in source.globals_named(bound_name(alias)):
                    for node in source.chain_from(variable)[1:]:
                        yield node, root + ast.unparse(node).removeprefix(variable.id)


def _with_types_spelt_out(source: Source) -> Iterator[Edit]:
    for node, name in uses_of_packages(source, ("algoperf",)):
        if text := reference.SPELT_OUT_TYPES.get(name.removeprefix("algoperf.spec.")):
            yield source.replace(node, text.format(spec=ast.unparse(node).rpartition(".")[0]))


def data_files(file: Path, source: Source) -> Iterator[Path]:
    """Yields the files that a user's module names by their paths from its own folder."""
    if is_ours(file) or not source.names("__file__"):
        return
    for node in source.nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            path = Path(os.path.normpath(file.parent / node.value.lstrip("/")))
            if path != file.parent and path.is_relative_to(file.parent) and os.path.exists(path):
                files = [path, *path.rglob("*")]
                yield from (f for f in files if f.is_file() and f.suffix not in (".py", ".pyc"))
