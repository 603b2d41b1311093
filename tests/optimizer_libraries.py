"""A catalogue of every optimizer in six public libraries, each with a way to build it.

The optimizers are found by introspection, so a library's new ones are tested as they appear.
Importing this module imports none of the libraries.

    for name in optimizer_names("heavyball"):
        optimizer = build_pytorch("heavyball", name, model)
    for name in optimizer_names("optax"):
        transformation = build_optax("optax", name)
"""

import functools
import importlib
import inspect

PYTORCH_LIBRARIES = ("torch.optim", "pytorch_optimizer", "heavyball", "schedulefree")
JAX_LIBRARIES = ("optax", "optax.contrib")
LIBRARIES = PYTORCH_LIBRARIES + JAX_LIBRARIES

LEARNING_RATE = 0.01  # For the optimizers that have no default.
# These arguments say how many steps lie between, or before, some occasional work.
_PERIODS = {
    *("k", "keep_num", "patience", "memory_length", "warmup_steps", "warmup_epoch"),
    *("update_freq", "update_interval", "update_period", "update_proj_gap", "inverse_steps"),
    *("precondition_frequency", "preconditioning_compute_steps", "start_preconditioning_step"),
    *("grad_accu_steps", "steps_before_using_centered"),
}
_BASE_CLASSES = {"Optimizer", "PSGDBase", "SOAPBase"}
# The rest of `optax` and these parts of `optax.contrib` are pieces of optimizers, such as clipping.
_OPTAX_WRAPPERS = {"lookahead", "MultiSteps"}
_CONTRIB_PIECES = {
    "differentially_private_aggregate",
    "hutchinson_estimator_diag_hessian",
    "normalize",
    "schedule_free_eval_params",
}


def load(library, *, compiled=False):
    """Imports a library. HeavyBall's kernels run without `torch.compile` unless `compiled`."""
    module = importlib.import_module(library)
    if library == "heavyball":
        module.utils.compile_mode = "default" if compiled else None
    return module


def optimizer_names(library):
    """Returns the sorted names under which a library exports its optimizers."""
    members = vars(importlib.import_module(library))
    return sorted(name for name, member in members.items() if _is_optimizer(library, name, member))


def _is_optimizer(library, name, member):
    if name.startswith(("_", "scale_by_")):
        return False
    if library in PYTORCH_LIBRARIES:
        steps = inspect.isclass(member) and hasattr(member, "step") and hasattr(member, "zero_grad")
        return steps and name not in _BASE_CLASSES
    if library == "optax.contrib":
        return inspect.isfunction(member) and name not in _CONTRIB_PIECES
    is_alias = inspect.isfunction(member) and member.__module__.endswith(".alias")
    return is_alias or name in _OPTAX_WRAPPERS


def build_pytorch(library, name, model, *, compiled=False, max_period=None):
    """Builds an optimizer of `model` with its defaults, and plain values where it has none.

    One that wraps another gets SGD with momentum. Each gets only the shapes that it can take.
    With `max_period`, occasional work such as a preconditioner's update comes at least that often.
    """
    import torch

    module = load(library, compiled=compiled)
    optimizer_class = _with_periods(getattr(module, name), max_period)
    params = list(model.parameters())
    matrices = [param for param in params if param.ndim >= 2]
    vectors = [param for param in params if param.ndim < 2]

    def sgd():
        return torch.optim.SGD(params, lr=LEARNING_RATE, momentum=0.9)

    if (library, name) == ("torch.optim", "Muon") or name == "SpectralSphere":
        return optimizer_class([param for param in params if param.ndim == 2])
    if name in ("AdaLOMO", "DeMo"):  # They fail on the kernel of a convolution.
        model = torch.nn.ParameterList(params := [param for param in params if param.ndim <= 2])
    if library == "pytorch_optimizer" and ("Muon" in name or name == "AdaGO"):
        return optimizer_class(
            [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
        )
    if name == "GSAM":
        base = sgd()
        schedule = module.LinearScheduler(base, t_max=1000, max_lr=LEARNING_RATE)
        radius = module.ProportionScheduler(schedule, LEARNING_RATE, max_value=0.05, min_value=0.01)
        return optimizer_class(params, base, model, radius)
    if name == "SplitOpt":
        return optimizer_class(
            [
                {"params": matrices, "optimizer": module.SOAP},
                {"params": vectors, "optimizer": module.AdamW},
            ]
        )
    makers = {
        "params": lambda: params,
        "model": lambda: model,
        "optimizer": sgd,
        "base": sgd,
        "base_optimizer": lambda: torch.optim.AdamW,  # The SAM family takes a class.
        "num_data": lambda: 1000,
        "num_iterations": lambda: 100,
    }
    return optimizer_class(*(makers[argument]() for argument in _required(optimizer_class)))


def build_optax(library, name, *, max_period=None):
    """Builds a transformation with its defaults, and plain values where it has none."""
    import optax

    function = _with_periods(getattr(load(library), name), max_period)
    inner = optax.adam(LEARNING_RATE)
    values = {
        "learning_rate": LEARNING_RATE,
        **dict.fromkeys(["base_optimizer", "fast_optimizer", "inner", "opt", "optimizer"], inner),
        "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(LEARNING_RATE)),
        "every_k_schedule": 3,
        "sync_period": 5,
        "slow_step_size": 0.5,
        "l2_norm_clip": 1.0,
        "noise_multiplier": 0.1,
    }
    arguments = {argument: values[argument] for argument in _required(function)}
    if name in ("adadelta", "adafactor"):  # By default they leave the step unscaled.
        arguments["learning_rate"] = LEARNING_RATE
    if name in ("noisy_sgd", "dpsgd"):
        arguments["key"] = 0
    transformation = function(**arguments)
    if name == "MultiSteps":
        return transformation.gradient_transformation()
    if name == "reduce_on_plateau":  # It scales the updates of another optimizer.
        return optax.chain(inner, transformation)
    return transformation


def _with_periods(function, max_period):
    """Returns the function, with any default period that is longer cut to `max_period`."""
    periods = {
        name: max_period
        for name, parameter in inspect.signature(function).parameters.items()
        if max_period and name in _PERIODS and (parameter.default or 0) > max_period
    }
    return functools.partial(function, **periods)


def _required(function):
    """Returns the names of the arguments that have no default."""
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
