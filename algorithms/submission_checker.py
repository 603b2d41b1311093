"""Checks that a folder of submissions is laid out as the competition asks.

`python submission_checker.py FOLDER` expects either or both of these:

    FOLDER/external_tuning/<name>/submission.py and tuning_search_space.json
    FOLDER/self_tuning/<name>/submission.py

It also looks for imports of the packages that only this implementation has. To try a submission
out, use `algoperf check`.
"""

import argparse
import ast
import sys
from collections.abc import Iterator
from pathlib import Path

FILES = {
    "external_tuning": ("submission.py", "tuning_search_space.json"),
    "self_tuning": ("submission.py",),
}
_NOT_IN_THE_REFERENCE = ("algoperf.training.", "algoperf.algorithms.")


def _folders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))


def _unportable_imports(path: Path) -> Iterator[str]:
    """Yields a message for each import in a file that would fail under MLCommons' harness."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError) as error:
        yield f"{path} is not valid Python: {error}."
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = "" if isinstance(node, ast.Import) else f"{'.' * node.level}{node.module}."
            for name in (prefix + alias.name for alias in node.names):
                if f"{name}.".startswith(_NOT_IN_THE_REFERENCE):
                    yield (
                        f"{path}, line {node.lineno}, imports {name}, which MLCommons' harness "
                        "lacks. `algoperf export` writes a copy that does without it."
                    )


def problems(folder: Path) -> Iterator[str]:
    """Yields a message for each thing that is missing, misplaced or not portable in the folder."""
    if not (rulesets := _folders(folder)):
        yield f"{folder} has neither external_tuning nor self_tuning in it. Make one of them."
    for ruleset in rulesets:
        if ruleset.name not in FILES:
            yield f"{ruleset} is no ruleset. Move it into external_tuning or self_tuning."
            continue
        if not (entries := _folders(ruleset)):
            yield f"{ruleset} has no submission. Give each a folder of its own in there."
        for path in (entry / name for entry in entries for name in FILES[ruleset.name]):
            if not path.is_file():
                yield f"{path} is missing."
        for path in sorted(ruleset.rglob("*.py")):
            yield from _unportable_imports(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    if not (folder := parser.parse_args().folder.expanduser()).is_dir():
        parser.error(f"{folder} is not a folder.")
    messages = list(problems(folder))
    print(
        "\n".join(messages) or f"{folder} is laid out correctly.",
        file=sys.stderr if messages else None,
    )
    return 1 if messages else 0


if __name__ == "__main__":
    sys.exit(main())
