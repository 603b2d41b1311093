"""What programs and scripts outside the project may rely on."""

import ast

from tests import support, surface

RECORDED = set((support.ROOT / "tests" / "surface.txt").read_text().splitlines())


def test_all_that_a_release_offered_is_still_there():
    assert sorted(RECORDED - set(surface.lines())) == []


def test_all_that_is_offered_is_recorded():
    """If it is meant to be public, run `python -m tests.surface > tests/surface.txt`."""
    assert sorted(set(surface.lines()) - RECORDED) == []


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
        modules = {n: full for n, full in imported.items() if full[9:] in surface.NAMES}
        used |= {full for name, full in imported.items() if name not in modules}
        used |= {
            f"{modules[node.value.id]}.{node.attr}"
            for node in nodes
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
        }
    public = RECORDED | {line.rpartition(".")[0] for line in RECORDED if " = " in line}
    assert "algoperf.training.pytorch.update_params" in used
    assert sorted(used - public) == []
