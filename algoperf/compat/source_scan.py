"""Finds a submission's files by its imports, and notes what they use. It runs none of them."""

import ast
import collections
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from algoperf.compat.old_names import OLD_PACKAGE

MAX_FILES, MAX_BYTES = 500, 8 << 20
_LEVELS_UP = 6


@dataclass
class SourceFile:
    path: Path
    tree: ast.Module
    imports: set[str] = field(default_factory=set)  # Dotted, with what `from` takes from each.
    names: set[str] = field(default_factory=set)  # Variables and attributes.
    dotted: set[str] = field(default_factory=set)  # The last two parts of each, as in jax.pmap.
    variables: set[str] = field(default_factory=set)  # Of the environment, read with no default.
    texts: set[str] = field(default_factory=set)

    def uses(self, module: str) -> bool:
        return any(f".{module}." in f".{name}." for name in self.imports)


@dataclass
class SourceScan:
    sources: list[SourceFile] = field(default_factory=list)  # The submission's own is the first.
    # Packages that its imports name, with the folder that each has to stand for, if any.
    packages: dict[str, list[str]] = field(default_factory=dict)

    def uses(self, module: str) -> bool:
        return any(source.uses(module) for source in self.sources)

    def all_of(self, field_name: str) -> set[str]:
        return set().union(*(getattr(source, field_name) for source in self.sources))

    def reached_from(self, *starts: str) -> set[str]:
        """The names and keywords that these functions use, and those that they use, and so on."""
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
    name_fields = {ast.Name: "id", ast.Attribute: "attr", ast.keyword: "arg"}
    return {
        getattr(node, name_fields[type(node)])
        for node in ast.walk(tree)
        if type(node) in name_fields
    }


def scan_sources(submission: Path) -> SourceScan:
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
    ancestors = [submission_folder, *submission_folder.parents][:_LEVELS_UP]
    for name in source.imports:
        parts, level = name.lstrip(".").split("."), len(name) - len(name.lstrip("."))
        if level:
            package_folder = source.path.parents[min(level, len(source.path.parents)) - 1]
            yield from _module_files(package_folder, parts)
        elif parts[0] in ("algoperf", OLD_PACKAGE):
            continue
        elif files := (
            _module_files(submission_folder, parts) or _module_files(Path.cwd(), parts, whole=True)
        ):
            yield from files
        elif parts[0].startswith("submission") or {f.name for f in ancestors} & set(parts[:-1]):
            yield from _rooted_elsewhere(parts, ancestors, packages)


def _rooted_elsewhere(
    parts: list[str], ancestors: list[Path], packages: dict[str, list[str]]
) -> list[Path]:
    """For a path from the root of a repository, which may since have been moved or renamed.

    It is resolved by the longest ending that leads to a file from the submission's folder or one
    ancestors it. What comes before that ending then stands for the folder.
    """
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


def _module_files(folder: Path, parts: list[str], *, whole: bool = False) -> list[Path]:
    """Those on the way to a dotted name. If `whole`, all but its last part must lead somewhere."""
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
