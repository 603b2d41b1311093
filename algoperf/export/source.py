"""Edits Python source at the positions of its syntax tree, and leaves all other text as it is."""

import ast
import functools
import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

LINE_LENGTH = 100
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Edit(NamedTuple):
    """Replaces the characters from `start` up to `end` by `text`."""

    start: int
    end: int
    text: str


class Source:
    """Holds the text of a Python file and its syntax tree. Editing it gives a new `Source`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._lines = text.split("\n")
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]

    def edited(self, edits: Iterable[Edit]) -> "Source":
        """Returns the source after edits, none of which may overlap another."""
        text = self.text
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        return self if text == self.text else Source(text)

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def span(self, node: Any) -> tuple[int, int]:
        """Returns the positions in the text at which a node starts and ends."""
        start = self._position(node.lineno, node.col_offset)
        return start, self._position(node.end_lineno, node.end_col_offset)

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def replace_statement(self, statement: ast.stmt, statements: Iterable[str]) -> Edit:
        """Returns the edit that puts several simple statements in the place of one."""
        before = self.text[self._starts[statement.lineno - 1] : self.span(statement)[0]]
        return self.replace(statement, ("; " if before.strip() else f"\n{before}").join(statements))

    def remove(self, statement: ast.stmt) -> Edit:
        """Returns the edit that removes a statement, with the comment and the blank lines above."""
        if not isinstance(self.parents[statement], ast.Module) and not self.block_of(statement)[1:]:
            return self.replace(statement, "pass")
        first, last = self._line_range(statement)
        if statement is self.block_of(statement)[0] or self._lines[last - 1 : last + 1][-1].strip():
            return Edit(self._starts[first], self._starts[last], "")
        while first and not self._lines[first - 1].strip():
            first -= 1
        return Edit(self._starts[first], self._starts[last], "")

    def replace_by_block(self, statement: ast.stmt, block: list[ast.stmt]) -> Edit:
        """Returns the edit that replaces a compound statement by one of its own blocks."""
        first, last = self._line_range(block[0])[0], self._line_range(block[-1])[1]
        code = textwrap.dedent("\n".join(self._lines[first:last]))
        return self.replace(statement, textwrap.indent(code, " " * statement.col_offset).lstrip())

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Returns the list of statements that a statement is one of."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def imports(self) -> Iterator[ast.Import | ast.ImportFrom]:
        return (node for node in self.nodes if isinstance(node, ast.Import | ast.ImportFrom))

    def names(self, name: str) -> list[ast.Name]:
        """Returns each place where a variable is read or assigned, in any scope."""
        return [node for node in self.nodes if isinstance(node, ast.Name) and node.id == name]

    def globals_named(self, name: str) -> list[ast.Name]:
        """Returns the places of `names` at which no local variable hides the module's own."""
        return [node for node in self.names(name) if self.scope_of(node) is None]

    def scope_of(self, variable: ast.Name) -> ast.AST | None:
        """Returns the function or comprehension that a variable is local to, or None."""
        scopes = self.scopes_around(variable)
        return next((scope for scope in scopes if (scope, variable.id) in self._locals), None)

    def scopes_around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the functions and comprehensions that hold a node, from the innermost outwards."""
        while node in self.parents:
            if isinstance(node := self.parents[node], _SCOPES):
                yield node

    @functools.cached_property
    def _locals(self) -> set[tuple[ast.AST | None, str]]:
        """Gives a (scope, name) pair for each argument and each local variable."""
        bound, declared_global = set(), set()
        for node in self.nodes:
            match node:
                case ast.arg(name) | ast.Name(name, ast.Store()):
                    bound.add((next(self.scopes_around(node), None), name))
                case ast.Global(names):
                    declared_global |= {(next(self.scopes_around(node), None), n) for n in names}
        return bound - declared_global

    def chain_from(self, node: ast.expr) -> list[ast.expr]:
        """Returns the nodes of `a`, `a.b` and `a.b.c`, for the node of `a` in `a.b.c`."""
        parent = self.parents[node]
        return [node, *self.chain_from(parent)] if isinstance(parent, ast.Attribute) else [node]

    def _line_range(self, statement: Any) -> tuple[int, int]:
        """Returns a statement's lines, with its decorators and comment, as the ends of a slice."""
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", [])))
        while first > 1 and self._lines[first - 2].lstrip().startswith("#"):
            first -= 1
        return first - 1, statement.end_lineno

    def _position(self, line: int, byte_offset: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:byte_offset].decode())


def bound_name(alias: ast.alias) -> str:
    """Returns the variable that one item of an import statement assigns."""
    return alias.asname or alias.name.partition(".")[0]


def defined_names(statement: ast.stmt) -> set[str]:
    """Returns the variables that a definition, an assignment or an import binds."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return set(map(bound_name, aliases))
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            return {part.id for part in parts if isinstance(part, ast.Name)}
    return set()
