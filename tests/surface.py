"""Lists the public surface. `python -m tests.surface` adds what is new to tests/surface.txt.

It only ever adds. A line that the code no longer offers stays in the file, and fails a test.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import sys
import tempfile
from pathlib import Path

from algoperf import algorithms, rules
from algoperf.cli import flags
from algoperf.cli.main import COMMANDS, module_of
from algoperf.rules import hardware
from algoperf.runner.inputs import PRESETS
from algoperf.runner.loading.workload import ENTRY_POINT_GROUP
from algoperf.runner.state import TrainStateView, TrialState
from algoperf.scoring.options import ScoringOptions
from algoperf.suites import built_in
from algoperf.workloads import overrides, registry
from tests import json_shapes

PATH = Path(__file__).with_name("surface.txt")

# The `__all__` of each of these modules lists its public names.
PUBLIC_MODULES = ["algoperf"] + [
    f"algoperf.{name}"
    for name in """
        spec errors halton pytorch_utils jax_sharding_utils random_utils param_utils scoring
        data.source training.common training.pytorch training.jax training.shampoo
        workloads.workloads workloads.task workloads.base workloads.pytorch workloads.jax
    """.split()  # noqa: SIM905
]
# The public members of classes. Those of `algoperf.spec` are all public, and need no entry.
MEMBERS = {
    "training.pytorch.Passes": "backward update_batch_norm",
    "training.pytorch.Rule": "update",
    "training.jax.Passes": "backward updated_batch_norm",
    "data.options.DataOptions": "data_dir",
    "workloads.task.Task": "open_splits fake_splits",
    "workloads.base.Workload": "example_metrics task",
    "workloads.pytorch.PyTorchWorkload": "build_model output_layer uses_dropout",
    "workloads.jax.JaxWorkload": "build_model example_inputs output_layer",
    "scoring.Board": """
        entries scores ranks times ratios study_times profiles bootstrap without_each_workload
        swaps_without_each_entry speedups notes score_ranges caveats best_values relaxed""",
    "scoring.Analysis": "misses searches by_target by_tuning_budget",
    "scoring.bounds.ScoreRange": "low high",
    "api.results.Trial": "summary evals path",
    "api.results.Trials": "evals",
    "api.suite.SuiteResult": "trials checks passed board experiment_dir",
    "scoring.notes.Notes": "as_text",
    "scoring.notes.Note": "text details",
    "scoring.speedups.Speedup": "time_ratio times base_caveats",
    "scoring.uncertainty.Bootstrap": """
        score_interval rank_interval p_first p_beats_next omits_tuning""",
}
# Only algoperf makes instances of these, so the arguments of their constructors are not public.
_MADE_BY_US = ("algoperf.scoring.Board", "algoperf.workloads.base.Workload")


def commands():
    for command in COMMANDS:
        settings = module_of(command).Settings
        yield flags.usage(command, settings)
        for syntax, default, _ in flags.describe(settings):
            name, equals, choices = syntax.partition("=")
            for choice in choices.split("|"):
                yield f"algoperf {command} {name}{equals}{choice} {default and f'({default})'}"


def built_in_names():
    kinds = {
        "workload": registry.TASKS,
        "algorithm": algorithms.BUILT_IN,
        "preset": PRESETS,
        "suite": built_in.suites(),
        "hardware": hardware.presets(),
    }
    return (f"{kind} {name}" for kind, names in kinds.items() for name in names)


def python_names():
    for module in PUBLIC_MODULES:
        for name in (f"{module}.{name}" for name in importlib.import_module(module).__all__):
            yield from (
                [name] if name in _MADE_BY_US else described(name, pkgutil.resolve_name(name))
            )
    for class_name, members in MEMBERS.items():
        cls = pkgutil.resolve_name(f"algoperf.{class_name}")
        fields = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
        for name in members.split():
            if name in fields or hasattr(cls, name):
                yield from described(f"algoperf.{class_name}.{name}", getattr(cls, name, None))
    for option in dataclasses.fields(ScoringOptions):
        yield f"algoperf.scoring.score({option.name}=...)"
    yield f"entry points in {ENTRY_POINT_GROUP}"


def algorithm_names():
    """Yields what each built-in algorithm's file defines, since a copy may import any of it."""
    for path in algorithms.ROOT.rglob("*.py"):
        parts = path.relative_to(algorithms.ROOT).with_suffix("").parts
        yield (module := ".".join(["algoperf.algorithms", *parts]))
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.FunctionDef() | ast.ClassDef():
                    names = [node.name]
                case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                    names = [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]
                case _:
                    names = []
            yield from (f"{module}.{name}" for name in names if not name.startswith("_"))


def keys():
    """Yields the keys of `train_state`, and those that --workload_config takes."""
    yield from (f"train_state[{key!r}]" for key in TrainStateView(TrialState(), 1))
    for name, task in registry.TASKS.items():
        if rules.load().base_of(name) == name:  # A variant has the keys of its base.
            for key in ["tiny", *overrides.settable_names(task)]:
                yield f"--workload={name} --workload_config has {key}"


def described(name, value):
    is_ours = str(getattr(value, "__module__", "")).startswith("algoperf")
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif is_ours and (inspect.isfunction(value) or dataclasses.is_dataclass(value)):
        yield name
        yield from arguments(name, value)
    elif is_ours and inspect.isclass(value):
        yield name
        if inspect.isfunction(vars(value).get("__init__")) and "MetricsLogger" not in name:
            yield from arguments(name, value)
        if value.__module__ == "algoperf.spec":
            members = {*vars(value), *inspect.get_annotations(value)}
            for member in (member for member in members if not member.startswith("_")):
                yield from described(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name


def arguments(name, function):
    """A line for each, so that a new one at the end changes no line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for at, p in enumerate(parameters, 1):
        place = f"{at}: " if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({place}{stars}{p.name}{default})"


def offered():
    """Returns the surface but for the shapes of --json, which only running a command shows."""
    kinds = commands(), built_in_names(), python_names(), algorithm_names(), keys()
    return {line.strip() for lines in kinds for line in lines}


def recorded():
    return set(PATH.read_text().splitlines())


def main():
    if not (lines := recorded()):
        sys.exit(f"{PATH} is empty. Restore it with git, and run this again with no redirection.")
    news = offered()
    for case in json_shapes.CASES:
        with tempfile.TemporaryDirectory() as folder:
            news |= case(Path(folder))
    PATH.write_text("".join(f"{line}\n" for line in sorted(lines | news)))
    print(f"Added {len(news - lines)} line(s) to {PATH}.")


if __name__ == "__main__":
    main()
