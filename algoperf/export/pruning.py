"""Drops from the copies of our own modules all that the submission does not use.

It removes each definition and import that nothing refers to, again and again until none is left.
The user's files stay whole, because their statements may have effects that no name shows.
"""

import ast
import collections
import copy
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath

from algoperf.export.source import Edit, Source, bound_name, defined_names

_EVERYTHING = "*"


def prune(
    sources: Mapping[PurePath, Source], prunable: Collection[PurePath]
) -> dict[PurePath, Source]:
    """Returns the files, with the `prunable` ones cut down, or left out if nothing imports them."""
    sources, before = dict(sources), None
    while sources != before:
        before, wanted = dict(sources), _wanted_names(sources)
        members = {name for source in sources.values() for name in _member_names(source)}
        for place in sources.keys() & prunable:
            if place not in wanted:
                del sources[place]
            elif _EVERYTHING not in wanted[place]:
                while edit := next(_removals(sources[place], wanted[place], members), None):
                    sources[place] = sources[place].edited([edit])
    return sources


def _wanted_names(sources: Mapping[PurePath, Source]) -> dict[PurePath, set[str]]:
    """Returns, for each file that another imports, the names that the others take from it."""
    wanted = collections.defaultdict[PurePath, set[str]](set)
    module_variables = []
    for place, source in sources.items():
        for statement in source.imports():
            if not (isinstance(statement, ast.ImportFrom) and statement.level):
                continue
            package = place.parents[min(statement.level, len(place.parents)) - 1]
            package = package.joinpath(*(statement.module or "").split("."))
            for alias in statement.names:
                if module := _file_at(package / alias.name, sources):
                    module_variables.append((place, bound_name(alias), module))
                    for variable in source.globals_named(bound_name(alias)):
                        parent = source.parents[variable]
                        is_attribute = isinstance(parent, ast.Attribute)
                        wanted[module].add(parent.attr if is_attribute else _EVERYTHING)  # type: ignore[attr-defined]
                    wanted.setdefault(module, set())
                elif module := _file_at(package, sources):
                    wanted[module].add(alias.name)
    # A module that is handed on to a third one may be used for anything there.
    for place, name, module in module_variables:
        if wanted.get(place, set()) & {name, _EVERYTHING}:
            wanted[module].add(_EVERYTHING)
    return dict(wanted)


def _file_at(path: PurePath, sources: Collection[PurePath]) -> PurePath | None:
    candidates = path / "__init__.py", PurePath(f"{path}.py")
    return next((file for file in candidates if file in sources), None)


def _member_names(source: Source) -> Iterator[str]:
    """Yields each attribute that the code uses, and each string, which `getattr` might get."""
    for node in source.nodes:
        match node:
            case ast.Attribute(attr=name) | ast.Constant(str(name)):
                yield name


def _removals(source: Source, wanted: set[str], members: set[str]) -> Iterator[Edit]:
    """Yields an edit for each definition, import and method that nothing refers to."""
    variables = (node for node in source.nodes if isinstance(node, ast.Name))
    used = wanted | {node.id for node in variables if isinstance(node.ctx, ast.Load)}
    for statement in source.tree.body:
        names = defined_names(statement)
        if names and names.isdisjoint(used):
            yield source.remove(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom) and not names <= used:
            shorter = copy.copy(statement)
            shorter.names = [alias for alias in statement.names if bound_name(alias) in used]
            yield source.replace(statement, ast.unparse(shorter))
        # The methods of a subclass may be called by its base class, which is a library's.
        elif isinstance(statement, ast.ClassDef) and not statement.bases:
            for method in statement.body:
                is_method = isinstance(method, ast.FunctionDef) and not method.name.startswith("__")
                if is_method and defined_names(method).isdisjoint(members):
                    yield source.remove(method)
