"""What has to stay the same for a trial to go on, and for ranks to work on one trial."""

import json
from collections.abc import Iterator, Mapping
from os.path import basename
from typing import Any

from algoperf.records.summary import Summary
from algoperf.runner.loading import code_identity
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point

# The flags that say what a trial measures.
_DEFINING_FLAGS = (
    *("rng_seed", "rules", "tuning_ruleset", "fake_data", "precision", "global_batch_size"),
    *("eval_every_steps", "skip_evals", "validation_only", "micro_batches", "stop_at_target"),
)
# Those that also decide what ranks do together.
_COMMON_FLAGS = (
    *("framework", "device", "spmd_sharding", "experiment_name", "max_global_steps"),
    *("eval_batch_size", "stop_on_divergence", "save_checkpoints", "checkpoint_every_steps"),
    *("checkpoint_period_sec", "num_tuning_trials", "hparam_start_index", "hparam_end_index"),
    *("hparams", "workload_config", "torch_compile", "trace_steps", "log_norms"),
)


def changes(
    earlier: Mapping[str, Any],
    settings: Settings,
    facts: Mapping[str, Any],
    point: Point,
    summary: Summary | None,
) -> list[str]:
    """In words. What the earlier launch did not record cannot be compared."""
    given = {name: getattr(settings, name) for name in _DEFINING_FLAGS}
    if given["rng_seed"] is None:
        del given["rng_seed"]
    if "workload_settings" not in earlier:
        given["workload_config"] = settings.workload_config
    found = [f"--{name} was {old}, not {new}" for name, old, new in _changed(earlier, given)]
    found += _changed_facts(earlier, facts, "was")
    pairs = [(earlier.get("drawn_point", point.drawn), point.drawn)]
    if summary is not None:
        pairs.append((summary.hyperparameters, point.values))
    for before, now in ((before or {}, now or {}) for before, now in pairs):
        found += [
            f"the hyperparameter {name} was {before.get(name)}, not {now.get(name)}"
            for name in before | now
            if _as_stored(before.get(name)) != _as_stored(now.get(name))
        ]
    return list(dict.fromkeys(found))


def config_fingerprint(settings: Settings, facts: Mapping[str, Any]) -> dict[str, Any]:
    flags = {name: getattr(settings, name) for name in (*_DEFINING_FLAGS, *_COMMON_FLAGS)}
    return {"flags": flags, "facts": facts}


def disagreements(leader: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Between the `config_fingerprint` of rank 0 and that of another."""
    flags = _changed(other["flags"], leader["flags"])
    found = [f"--{name} is {theirs}, not {ours}" for name, theirs, ours in flags]
    return found + _changed_facts(other["facts"], leader["facts"], "is")


def _changed_facts(earlier: Mapping[str, Any], facts: Mapping[str, Any], was: str) -> list[str]:
    code_hashes = earlier.get("built_in_identities", {}) | facts.get("built_in_identities", {})
    found = []
    for key, old, new in _changed(*(_by_identity(f, code_hashes) for f in (earlier, facts))):
        if key == "submission_sha256":
            found.append(f"the submission's file {was} different")
        elif key == "helpers_sha256":
            found += [f"the file {name} {was} different" for name in _changed_files(old, new)]
        elif key in ("batch_size", "layout"):
            found.append(f"the {key.replace('_', ' ')} {was} {old}, not {new}")
        elif key == "data":
            found += [
                f"the data set's {split} split {was} {a}, not {b}"
                for split, a, b in _changed(old, new)
            ]
        elif key == "workload_settings":
            found += [f"the workload's {n} {was} {a}, not {b}" for n, a, b in _changed(old, new)]
    return found


def _by_identity(facts: Mapping[str, Any], code_hashes: Mapping[str, str]) -> dict[str, Any]:
    """Returns the facts with the identity of each file in place of its SHA-256."""
    facts = dict(facts)
    if digest := facts.get("submission_sha256"):
        facts["submission_sha256"] = code_identity.file_identity(digest, code_hashes)
    if helpers := facts.get("helpers_sha256"):
        facts["helpers_sha256"] = {
            path: code_identity.file_identity(digest, code_hashes)
            for path, digest in helpers.items()
        }
    return facts


def _changed_files(earlier: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    """Paths start from the folder that the files share, so after a move only the names are left."""
    moved = {path: digest for path, digest in earlier.items() if path not in now}
    for path, digest in now.items():
        namesakes = [its for p, its in moved.items() if basename(p) == basename(path)]
        if digest not in ([earlier[path]] if path in earlier else namesakes or [digest]):
            yield path


def _changed(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    shared = ((name, earlier[name], value) for name, value in now.items() if name in earlier)
    return [(name, old, new) for name, old, new in shared if _as_stored(old) != _as_stored(new)]


def _as_stored(value: Any) -> Any:
    """JSON has no tuples, and ours has null for infinity."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
