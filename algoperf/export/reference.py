"""Lists what version 0.6 of MLCommons' harness offers to a submission."""

import re

_SPEC = """
    LossType ForwardPassMode ParameterType TrainingCompleteError Workload ShapeTuple Tensor
    RandomState Hyperparameters ModelAuxiliaryState Timing Steps ParameterKey Shape
    ParameterContainer ParameterShapeTree ParameterTypeTree OptimizerState ModelInitState
    UpdateReturn InitOptimizerFn UpdateParamsFn PrepareForEvalFn DataSelectionFn
    init_optimizer_state update_params prepare_for_eval data_selection get_batch_size
"""
_NAMES = {
    "spec": _SPEC,
    "halton": "generate_search",
    "jax_sharding_utils": """get_replicate_sharding get_batch_dim_sharding replicate
        shard_along_batch_dim display_shard_info""",
    "param_utils": "pytorch_param_shapes pytorch_param_types jax_param_shapes jax_param_types",
    "pytorch_utils": "pytorch_setup pytorch_init sync_ddp_time update_batch_norm_fn",
    "random_utils": "PRNGKey split fold_in",
    "workloads.workloads": """WORKLOADS BASE_WORKLOADS BASE_WORKLOADS_DIR get_base_workload_name
        import_workload""",
}
_WORKLOAD = """
    target_metric_name validation_target_value test_target_value loss_type num_train_examples
    num_eval_train_examples num_validation_examples num_test_examples eval_batch_size train_mean
    train_stddev max_allowed_runtime_sec eval_period_time_sec step_hint param_shapes
    model_params_types metrics_logger init_model_fn model_fn loss_fn output_activation_fn
    is_output_params has_reached_validation_target has_reached_test_target eval_model
    attach_metrics_logger
"""
# The module of a workload's class, such as algoperf.workloads.mnist.mnist_pytorch.workload.
_WORKLOAD_MODULE = re.compile(
    r"algoperf\.workloads\.(?!digits|fashion_mnist)\w+\.(\w+_(jax|pytorch)\.)?workload\b"
)

MODULES = {f"algoperf.{module}": frozenset(names.split()) for module, names in _NAMES.items()}
MEMBERS = {"workload": frozenset(_WORKLOAD.split()), "metrics_logger": {"append_scalar_metrics"}}

# Only our `spec` has these types. An export writes them out, with {spec} for the module's name.
SPELT_OUT_TYPES = {
    "Batch": "dict[str, {spec}.Tensor]",
    "EvalResults": "list[tuple[int, dict[str, float]]]",
    "MetricsLogger": "object",
}


def has(dotted_name: str) -> bool:
    """Returns whether the reference has a name such as "algoperf.spec.ForwardPassMode.TRAIN"."""
    for module, names in MODULES.items():
        if f"{module}.".startswith(f"{dotted_name}."):
            return True
        if dotted_name.startswith(f"{module}."):
            return dotted_name.removeprefix(f"{module}.").partition(".")[0] in names
    return bool(_WORKLOAD_MODULE.match(dotted_name))
