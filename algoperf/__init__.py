"""Times and scores training algorithms on the workloads of MLCommons' AlgoPerf benchmark.

To write a submission, start with `algoperf.spec`. To train on your own model and data, start with
`algoperf.make_workload`. `algoperf.run` times the one on the other, and `algoperf.score` ranks the
results. docs/architecture.md maps the other modules.
"""

import importlib
from typing import Any

from algoperf.compat import old_names
from algoperf.errors import UsageError

__all__ = [
    "ArraySource",
    "Splits",
    "Task",
    "UsageError",
    "make_workload",
    "run",
    "run_suite",
    "score",
]
__version__ = "0.1.0"

# Each name's module is imported only when the name is used, so that commands start quickly.
# __init__.pyi has the same names, for editors and type checkers.
_MODULES = {
    "ArraySource": "algoperf.data.source",
    "Splits": "algoperf.data.source",
    "Task": "algoperf.workloads.task",
    "make_workload": "algoperf.workloads.custom.definition",
    "run": "algoperf.api.run",
    "run_suite": "algoperf.api.suite",
    "score": "algoperf.scoring",
}

# Scripts import the reference's module paths, such as those of its workload classes, and they may
# do so outside a run. So importing the package installs the finder of those paths.
old_names.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'algoperf' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
