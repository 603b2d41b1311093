"""Checks that a folder of submissions is laid out as the competition asks.

`python submission_checker.py FOLDER` expects either or both of these:

    FOLDER/external_tuning/<name>/submission.py and tuning_search_space.json
    FOLDER/self_tuning/<name>/submission.py

It looks only at the names of files. To try a submission out, use `algoperf check`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

FILES = {
    "external_tuning": ("submission.py", "tuning_search_space.json"),
    "self_tuning": ("submission.py",),
}


def _folders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))


def problems(folder: Path) -> Iterator[str]:
    """Yields a message for each thing that is missing or misplaced in the folder."""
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
