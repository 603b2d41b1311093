from algoperf.api.run import run
from algoperf.api.suite import run_suite
from algoperf.data.source import ArraySource, Splits
from algoperf.errors import UsageError
from algoperf.scoring import score
from algoperf.workloads.custom.definition import make_workload
from algoperf.workloads.task import Task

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
__version__: str
