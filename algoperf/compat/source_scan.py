"""Finds a submission's files by following its imports, and notes what they use.

It parses the files and runs none of them, so it can be used before a framework is imported.
"""

import ast
import collections
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from algoperf.compat.old_names import OLD_PACKAGE

MAX_FILES, MAX_BYTES = 500, 8 << 20
_LEVELS_UP = 6  # So many folders, from the submission's upwards, may be a repository's root.


@dataclass
class SourceFile:
    """Holds one parsed file, with the modules, names and strings that appear in it."""

    path: Path
    tree: ast.Module
    imports: set[str] = field(default_factory=set)  # `from a import b` gives "a.b".
    names: set[str] = field(default_factory=set)  # Variables and attributes.
    dotted: set[str] = field(default_factory=set)  # Pairs of names, such as "jax.pmap".
    variables: set[str] = field(default_factory=set)  # Environment variables that it requires.
    texts: set[str] = field(default_factory=set)  # String literals.

    def uses(self, module: str) -> bool:
        """Returns whether the file imports a module of this name, or anything from one."""
        return any(f".{module}." in f".{name}." for name in self.imports)


@dataclass
class SourceScan:
    """Holds the parsed files of a submission and of the helpers that it imports."""

    sources: list[SourceFile] = field(default_factory=list)  # The submission's own is the first.
    # Packages that its imports name, with the folder that each has to stand for, if any.
    packages: dict[str, list[str]] = field(default_factory=dict)

    def uses(self, module: str) -> bool:
        """Returns whether any of the files imports a module of this name, or anything from one."""
        return any(source.uses(module) for source in self.sources)

    def union_of(self, field_name: str) -> set[str]:
        """Returns the union over all files of one set of `SourceFile`, such as "names"."""
        return set().union(*(getattr(source, field_name) for source in self.sources))

    def reached_from(self, *starts: str) -> set[str]:
        """Returns the names and keywords that these functions use, directly or through others."""
        uses: dict[str, set[str]] = collections.defaultdict(set)
        for node in (node for source in self.sources for node in ast.walk(source.tree)):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    uses[name] |= _names_in(node)
                case ast.Assign(targets=targets, value=value):
                    for name in set().union(*map(_names_in, targets)):
                        uses[name] |= _names_in(value)
                case ast.alias(name=name, asname=str(alias)):
                    uses[alias].add(name)
        reached_names, new_names = set[str](), set(starts)
        while new_names:
            reached_names |= new_names
            new_names = set().union(*(uses[name] for name in new_names)) - reached_names
        return reached_names


def _names_in(tree: ast.AST) -> set[str]:
    """Returns the variables, attributes and keywords that appear in a piece of code."""
    name_fields = {ast.Name: "id", ast.Attribute: "attr", ast.keyword: "arg"}
    return {
        getattr(node, name_fields[type(node)])
        for node in ast.walk(tree)
        if type(node) in name_fields
    }


def scan_sources(submission: Path) -> SourceScan:
    """Parses a submission and the helpers that its imports lead to, up to `MAX_FILES` of them."""
    scan, queue = SourceScan(), [submission := Path(os.path.abspath(submission))]
    seen_paths = set(queue)
    while queue and len(scan.sources) < MAX_FILES:
        if source := _read(queue.pop(0)):
            scan.sources.append(source)
            helpers = sorted(set(_helpers(source, submission.parent, scan.packages)) - seen_paths)
            seen_paths.update(helpers)
            queue += helpers
    return scan


def _read(path: Path) -> SourceFile | None:
    """Parses one file and notes what it uses. Returns None if it is too large or not valid."""
    try:
        if path.stat().st_size > MAX_BYTES:
            return None
        source = SourceFile(path, ast.parse(path.read_bytes(), path))
    except (SyntaxError, ValueError, OSError, RecursionError):
        return None  # Importing it will say what is wrong.
    for node in ast.walk(source.tree):
        match node:
            case ast.Import(names=aliases):
                source.imports |= {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                source.imports |= {f"{prefix}{alias.name}" for alias in aliases}
                source.dotted |= {".".join(f"{prefix}{a.name}".split(".")[-2:]) for a in aliases}
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                source.imports.add(name)
            case ast.Name(id=name):
                source.names.add(name)
            case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name):
                source.names.add(name)
                source.dotted.add(f"{owner}.{name}")
            case ast.Subscript(
                value=ast.Attribute(attr="environ") | ast.Name(id="environ"),
                slice=ast.Constant(value=str(name)),
            ):
                source.variables.add(name)
            case ast.Call(
                func=ast.Name(id="int"),
                args=[
                    ast.Call(
                        func=ast.Attribute(attr="getenv" | "get"),
                        args=[ast.Constant(value=str(name))],
                        keywords=[],
                    )
                ],
            ):
                source.variables.add(name)
            case ast.Constant(value=str(text)):
                source.texts.add(text)
            case ast.Attribute(attr=name):
                source.names.add(name)
    return source


def _helpers(
    source: SourceFile, submission_folder: Path, packages: dict[str, list[str]]
) -> Iterator[Path]:
    """Yields the user's files that one file imports."""
    ancestors = [submission_folder, *submission_folder.parents][:_LEVELS_UP]
    for name in source.imports:
        parts, level = name.lstrip(".").split("."), len(name) - len(name.lstrip("."))
        if level:
            package_folder = source.path.parents[min(level, len(source.path.parents)) - 1]
            yield from _module_files(package_folder, parts)
        elif parts[0] in ("algoperf", OLD_PACKAGE):
            continue
        elif files := _module_files(submission_folder, parts):
            yield from files
        else:
            in_working_folder = _module_files(Path.cwd(), parts, whole=True)
            # A package that holds the submission wins over a namesake in the working folder.
            namesakes = [folder for folder in ancestors if folder.name == parts[0]]
            is_hidden = bool(namesakes) and Path.cwd() / parts[0] not in namesakes
            has_moved = parts[0].startswith("submission") or any(
                folder.name in parts[:-1] for folder in ancestors
            )
            if has_moved and (is_hidden or not in_working_folder):
                yield from _rooted_elsewhere(parts, ancestors, packages) or in_working_folder
            else:
                yield from in_working_folder


def _rooted_elsewhere(
    parts: list[str], ancestors: list[Path], packages: dict[str, list[str]]
) -> list[Path]:
    """Returns the files of an import that starts at the root of a moved or renamed repository.

    It takes the longest ending of the dotted name that leads to a file, from the submission's
    folder or from one above it. The part before that ending is added to `packages`, to stand for
    the folder.
    """
    for folder in ancestors:
        if files := _files_in_own_package(folder, parts):
            if str(folder) not in (folders := packages.setdefault(parts[0], [])):
                folders.append(str(folder))
            return files
    for cut in range(1, len(parts)):
        for folder in ancestors:
            is_plausible = parts[0].startswith("submission") or parts[cut - 1] == folder.name
            if is_plausible and (files := _module_files(folder, parts[cut:], whole=True)):
                for end in range(1, cut + 1):
                    packages.setdefault(".".join(parts[:end]), [])
                if str(folder) not in (folders := packages[".".join(parts[:cut])]):
                    folders.append(str(folder))
                return files
    return []


def _files_in_own_package(folder: Path, parts: list[str]) -> list[Path]:
    """Returns the files of an import, if `folder` is the package that it names and can supply it.

    A submission's folder is often named after a library, as in muon/, and then supplies nothing.
    """
    if folder.name != parts[0] or not os.path.isfile(initialiser := folder / "__init__.py"):
        return []
    files = _module_files(folder.parent, parts, whole=True)
    is_mentioned = len(parts) > 1 and parts[1].encode() in initialiser.read_bytes()
    return files if len(files) > 1 or is_mentioned else []


def _module_files(folder: Path, parts: list[str], *, whole: bool = False) -> list[Path]:
    """Returns the files that importing a dotted name from a folder would run.

    With `whole`, it returns none unless all but the last part of the name lead somewhere.
    """
    files = []
    for depth, part in enumerate(parts, 1):
        folder /= part
        if os.path.isfile(initialiser := folder / "__init__.py"):
            files.append(initialiser)
        elif os.path.isfile(f"{folder}.py"):
            return [*files, Path(f"{folder}.py")] if not whole or depth >= len(parts) - 1 else []
        elif not os.path.isdir(folder):
            return files if not whole or depth == len(parts) else []
    return files
