"""Lists the built-in workloads by name. No framework is imported until a model is asked for."""

import importlib
from dataclasses import replace

from algoperf import rules
from algoperf.workloads.base import Workload
from algoperf.workloads.criteo_dlrm import task as criteo_dlrm
from algoperf.workloads.fastmri_unet import task as fastmri_unet
from algoperf.workloads.finewebedu_transformer import task as finewebedu_transformer
from algoperf.workloads.librispeech_conformer import task as librispeech_conformer
from algoperf.workloads.librispeech_deepspeech import task as librispeech_deepspeech
from algoperf.workloads.mlp import task as mlp
from algoperf.workloads.ogbg_gnn import task as ogbg_gnn
from algoperf.workloads.resnet import task as resnet
from algoperf.workloads.task import Task
from algoperf.workloads.vit import task as vit
from algoperf.workloads.wmt_transformer import task as wmt_transformer

# Each family is a package with a task.py, and beside it a pytorch.py and a jax.py.
_FAMILIES = (
    mlp,
    resnet,
    vit,
    criteo_dlrm,
    fastmri_unet,
    ogbg_gnn,
    librispeech_conformer,
    librispeech_deepspeech,
    wmt_transformer,
    finewebedu_transformer,
)

TASKS: dict[str, Task] = {name: task for family in _FAMILIES for name, task in family.TASKS.items()}


def task_for(name: str, rules_version: str = rules.DEFAULT_VERSION) -> Task:
    """Returns a built-in task, with the targets and budgets of that version of the rules."""
    return replace(TASKS[name], **rules.load(rules_version).workloads.get(name, {}))


def model_class(name: str, framework: str) -> type[Workload]:
    """Imports and returns the class of the workload's family in that framework.

    The class has no `task` of its own, so pass one to its constructor.
    """
    package = next(family.__package__ for family in _FAMILIES if name in family.TASKS)
    workload_class: type[Workload] = importlib.import_module(f"{package}.{framework}").Workload
    return workload_class
