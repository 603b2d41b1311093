"""Takes out of a copy of the train step all that serves flags which the reference lacks.

Each option of the run becomes its default value. The code is then simplified one edit at a time,
as a compiler folds constants, until the branches that can no longer be taken are gone.
"""

import ast
import re
import textwrap
from collections.abc import Iterator

from algoperf.backends.base import BackendOptions
from algoperf.export.source import LINE_LENGTH, Edit, Source

_IDLE_CALLS = ("harness.flush", "harness.note_step")
_FLAG = re.compile(r"(?<![\w-])--[a-z]")
_EXAMPLE = re.compile(r"(\n\n(?:(?!\n\n).)*:)?\n\n *>>> .*?(?=\n *$)", re.DOTALL)


def fold(source: Source) -> Source:
    """Returns a module of `algoperf.training` as it runs when no option is set."""
    source = source.edited([*_with_plain_docstrings(source), *_with_logged_floats(source)])
    if "harness." in source.text:
        while edits := next(_simplifications(source), None):
            source = source.edited(edits)
    return source


def _simplifications(source: Source) -> Iterator[list[Edit]]:
    """Yields each set of edits that would make the source simpler."""
    for node in source.nodes:
        if isinstance(node, ast.expr) and (text := _simpler_expression(source, node)):
            yield [source.replace(node, text)]
    for node in source.nodes:
        match node:
            case ast.Expr(ast.Call(func=function)) if ast.unparse(function) in _IDLE_CALLS:
                yield [source.remove(node)]
            case ast.If(test=ast.Constant(value), body=body, orelse=orelse):
                block = body if value else orelse
                yield [source.replace_by_block(node, block) if block else source.remove(node)]
            case ast.Return() | ast.Raise() if (last := source.block_of(node)[-1]) is not node:
                yield [Edit(source.span(node)[1], source.span(last)[1], "")]
            case ast.BoolOp(values=[ast.Name() as variable, *_]):
                start, end = source.span(variable)
                if source.text[start - 1] + source.text[end] == "()":
                    yield [Edit(start - 1, end + 1, variable.id)]
            case ast.FunctionDef():
                yield from _without_needless_variables(source, node)


def _simpler_expression(source: Source, node: ast.expr) -> str | None:
    """Returns simpler code for an expression that depends on an option or a constant, or None."""
    match node:
        case ast.Attribute(value=ast.Call() as call) if ast.unparse(call) == "harness.options()":
            return repr(getattr(BackendOptions(), node.attr))
        case (
            ast.Compare(left=ast.Constant(), comparators=[ast.Constant()])
            | ast.UnaryOp(op=ast.Not(), operand=ast.Constant())
        ):
            return repr(eval(ast.unparse(node)))  # It holds nothing but constants of our own code.
        case ast.Call(func=function) if ast.unparse(function) == "harness.keeps_steps":
            return "False"
        case ast.BoolOp(op=ast.Or(), values=[other, ast.Constant(False)]):
            return source.text_of(other)
        case ast.IfExp(test=ast.Constant(value), body=body, orelse=orelse):
            return source.text_of(body if value else orelse)
        case ast.BoolOp(op=ast.And(), values=[*others, ast.Constant(False)]) if not any(
            isinstance(part, ast.Call | ast.NamedExpr) for o in others for part in ast.walk(o)
        ):
            return "False"
        case ast.BoolOp(op=operator, values=[ast.Constant(value), other]):
            is_decided = bool(value) == isinstance(operator, ast.Or)
            return repr(value) if is_decided else source.text_of(other)
    return None


def _without_needless_variables(source: Source, function: ast.FunctionDef) -> Iterator[list[Edit]]:
    """Yields the edits that remove a local variable that is constant, or that nothing reads."""
    nodes = list(ast.walk(function))
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name() as target], value) | ast.NamedExpr(target, value):
                uses = [use for use in source.names(target.id) if use in nodes and use != target]
                if target.id in arguments or any(isinstance(use.ctx, ast.Store) for use in uses):
                    continue
                is_unread = not uses and isinstance(value, ast.Dict | ast.DictComp | ast.ListComp)
                if is_unread or isinstance(value, ast.Constant):
                    text = source.text_of(value)
                    is_statement = isinstance(node, ast.stmt)
                    removal = source.remove(node) if is_statement else source.replace(node, text)  # type: ignore[arg-type]
                    yield [removal, *(source.replace(use, text) for use in uses)]


def _with_logged_floats(source: Source) -> Iterator[Edit]:
    """Yields the edits that log plain numbers. Only our own logger is known to take tensors."""
    for node in source.nodes:
        match node:
            case ast.Expr(
                ast.Call(ast.Attribute(attr="append_scalar_metrics") as method, [scalars, step])
            ):
                items = f"{source.text_of(scalars)}.items()"
                row = f"row = {{name: float(value) for name, value in {items}}}"
                call = f"{source.text_of(method)}(row, {source.text_of(step)})"
                yield source.replace_statement(node, [row, call])


def _with_plain_docstrings(source: Source) -> Iterator[Edit]:
    """Yields the edits that drop the doctests, and each sentence that names one of our flags."""
    for node in source.nodes:
        match node:
            case ast.Expr(ast.Constant(str(docstring))):
                indent = " " * node.col_offset
                paragraphs = _EXAMPLE.sub("", docstring).rstrip().split("\n\n")
                if node is source.tree.body[0] and source.names("__all__"):
                    del paragraphs[1:]  # They tell users what it offers, and most of that is cut.
                kept = (_without_flags(paragraph, indent) for paragraph in paragraphs)
                if text := "\n\n".join(filter(None, kept)).lstrip():
                    end = f"\n{indent}" if "\n" in text else ""
                    yield source.replace(node, f'"""{text}{end}"""')
                else:
                    yield source.remove(node)


def _without_flags(paragraph: str, indent: str) -> str:
    if not _FLAG.search(paragraph):
        return paragraph
    sentences = re.split(r"(?<=\.) ", " ".join(paragraph.split()))
    text = " ".join(sentence for sentence in sentences if not _FLAG.search(sentence))
    return textwrap.fill(text, LINE_LENGTH, initial_indent=indent, subsequent_indent=indent)
