"""Keeps the names that checkpoints give to our own classes fixed, wherever those classes move.

A submission may keep a copy of the model, a config or a batch in its optimizer state, and the
checkpoint then names their classes. Those names are part of the format. So a module or a class
that is renamed in the source needs a row here.
"""

from collections.abc import Mapping

# Each table goes from today's name to the stored one. A package stands for all that is in it.
_MODULES = {
    "algoperf.data.datasets.librispeech": "algoperf.data.librispeech",
    "algoperf.data.images.normalise": "algoperf.data.normalise",
    "algoperf.data.images.transforms": "algoperf.data.transforms",
    "algoperf.data.pipeline.batches": "algoperf.data.batches",
    "algoperf.workloads.common.attention": "algoperf.workloads.attention",
    "algoperf.workloads.common.classification": "algoperf.workloads.classification",
    "algoperf.workloads.common.speech": "algoperf.workloads.speech",
    "algoperf.workloads.criteo_dlrm": "algoperf.workloads.dlrm",
    "algoperf.workloads.fastmri_unet": "algoperf.workloads.unet",
    "algoperf.workloads.finewebedu_transformer": "algoperf.workloads.lm",
    "algoperf.workloads.librispeech_conformer": "algoperf.workloads.conformer",
    "algoperf.workloads.librispeech_deepspeech": "algoperf.workloads.deepspeech",
    "algoperf.workloads.ogbg_gnn": "algoperf.workloads.gnn",
    "algoperf.workloads.wmt_transformer": "algoperf.workloads.translation",
}
_CLASSES = {
    "DropoutModule": "Drops",
    "ImageTransform": "PhotoTransform",
    "SequentialWithDropout": "Steps",
}
_MODULES_TODAY = {stored: today for today, stored in _MODULES.items()}
_CLASSES_TODAY = {stored: today for today, stored in _CLASSES.items()}


def to_stored(module: str, name: str) -> tuple[str, str]:
    """Returns the module and the name under which a checkpoint refers to a class or function."""
    return _translate(module, name, _MODULES, _CLASSES)


def from_stored(module: str, name: str) -> tuple[str, str]:
    """Returns today's module and name of the class or function that a checkpoint refers to."""
    return _translate(module, name, _MODULES_TODAY, _CLASSES_TODAY)


def _translate(
    module: str, name: str, modules: Mapping[str, str], classes: Mapping[str, str]
) -> tuple[str, str]:
    if not module.startswith("algoperf."):
        return module, name
    for source, target in modules.items():
        if f"{module}.".startswith(f"{source}."):
            return target + module.removeprefix(source), classes.get(name, name)
    return module, classes.get(name, name)
