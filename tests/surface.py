"""Prints tests/surface.txt: `python -m tests.surface > tests/surface.txt`."""

import dataclasses
import enum
import importlib
import inspect

from algoperf import algorithms
from algoperf.cli import flags
from algoperf.cli.main import COMMANDS, module_of
from algoperf.rules import hardware
from algoperf.runner.inputs import PRESETS
from algoperf.suites import built_in
from algoperf.workloads import registry

NAMES = {
    "spec": """
        Workload LossType ForwardPassMode ParameterType ShapeTuple TrainingCompleteError
        MetricsLogger Tensor RandomState Hyperparameters ModelAuxiliaryState Timing Steps Shape
        ParameterKey ParameterContainer ParameterShapeTree ParameterTypeTree OptimizerState Batch
        EvalResults ModelInitState UpdateReturn InitOptimizerFn UpdateParamsFn PrepareForEvalFn
        DataSelectionFn get_batch_size init_optimizer_state data_selection update_params
        prepare_for_eval""",
    "errors": "UsageError",
    "halton": "generate_search",
    "pytorch_utils": "pytorch_setup pytorch_init sync_ddp_time update_batch_norm_fn",
    "jax_sharding_utils": """
        get_replicate_sharding get_batch_dim_sharding replicate shard_along_batch_dim
        display_shard_info""",
    "random_utils": "PRNGKey split fold_in",
    "param_utils": "pytorch_param_shapes pytorch_param_types jax_param_shapes jax_param_types",
    "training.common": """
        get_batch_size batch_sizes data_selection warmup_cosine cosine_after warmup_linear
        target_setting_schedule with_hyperparameters or_self_tuned""",
    "training.pytorch": """
        wrap optimizer_state update_params Passes Passes.backward Passes.update_batch_norm Rule
        Rule.update adam_denominator in_groups ranks Tensors""",
    "training.jax": """
        wrap optimizer_state update_params Passes Passes.backward Passes.updated_batch_norm
        Gradient""",
    "training.shampoo": "Settings cut sides divide",
    "workloads.workloads": "WORKLOADS import_workload get_base_workload_name",
    "workloads.task": "Task Task.open_splits Task.fake_splits",
    "workloads.pytorch": "PyTorchWorkload PyTorchWorkload.build_model dropout",
    "workloads.jax": "JaxWorkload JaxWorkload.build_model JaxWorkload.example_inputs Pass",
    "workloads.base": "Workload.example_metrics",
    "data.source": "ArraySource Splits",
    "scoring": """
        score write_report Board.entries Board.scores Board.ranks Board.times Board.ratios
        Board.study_times Board.profiles Board.bootstrap Board.without_each_workload
        Board.swaps_without_each_entry Board.speedups""",
}


def commands():
    for command in COMMANDS:
        settings = module_of(command).Settings
        yield flags.usage(command, settings)
        for syntax, default, _ in flags.describe(settings):
            name, equals, choices = syntax.partition("=")
            for choice in choices.split("|"):
                yield f"algoperf {command} {name}{equals}{choice} {default and f'({default})'}"


def built_in_names():
    kinds = {
        "workload": registry.TASKS,
        "algorithm": algorithms.BUILT_IN,
        "preset": PRESETS,
        "suite": built_in.suites(),
        "hardware": hardware.presets(),
    }
    return (f"{kind} {name}" for kind, names in kinds.items() for name in names)


def python_names():
    for module, names in NAMES.items():
        for name in names.split():
            value = importlib.import_module(f"algoperf.{module}")
            for part in name.split("."):
                value = getattr(value, part)
            yield from described(f"algoperf.{module}.{name}", value)


def described(name, value):
    is_ours = str(getattr(value, "__module__", "")).startswith("algoperf")
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif is_ours and (inspect.isfunction(value) or dataclasses.is_dataclass(value)):
        yield name
        yield from arguments(name, value)
    elif is_ours and inspect.isclass(value):
        yield name
        if inspect.isfunction(vars(value).get("__init__")) and "MetricsLogger" not in name:
            yield from arguments(name, value)
        if value.__module__ == "algoperf.spec":
            members = {*vars(value), *inspect.get_annotations(value)}
            for member in (member for member in members if not member.startswith("_")):
                yield from described(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name


def arguments(name, function):
    """A line for each, so that a new one at the end changes no line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for at, p in enumerate(parameters, 1):
        place = f"{at}: " if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({place}{stars}{p.name}{default})"


def lines():
    return sorted({line.strip() for line in (*commands(), *built_in_names(), *python_names())})


if __name__ == "__main__":
    print(*lines(), sep="\n")
