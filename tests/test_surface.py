"""What programs and scripts outside the project may rely on."""

import ast
import doctest
import importlib
import subprocess

import pytest

from algoperf.cli.main import COMMANDS, module_of
from tests import json_shapes, support, surface

FIRST_RELEASE = "f9aa220"
RECORDED = surface.recorded()
JSON_SHAPES = {line for line in RECORDED if line.startswith("json of ")}


def test_all_that_a_release_offered_is_still_there():
    assert sorted(RECORDED - JSON_SHAPES - surface.offered()) == []


def test_all_that_is_offered_is_recorded():
    """If a new name is meant to be public, run `python -m tests.surface`."""
    assert sorted(surface.offered() - RECORDED) == []


def test_no_line_has_been_taken_out_of_the_list_since_the_first_release():
    command = ["git", "log", "--patch", f"{FIRST_RELEASE}..", "--", "tests/surface.txt"]
    history = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    if history.returncode:
        pytest.skip("needs a clone with the project's history")
    patch = history.stdout.splitlines()
    removed = {line[1:] for line in patch if line.startswith("-") and not line.startswith("--- ")}
    assert sorted(removed - RECORDED) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", json_shapes.CASES, ids=lambda case: case.__name__)
def test_json_keeps_its_keys(case, tmp_path):
    starts = tuple(f"json of {command}: " for command in json_shapes.CASES[case])
    promised = {line for line in JSON_SHAPES if line.startswith(starts)}
    assert promised
    assert sorted(promised - case(tmp_path)) == []


def test_the_json_of_each_command_is_recorded():
    with_json = {name for name in COMMANDS if hasattr(module_of(name).Settings, "json")}
    covered = {command for commands in json_shapes.CASES.values() for command in commands}
    # `report` prints what `score` does, and `data prepare` only names with their folders.
    assert with_json - covered == {"report", "data prepare"}


@pytest.mark.parametrize("name", surface.PUBLIC_MODULES)
def test_the_examples_in_a_public_module_run(name):
    module = importlib.import_module(name)
    # Some public classes are defined elsewhere, and only exported here.
    exported = [getattr(module, name) for name in module.__all__]
    homes = {name, *(str(getattr(value, "__module__", name)) for value in exported)}
    results = [
        doctest.testmod(importlib.import_module(home))
        for home in homes
        if home.startswith("algoperf")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_algorithms_that_people_copy_use_only_public_names():
    used = set()
    for path in (support.ROOT / "algorithms").rglob("*.py"):
        if path.name == "submission_checker.py":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("algoperf")
            if not node.module.startswith("algoperf.algorithms")
            for alias in node.names
        }
        modules = {n: full for n, full in imported.items() if full in surface.PUBLIC_MODULES}
        used |= {full for name, full in imported.items() if name not in modules}
        used |= {
            f"{modules[node.value.id]}.{node.attr}"
            for node in nodes
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
        }
    public = RECORDED | {line.rpartition(".")[0] for line in RECORDED if " = " in line}
    assert "algoperf.training.pytorch.update_params" in used
    assert sorted(used - public) == []
