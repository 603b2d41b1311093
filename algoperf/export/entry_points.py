"""Defines the API's functions at the top level of a submission, with the reference's signatures.

The reference looks each function up by its name in the module, and knows nothing of `wrap`.
"""

import ast
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from algoperf import spec
from algoperf.export.source import LINE_LENGTH, Edit, Source, bound_name, defined_names

_CALLED_BY_KEYWORD = ("update_params", "prepare_for_eval")
_HEADING = "# The harness calls the functions below."


@dataclass(frozen=True)
class Functions:
    """Says which of the API's functions a submission has, as importing it has shown."""

    names: Sequence[str]
    from_wrap: Sequence[str]  # These are members of the variable `submission`.
    takes_train_state: bool


def with_entry_points(source: Source, functions: Functions) -> Source:
    """Returns the source with a new function for each that lacks the reference's signature."""
    definitions = []
    for name in functions.names:
        if name in functions.from_wrap:
            callee = f"submission.{name}"
        elif _has_exact_signature(source, name):
            continue
        else:
            source, callee = _without_name(source, name)
        definitions.append(_definition(name, callee, functions.takes_train_state))
    if not definitions:
        return source
    return Source("\n\n\n".join([source.text.rstrip(), _HEADING, *definitions]) + "\n")


def _parameters(name: str) -> list[str]:
    return list(inspect.signature(getattr(spec, name, spec.get_batch_size)).parameters)


def _has_exact_signature(source: Source, name: str) -> bool:
    bindings = [statement for statement in source.tree.body if name in defined_names(statement)]
    match bindings:
        case [ast.FunctionDef(args=arguments, decorator_list=[])]:
            parameters = _parameters(name)
            all_names = [node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)]
            is_plain = all_names == [argument.arg for argument in arguments.args]
            required = [parameter for parameter in parameters if parameter != "train_state"]
            return is_plain and all_names in (parameters, required)
    return False


def _without_name(source: Source, name: str) -> tuple[Source, str]:
    """Frees a function's name, and returns the new source and the code that now gives it."""
    variables = source.globals_named(name)
    match [statement for statement in source.tree.body if name in defined_names(statement)]:
        case [ast.Assign([ast.Name()], ast.Attribute() as value) as alias] if len(variables) == 1:
            if sum(statement.lineno == alias.lineno for statement in source.tree.body) == 1:
                return source.edited([source.remove(alias)]), source.text_of(value)

    new_name = f"_{name}"
    while re.search(rf"\b{new_name}\b", source.text):
        new_name += "_"
    edits = list(_renamed_definitions(source, name, new_name))
    is_bound = edits or any(isinstance(variable.ctx, ast.Store) for variable in variables)
    if not is_bound:  # It comes from `import *`.
        return Source(f"{source.text.rstrip()}\n\n{new_name} = {name}\n"), new_name
    return source.edited(edits + [source.replace(node, new_name) for node in variables]), new_name


def _renamed_definitions(source: Source, name: str, new_name: str) -> list[Edit]:
    edits = []
    for node in source.nodes:
        if isinstance(node, ast.alias) and bound_name(node) == name:
            edits.append(source.replace(node, f"{node.name} as {new_name}"))
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            if not isinstance(source.parents[node], ast.ClassDef):
                start = source.text.index(name, source.span(node)[0] + len("def"))
                edits.append(Edit(start, start + len(name), new_name))
        elif isinstance(node, ast.Global) and name in node.names:
            edits.append(source.replace(node, ast.unparse(node).replace(name, new_name)))
    return edits


def _definition(name: str, callee: str, takes_train_state: bool) -> str:
    """Returns a function with the reference's signature that calls `callee` as the harness does."""
    parameters = _parameters(name)
    arguments = [p for p in parameters if p != "train_state" or takes_train_state]
    if name in _CALLED_BY_KEYWORD:
        arguments = [f"{argument}={argument}" for argument in arguments]
    parameters = [f"{p}=None" if p == "train_state" else p for p in parameters]
    header = _call(f"def {name}", parameters, indent="")
    return f"{header}:\n{_call(f'return {callee}', arguments, indent='    ')}"


def _call(start: str, items: list[str], indent: str) -> str:
    """Returns `start(items)` on one line if that fits, and otherwise with a line for each item."""
    if len(line := f"{indent}{start}({', '.join(items)})") < LINE_LENGTH:
        return line
    lines = "".join(f"{indent}    {item},\n" for item in items)
    return f"{indent}{start}(\n{lines}{indent})"
