"""Finds what a submission's source uses that MLCommons' harness lacks."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from algoperf.compat.old_names import OLD_PACKAGE
from algoperf.compat.shims import convention_of
from algoperf.compat.source_scan import scan_sources
from algoperf.errors import UsageError
from algoperf.export import copies, reference
from algoperf.export.copies import Module
from algoperf.export.imports import HARNESS_PACKAGES, Finder, dotted_name, is_ours
from algoperf.export.source import Source
from algoperf.runner.loading.submission import FUNCTION_NAMES

_EXPORT = "`algoperf export` mends that."
_LISTED = "Use only what docs/leaderboard.md lists."


@dataclass(frozen=True, order=True)
class Obstacle:
    """Describes one line that would fail under the reference, and the way out."""

    file: str
    line: int
    problem: str
    fix: str

    @property
    def is_mended_by_export(self) -> bool:
        return self.fix == _EXPORT

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}, {self.problem}. {self.fix}"


def obstacles(submission: Path, modules: dict[Path, Module]) -> list[Obstacle]:
    """Returns what keeps the submission and its helpers from running there as they are."""
    finder, problems = Finder(submission), set()
    is_pmap = convention_of(scan_sources(submission)) == "pmap"
    for file, module in modules.items():
        if is_ours(file) and file != submission:
            continue
        findings = [*_imports(module, submission), *_members(module.source)]
        findings += _implied_imports(module)
        findings += _imports_by_text(module.source, file, finder)
        findings += _pmaps(module.source) if is_pmap else []
        problems |= {Obstacle(str(file), node.lineno, *texts) for node, *texts in findings}  # type: ignore[attr-defined]
    return sorted(problems)


def _imports(module: Module, submission: Path) -> Iterator[tuple[ast.AST, str, str]]:
    """Yields each import of what the reference lacks or would not find, and each use of it."""
    reported = []
    for statement in module.source.imports():
        for alias in statement.names:
            name, target = dotted_name(statement, alias), module.targets.get(alias)
            package = name.partition(".")[0]
            if package == OLD_PACKAGE:
                fix = "Import algoperf, and pass any tuned dropout_rate to workload.model_fn."
                yield statement, f"imports {OLD_PACKAGE}, which only version 0.5 had", fix
            elif package == "algoperf" and not reference.has(name.removesuffix(".*")):
                reported.append(f"{name}.")
                fix = _EXPORT if target and target.file != copies.HARNESS else _LISTED
                if text := reference.SPELT_OUT_TYPES.get(name.removeprefix("algoperf.spec.")):
                    fix = f"Write {text.format(spec='spec')} in its place."
                yield statement, f"imports {name}, which MLCommons' harness lacks", fix
            elif target and package:
                beside = submission.parent / package
                if target.file.is_relative_to(beside) or target.file == Path(f"{beside}.py"):
                    problem = f"imports the helper {package} by a name that is not found there"
                    yield statement, problem, _EXPORT
    for node, name in copies.uses_of_packages(module.source, ("algoperf",)):
        is_spelt_out = name.removeprefix("algoperf.spec.") in reference.SPELT_OUT_TYPES
        is_whole = is_spelt_out or not isinstance(module.source.parents[node], ast.Attribute)
        if is_whole and not reference.has(name) and not f"{name}.".startswith(tuple(reported)):
            fix = _EXPORT if is_spelt_out else _LISTED
            yield node, f"uses {name}, which MLCommons' harness lacks", fix


def _implied_imports(module: Module) -> Iterator[tuple[ast.AST, str, str]]:
    """Yields each use of `a.c` that relies on `import a.b`, which no relative import can mimic."""
    source = module.source
    copied = (alias.name for alias in module.targets if "." in alias.name and not alias.asname)
    for package in {name.partition(".")[0] for name in copied}:
        for variable in source.globals_named(package):
            if not copies.imported_part(source, variable):
                name = ast.unparse(source.chain_from(variable)[-1])
                yield variable, f"uses {name} without importing it", "Add an import for it."


def _imports_by_text(
    source: Source, file: Path, finder: Finder
) -> Iterator[tuple[ast.AST, str, str]]:
    """Yields each call that loads a helper or a module of ours by a name in quotes."""
    for node in source.nodes:
        match node:
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                is_lacking = name.partition(".")[0] in HARNESS_PACKAGES and not reference.has(name)
                if is_lacking or finder.file_of(name, file):
                    problem = f"imports {name} by a call, which an export cannot follow"
                    yield node, problem, "Use an import statement."


def _members(source: Source) -> Iterator[tuple[ast.AST, str, str]]:
    """Yields each use of a member that only our workloads or our metrics logger have."""
    modules = {node for node, _ in copies.uses_of_packages(source, HARNESS_PACKAGES)}
    kinds = _kinds_of_variables(source)
    # A variable called `workload` may hold a workload's name, and a submission may add members.
    harmless = set(dir(str)) | {
        node.attr
        for node in source.nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    for node in source.nodes:
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ) if node not in modules and name not in harmless and not name.startswith("__"):
                kind = _kind_by_name(owner)
                if isinstance(owner, ast.Name):
                    kind = kinds.get((source.scope_of(owner), owner.id), kind)
                if kind and name not in reference.MEMBERS[kind]:
                    yield node, f"uses {kind}.{name}, which is not in MLCommons' API", _LISTED


def _kind_by_name(node: ast.AST) -> str | None:
    """Returns "workload" or "metrics_logger" for an expression that is called so, or else None."""
    name = getattr(node, "id", getattr(node, "attr", "")).lstrip("_")
    return name if name in reference.MEMBERS else None


def _kinds_of_variables(source: Source) -> dict[tuple[ast.AST | None, str], str | None]:
    """Returns, by scope and name, the variables that are given the workload or the logger."""
    kinds: dict[tuple[ast.AST | None, str], str | None] = {}
    for node in source.nodes:
        match node:
            case ast.Assign([ast.Name() as target], value) | ast.NamedExpr(target, value):
                if kind := _kind_by_name(value):
                    kinds[source.scope_of(target), target.id] = kind
            case ast.FunctionDef(name, ast.arguments(args=arguments)):
                for argument in arguments:
                    is_passed = name in FUNCTION_NAMES and argument is arguments[0]
                    is_passed &= not name.endswith("batch_size") and argument.arg != "self"
                    if is_passed or ast.unparse(argument).endswith("spec.Workload"):
                        kinds[node, argument.arg] = "workload"
    return kinds


def _pmaps(source: Source) -> Iterator[tuple[ast.AST, str, str]]:
    for node in source.nodes:
        if getattr(node, "attr", getattr(node, "id", None)) == "pmap":
            fix = "Write the step for jax.jit, as docs/submissions.md shows."
            yield node, "uses pmap, which MLCommons' harness cannot run since version 0.6", fix


def obstacles_in(submission: Path) -> list[Obstacle]:
    """Reads a submission's files, and returns their obstacles. With none, it is portable."""
    submission = Path(os.path.abspath(submission))
    try:
        return obstacles(submission, copies.read_modules(submission))
    except UsageError as error:
        return [Obstacle(str(submission), 1, "cannot be read with all its helpers", str(error))]
