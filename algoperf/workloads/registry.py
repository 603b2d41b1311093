"""The built-in workloads by name. Nothing here imports a framework until a model is asked for."""

import importlib
from collections.abc import Mapping
from dataclasses import replace

from algoperf import rules
from algoperf.workloads.base import Workload
from algoperf.workloads.conformer import task as conformer
from algoperf.workloads.deepspeech import task as deepspeech
from algoperf.workloads.dlrm import task as dlrm
from algoperf.workloads.gnn import task as gnn
from algoperf.workloads.lm import task as lm
from algoperf.workloads.mlp import task as mlp
from algoperf.workloads.resnet import task as resnet
from algoperf.workloads.task import Task
from algoperf.workloads.translation import task as translation
from algoperf.workloads.unet import task as unet
from algoperf.workloads.vit import task as vit

_FAMILIES: dict[str, Mapping[str, Task]] = {
    "mlp": mlp.TASKS,
    "resnet": resnet.TASKS,
    "vit": vit.TASKS,
    "dlrm": dlrm.TASKS,
    "unet": unet.TASKS,
    "gnn": gnn.TASKS,
    "conformer": conformer.TASKS,
    "deepspeech": deepspeech.TASKS,
    "translation": translation.TASKS,
    "lm": lm.TASKS,
}

TASKS: dict[str, Task] = {
    name: task for tasks in _FAMILIES.values() for name, task in tasks.items()
}


def task_for(name: str, rules_version: str = rules.DEFAULT_VERSION) -> Task:
    return replace(TASKS[name], **rules.load(rules_version).workloads.get(name, {}))


def model_class(name: str, framework: str) -> type[Workload]:
    family = next(family for family, tasks in _FAMILIES.items() if name in tasks)
    found: type[Workload] = importlib.import_module(f"{__package__}.{family}.{framework}").Workload
    return found
