"""Runs an exported folder as MLCommons' harness would, with none of our extensions in reach.

The submission is imported by its dotted path from the working folder. Its own imports of algoperf
get stand-ins with only the reference's names, and so do its workload and its metrics logger.
"""

import builtins
import collections
import functools
import importlib
import inspect
import sys
from types import SimpleNamespace

from algoperf.export import reference

COMMON = "workload current_param_container current_params_types model_state hyperparameters"
SIGNATURES = {
    "get_batch_size": "workload_name",
    "init_optimizer_state": "workload model_params model_state hyperparameters rng",
    "data_selection": "workload input_queue optimizer_state current_param_container model_state "
    "hyperparameters global_step rng",
    "update_params": f"{COMMON} batch loss_type optimizer_state eval_results global_step rng",
    "prepare_for_eval": f"{COMMON} loss_type optimizer_state eval_results global_step rng",
}


class Workload:
    def __init__(self, workload):
        self.__workload = workload

    def __getattr__(self, name):
        if name not in reference.MEMBERS["workload"]:
            raise AttributeError(f"The reference's workloads have no {name}.")
        member = getattr(self.__workload, name)
        if name != "metrics_logger" or member is None:
            return member

        def append_scalar_metrics(metrics, global_step):
            assert all(isinstance(value, int | float) for value in metrics.values()), metrics
            member.append_scalar_metrics(metrics, global_step)

        return SimpleNamespace(append_scalar_metrics=append_scalar_metrics)


def hide_our_modules(monkeypatch, package):
    """Has the imports of algoperf that the modules of a package make find only the reference."""
    usual_import = builtins.__import__

    def stand_in(name):
        if name in reference.MODULES:
            module = importlib.import_module(name)
            return SimpleNamespace(**{n: getattr(module, n) for n in reference.MODULES[name]})
        raise ModuleNotFoundError(f"The reference has no module {name}.")

    def guarded_import(name, globals=None, locals=None, fromlist=(), level=0):
        is_guarded = (globals or {}).get("__name__", "").startswith(f"{package}.") and not level
        if not (is_guarded and name.partition(".")[0] in ("algoperf", "algorithmic_efficiency")):
            return usual_import(name, globals, locals, fromlist, level)
        if name == "algoperf":
            return SimpleNamespace(**{n: stand_in(f"algoperf.{n}") for n in fromlist or ()})
        module = stand_in(name)
        return module if fromlist else SimpleNamespace(**{name.split(".")[1]: module})

    monkeypatch.setattr(builtins, "__import__", guarded_import)


def functions_of(dotted_path):
    """Returns the functions of a submission, each of which must have the reference's signature."""
    module, as_reference = importlib.import_module(dotted_path), functools.cache(Workload)

    def plain(name, value):
        if name == "hyperparameters" and value is not None:
            return collections.namedtuple("Hyperparameters", value._fields)(*value)
        return as_reference(value) if name == "workload" else value

    def caller(function, names):
        assert function.__module__ == dotted_path
        assert list(inspect.signature(function).parameters) in (names, [*names, "train_state"])

        @functools.wraps(function)
        def call(*values, **keywords):
            keywords = {name: plain(name, value) for name, value in keywords.items()}
            return function(*map(plain, names, values), **keywords)

        return call

    return {
        name: caller(getattr(module, name), names.split())
        for name, names in SIGNATURES.items()
        if hasattr(module, name)
    }


def submission_for(folder, monkeypatch):
    """Returns a file that `algoperf run` can take, and that runs an exported folder in this way."""
    root = folder.parents[2]
    package = folder.parents[1].name
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    monkeypatch.syspath_prepend(root)
    monkeypatch.chdir(root)
    hide_our_modules(monkeypatch, package)
    dotted_path = ".".join([*folder.relative_to(root).parts, "submission"])
    path = root / "as_the_reference.py"
    path.write_text(
        f"import sys\nglobals().update(sys.modules[{__name__!r}].functions_of({dotted_path!r}))\n"
    )
    return path
