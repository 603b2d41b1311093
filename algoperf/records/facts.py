"""Reads how a trial was run from its JSON files, whether we or the reference wrote them."""

import json
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from algoperf.errors import UsageError, require_format
from algoperf.records import evals, summary
from algoperf.records.discovery import TrialLocation, printable
from algoperf.records.folders import HPARAMS_FILE
from algoperf.records.json_types import as_usable_number
from algoperf.records.origin import TrialOrigin, origin_of
from algoperf.user_files import as_number, parse_json, read_text

_MAX_SECONDS = 1e15  # A sum of larger values might overflow.


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialFacts:
    """Says how a trial was run. Any fact may be unknown, since published logs have only the CSV."""

    has_evals: bool
    harness: str | None = None
    hardware: str | None = None
    rules: str | None = None
    ruleset: str | None = None
    status: str | None = None
    metric: str | None = None
    higher_is_better: bool | None = None
    target: float | None = None
    test_target: float | None = None
    budget_sec: float | None = None  # It is external tuning's, under either ruleset.
    step_hint: float | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    accounts: dict[str, float] = field(default_factory=dict)
    goodput: dict[str, float] = field(default_factory=dict)  # Seconds by category.
    restarts: int = 0
    unofficial: list[str] = field(default_factory=list)
    flaws: list[str] = field(default_factory=list)


class TrialRecords(NamedTuple):
    """Holds all that a trial's JSON files say."""

    facts: TrialFacts
    origin: TrialOrigin
    summary: dict[str, Any]  # Those fields of summary.json that have the right type.


_ONLY_EVALS = TrialRecords(TrialFacts(has_evals=True), TrialOrigin(), {})


def read_records(place: TrialLocation, folder: str) -> TrialRecords:
    """Reads the JSON files in a trial's folder. Whatever is wrong with them becomes a flaw."""
    with os.scandir(folder) as entries:
        # A link to nothing is kept so that it gets reported. Opening a pipe would hang.
        names = sorted(e.name for e in entries if e.is_file() or not os.path.exists(e))
    if names == [evals.FILE_NAME]:
        return _ONLY_EVALS
    flaws = []

    def read_first(prefix: str) -> dict[str, Any]:
        """Returns the object in the first JSON file whose name starts so, or an empty one."""
        name = next((n for n in names if n.startswith(prefix) and n.endswith(".json")), None)
        try:
            return _read_object(os.path.join(folder, name)) if name else {}
        except UsageError as error:
            flaws.append(f"has a file that is not used: {printable(str(error))}")
            return {}

    stored_summary, meta_data, flags = (
        read_first(summary.FILE_NAME),
        read_first("meta_data_"),
        read_first("flags_"),
    )
    version = as_number(stored_summary.get("format_version")) or 0
    require_format(printable(folder), version, summary.FORMAT_VERSION)
    has_evals, is_from_this_harness = evals.FILE_NAME in names, "version.algoperf" in meta_data
    if has_evals and is_from_this_harness and not flaws:
        flaws += _gaps_in_summary(stored_summary)
    stored_summary, bad_names = summary.valid_fields(stored_summary)
    if bad_names:
        flaws.append(f"has a {summary.FILE_NAME} with an invalid {', '.join(bad_names)}")
    flaws += _contradictions(stored_summary, place, has_evals)
    hyperparameters = read_first(HPARAMS_FILE) or stored_summary.get("hyperparameters") or {}

    def setting(name: str) -> Any:
        """Returns a workload's setting from the summary, or else from the meta data."""
        return (
            meta_data.get(f"workload.{name}")
            if stored_summary.get(name) is None
            else stored_summary[name]
        )

    goodput = _or_empty(dict, stored_summary.get("goodput"))
    direction = setting("higher_is_better")
    facts = TrialFacts(
        has_evals=has_evals,
        harness=("algoperf" if stored_summary or is_from_this_harness else "reference")
        if stored_summary or meta_data
        else None,
        hardware=_hardware(meta_data),
        rules=_text(stored_summary.get("rules") or meta_data.get("rules")),
        ruleset=_text(stored_summary.get("tuning_ruleset") or flags.get("tuning_ruleset")),
        status=_text(stored_summary.get("status")),
        metric=_text(setting("target_metric_name")),
        higher_is_better=direction if isinstance(direction, bool) else None,
        target=as_usable_number(setting("validation_target_value")),
        test_target=as_usable_number(setting("test_target_value")),
        budget_sec=as_usable_number(setting("max_allowed_runtime_sec")),
        step_hint=as_usable_number(setting("step_hint")),
        hyperparameters=hyperparameters,
        accounts=_seconds(stored_summary.get("seconds")),
        goodput=_seconds(goodput.get("seconds")),
        restarts=int(as_usable_number(goodput.get("restarts")) or 0),
        unofficial=list(map(printable, stored_summary.get("unofficial", []))),
        flaws=flaws,
    )
    return TrialRecords(facts, origin_of(stored_summary, meta_data, flags), stored_summary)


def _gaps_in_summary(stored_summary: dict[str, Any]) -> list[str]:
    """Returns a flaw if a trial that algoperf ran has lost its summary, or a part of it."""
    if not stored_summary:
        return [f"has lost its {summary.FILE_NAME}, so it may be unfinished or unofficial"]
    missing = [name for name in summary.REQUIRED_KEYS if name not in stored_summary]
    return [f"has a {summary.FILE_NAME} that lacks {', '.join(missing)}"] if missing else []


def _contradictions(fields: dict[str, Any], place: TrialLocation, has_evals: bool) -> list[str]:
    """Returns a flaw for each way in which a summary does not suit the folder that it is in."""
    expected = {"trial": place.number, "workload": place.workload, "framework": place.framework}
    flaws = [
        printable(f"has the {summary.FILE_NAME} of {name} {fields[name]!s:.80}")
        for name, value in expected.items()
        if value is not None and printable(str(fields.get(name, value))) != str(value)
    ]
    # The direction is learnt in the first eval, and the best value is null if all were NaN.
    if not has_evals and fields.get("higher_is_better") is not None:
        hit_sec = fields.get("time_to_target_sec")
        hit = "" if hit_sec is None else f", though it reached its target after {hit_sec:.6g} s"
        flaws.append(f"has lost its {evals.FILE_NAME} and is left out{hit}")
    return flaws


def _read_object(path: str) -> dict[str, Any]:
    """Returns the JSON object in a file, which a person may have edited."""
    text = read_text(path, "The file")
    try:
        # The forgiving parser is slow, and only a file that was edited or is deep needs it.
        value = json.loads(text) if text.count("{") + text.count("[") < 64 else None
    except ValueError:
        value = None
    value = value or parse_json(text, path)
    if not isinstance(value, dict):
        raise UsageError(f"{path} does not hold a JSON object.")
    return value


def _or_empty(value_type: type, value: Any) -> Any:
    """Returns the value if it has this type, and otherwise the type's empty value."""
    return value if isinstance(value, value_type) else value_type()


def _seconds(value: Any) -> dict[str, float]:
    """Returns those entries of a JSON object that are valid numbers of seconds."""
    seconds = {
        printable(name): as_usable_number(sec) for name, sec in _or_empty(dict, value).items()
    }
    return {
        name: sec for name, sec in seconds.items() if sec is not None and 0 <= sec < _MAX_SECONDS
    }


def _text(value: Any) -> str | None:
    """Returns the value in printable form if it is text that is not empty, and otherwise None."""
    return printable(value) if isinstance(value, str) and value else None


def _hardware(meta_data: dict[str, Any]) -> str | None:
    """Describes in words the devices that a trial ran on, if its meta data names them."""
    device, count = meta_data.get("gpu_model_name"), meta_data.get("gpu_count")
    if "device_kind" in meta_data:  # The run may have used less than the machine had.
        device, count = meta_data["device_kind"], meta_data.get("device_count")
    if device and device != "cpu":
        return printable(f"{count} x {device}")
    cpu = _text(meta_data.get("cpu_model_name"))
    return cpu and f"CPU ({cpu})"
