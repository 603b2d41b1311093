"""Reads how a trial was run from its JSON files, whether we or the reference wrote them."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from algoperf.errors import UsageError, require_format
from algoperf.records import evals, summary
from algoperf.records.discovery import printable
from algoperf.records.folders import HPARAMS_FILE
from algoperf.user_files import as_number, parse_json, read_text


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


def read_facts(folder: str) -> TrialFacts:
    """Returns the facts in a trial's folder. A file that cannot be read becomes a flaw."""
    with os.scandir(folder) as entries:
        # A link to nothing is kept so that it gets reported. Opening a pipe would hang.
        names = sorted(e.name for e in entries if e.is_file() or not os.path.exists(e))
    if names == [evals.FILE_NAME]:
        return TrialFacts(has_evals=True)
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

    def setting(name: str) -> Any:
        """Returns a workload's setting from the summary, or else from the meta data."""
        return (
            meta_data.get(f"workload.{name}")
            if stored_summary.get(name) is None
            else stored_summary[name]
        )

    goodput = _or_empty(dict, stored_summary.get("goodput"))
    is_from_this_harness = stored_summary or "version.algoperf" in meta_data
    direction = setting("higher_is_better")
    return TrialFacts(
        has_evals=evals.FILE_NAME in names,
        harness=("algoperf" if is_from_this_harness else "reference")
        if stored_summary or meta_data
        else None,
        hardware=_hardware(meta_data),
        rules=_text(stored_summary.get("rules") or meta_data.get("rules")),
        ruleset=_text(stored_summary.get("tuning_ruleset") or flags.get("tuning_ruleset")),
        status=_text(stored_summary.get("status")),
        metric=_text(setting("target_metric_name")),
        higher_is_better=direction if isinstance(direction, bool) else None,
        target=as_number(setting("validation_target_value")),
        test_target=as_number(setting("test_target_value")),
        budget_sec=as_number(setting("max_allowed_runtime_sec")),
        step_hint=as_number(setting("step_hint")),
        hyperparameters=read_first(HPARAMS_FILE)
        or _or_empty(dict, stored_summary.get("hyperparameters")),
        accounts=_seconds(stored_summary.get("seconds")),
        goodput=_seconds(goodput.get("seconds")),
        restarts=_or_empty(int, goodput.get("restarts")),
        unofficial=[
            printable(str(reason)) for reason in _or_empty(list, stored_summary.get("unofficial"))
        ],
        flaws=flaws,
    )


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
    seconds = {printable(name): as_number(sec) for name, sec in _or_empty(dict, value).items()}
    return {name: sec for name, sec in seconds.items() if sec is not None and sec >= 0}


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
