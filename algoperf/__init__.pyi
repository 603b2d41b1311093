from algoperf.data.source import ArraySource, Splits
from algoperf.scoring import score
from algoperf.workloads.custom.definition import make_workload
from algoperf.workloads.task import Task

__all__ = ["ArraySource", "Splits", "Task", "make_workload", "score"]
__version__: str
