"""Offers the built-in workloads under the names by which the reference's scripts look them up.

`WORKLOADS` gives each workload's path and class name in MLCommons' code, and `import_workload`
turns those into a workload.

Example:
    >>> entry = WORKLOADS["imagenet_vit_glu"]
    >>> entry
    {'workload_path': 'imagenet_vit/imagenet', 'workload_class_name': 'ImagenetVitGluWorkload'}
    >>> path = f"{BASE_WORKLOADS_DIR}{entry['workload_path']}_pytorch/workload.py"
    >>> import_workload(path, entry["workload_class_name"]).use_glu
    True
    >>> get_base_workload_name("imagenet_vit_glu")
    'imagenet_vit'
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from algoperf import rules
from algoperf.errors import did_you_mean
from algoperf.workloads import registry
from algoperf.workloads.base import Workload

__all__ = [
    "BASE_WORKLOADS",
    "BASE_WORKLOADS_DIR",
    "WORKLOADS",
    "get_base_workload_name",
    "import_workload",
]

BASE_WORKLOADS_DIR = "algoperf/workloads/"

_CLASS_NAMES = {
    "mnist": "MnistWorkload",
    "fashion_mnist": "FashionMnistWorkload",
    "fashion_mnist_resnet": "FashionMnistResNetWorkload",
    "fashion_mnist_vit": "FashionMnistVitWorkload",
    "digits": "DigitsWorkload",
    "cifar": "CifarWorkload",
    "imagenet_resnet": "ImagenetResNetWorkload",
    "imagenet_resnet_silu": "ImagenetResNetSiLUWorkload",
    "imagenet_resnet_gelu": "ImagenetResNetGELUWorkload",
    "imagenet_resnet_large_bn_init": "ImagenetResNetLargeBNScaleWorkload",
    "imagenet_vit": "ImagenetVitWorkload",
    "imagenet_vit_glu": "ImagenetVitGluWorkload",
    "imagenet_vit_post_ln": "ImagenetVitPostLNWorkload",
    "imagenet_vit_map": "ImagenetVitMapWorkload",
    "criteo1tb": "Criteo1TbDlrmSmallWorkload",
    "criteo1tb_test": "Criteo1TbDlrmSmallTestWorkload",
    "criteo1tb_layernorm": "Criteo1TbDlrmSmallLayerNormWorkload",
    "criteo1tb_embed_init": "Criteo1TbDlrmSmallEmbedInitWorkload",
    "criteo1tb_resnet": "Criteo1TbDlrmSmallResNetWorkload",
    "fastmri": "FastMRIWorkload",
    "fastmri_model_size": "FastMRIModelSizeWorkload",
    "fastmri_tanh": "FastMRITanhWorkload",
    "fastmri_layernorm": "FastMRILayerNormWorkload",
    "librispeech_conformer": "LibriSpeechConformerWorkload",
    "librispeech_conformer_attention_temperature": (
        "LibriSpeechConformerAttentionTemperatureWorkload"
    ),
    "librispeech_conformer_layernorm": "LibriSpeechConformerLayerNormWorkload",
    "librispeech_conformer_gelu": "LibriSpeechConformerGeluWorkload",
    "librispeech_deepspeech": "LibriSpeechDeepSpeechWorkload",
    "librispeech_deepspeech_tanh": "LibriSpeechDeepSpeechTanhWorkload",
    "librispeech_deepspeech_no_resnet": "LibriSpeechDeepSpeechNoResNetWorkload",
    "librispeech_deepspeech_norm_and_spec_aug": "LibriSpeechDeepSpeechNormAndSpecAugWorkload",
    "ogbg": "OgbgWorkload",
    "ogbg_gelu": "OgbgGeluWorkload",
    "ogbg_silu": "OgbgSiluWorkload",
    "ogbg_model_size": "OgbgModelSizeWorkload",
    "wmt": "WmtWorkload",
    "wmt_post_ln": "WmtWorkloadPostLN",
    "wmt_attention_temp": "WmtWorkloadAttentionTemp",
    "wmt_glu_tanh": "WmtWorkloadGLUTanH",
    "finewebedu_lm": "LmWorkload",
}
_NAMES = {class_name: name for name, class_name in _CLASS_NAMES.items()}


def get_base_workload_name(workload_name: str) -> str:
    """Returns the name of the base workload of a variant, and any other name unchanged.

    Args:
        workload_name: A workload's name, such as "wmt_post_ln".
    """
    return rules.load().base_of(workload_name)


def _reference_path(name: str) -> str:
    """Returns the workload's folder in the reference, without the suffix of the framework."""
    base = get_base_workload_name(name)
    shared = (data for data in ("imagenet", "librispeech") if base.startswith(data))
    return f"{base}/{next(shared, base)}"


WORKLOADS = {
    name: {"workload_path": _reference_path(name), "workload_class_name": class_name}
    for name, class_name in _CLASS_NAMES.items()
}
BASE_WORKLOADS = [name for name in rules.load().base_workloads if name in WORKLOADS]


def import_workload(
    workload_path: str,
    workload_class_name: str,
    return_class: bool = False,
    workload_init_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Returns the built-in workload that has this class name in the reference.

    Args:
        workload_path: A path like `.../mnist/mnist_jax/workload.py`. No file is read: only its
            `_jax` or `_pytorch` counts, which chooses the framework.
        workload_class_name: The name of the class, as `WORKLOADS` gives it.
        return_class: Whether to return the class itself, and not an instance.
        workload_init_kwargs: The keyword arguments for the class's constructor.
    """
    frameworks = re.findall(r"_(jax|pytorch)\b", workload_path)
    if not frameworks:
        raise ValueError(f"{workload_path} names no framework: add _jax or _pytorch to its folder.")
    if workload_class_name not in _NAMES:
        hint = did_you_mean(workload_class_name, _NAMES)
        raise ValueError(f"There is no workload class {workload_class_name}.{hint}")
    workload_class = named_class(_NAMES[workload_class_name], frameworks[-1])
    return workload_class if return_class else workload_class(**workload_init_kwargs or {})


@functools.cache
def named_class(name: str, framework: str) -> type[Workload]:
    """Returns the class of a built-in workload, under its name in the reference.

    As in the reference, a variant's class derives from its base workload's, because submissions
    tell workloads apart with `isinstance`.
    """
    parent = "mnist" if name in ("digits", "fashion_mnist") else get_base_workload_name(name)
    base = (
        registry.model_class(name, framework) if parent == name else named_class(parent, framework)
    )
    return type(_CLASS_NAMES[name], (base,), {"task": registry.task_for(name)})


@functools.cache
def reference_class(base: str, class_name: str, framework: str | None) -> type:
    """Returns the class that a submission imports from one of the reference's module paths.

    If `framework` is None, the path is that of the reference's base class for both frameworks. The
    result is then only good for `isinstance`, which accepts the workload `base` and its variants in
    either framework.
    """
    if framework is None:

        def is_instance(_: type, value: object) -> bool:
            return any(cls.__name__ == _CLASS_NAMES[base] for cls in type(value).__mro__)

        return type("Either", (type,), {"__instancecheck__": is_instance})(class_name, (), {})
    if class_name not in _NAMES:
        raise AttributeError(f"There is no {class_name}.{did_you_mean(class_name, _NAMES)}")
    return named_class(_NAMES[class_name], framework)
