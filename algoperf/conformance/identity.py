"""Works out from a trial's records which published runs it should resemble, if any."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import algorithms, code_identity, rules
from algoperf.conformance import bands
from algoperf.records.discovery import TrialLocation, printable
from algoperf.records.facts import TrialFacts, TrialRecords
from algoperf.user_files import read_json

_SELF_TUNING_POINT = 5
_BASELINE_FOLDER = re.compile(r"(?i)(.*/)?((prize_qualification_)?baseline|nadamw)(_jax|_pytorch)?")
_BASELINE_FILE = re.compile(r"^nadamw$|nadamw_full_budget\.py$")
# The reasons under `unofficial` that mean another data set or model. The others concern the clock.
_OTHER_TASK = re.compile(
    r"the (data is fake|(train|validation) split has|images are|tokenizer has|workload is)"
    r"|there are labels for"
)
_OVERRIDES = "--workload_config sets "
# These settings of a workload decide when a trial is evaluated or ends, and not what it learns.
_HARMLESS_SETTINGS = {
    *("max_allowed_runtime_sec", "eval_period_time_sec", "eval_batch_size"),
    *("validation_target_value", "test_target_value", "num_test_examples"),
    *("num_eval_train_examples", "step_hint"),  # The step hint chooses the bands.
}

_IMAGENET = ("imagenet_resnet", "imagenet_vit")
_SEQUENCE_MODELS = ("librispeech_conformer", "librispeech_deepspeech", "wmt")


class NotComparableError(Exception):
    """Says, in a sentence, why no published run is of the same experiment as a trial."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Says which experiment a trial is, and what had to be assumed to say so."""

    workload: str
    point: int
    versions: list[str]  # The versions of the rules that have the trial's learning-rate schedule.
    assumptions: list[str]
    differences: list[str]  # The ways in which even a correct set-up is not the published one.


def identify(
    place: TrialLocation, folder: str, records: TrialRecords, assume_baseline: bool
) -> Identity:
    """Returns which experiment a trial is, or raises NotComparableError."""
    workload = records.summary.get("workload", place.workload)
    if workload not in rules.load("0.6").base_workloads:
        raise NotComparableError("No curves of the baseline are published for this workload.")
    for flaw in records.facts.flaws:
        if flaw.startswith(("has a file that is not used", "has lost its summary")):
            raise NotComparableError(f"The trial {flaw.rstrip('.')}.")
    flags_file = Path(folder, "flags_0.json")
    flags = read_json(flags_file, "The file") if flags_file.is_file() else {}
    _require_same_task(records)
    if (flag := flags.get("workload", workload)) != workload:
        name = printable(f"{flag!s:.80}")
        raise NotComparableError(f"flags_0.json says that the workload is {name}, not {workload}.")
    assumptions: list[str] = []
    point = _point(place, records, assumptions)
    _require_batch_size(workload, records, assumptions)
    versions = _versions(workload, records, assumptions)
    if not assume_baseline:
        _require_baseline(place, flags, records)
    is_pytorch = records.summary.get("framework", place.framework) == "pytorch"
    if is_pytorch:
        assumptions.append("The bands are from JAX. How often PyTorch leaves them is unmeasured.")
    return Identity(
        workload=workload,
        point=point,
        versions=versions,
        assumptions=assumptions,
        differences=_known_differences(workload, point, is_pytorch, records.facts),
    )


def _known_differences(workload: str, point: int, is_pytorch: bool, facts: TrialFacts) -> list[str]:
    """Returns what sets the trial apart from the published runs by design, each as a clause."""
    is_from_algoperf = facts.harness == "algoperf"
    differences = {
        "its images are cropped and augmented as in the reference's PyTorch code": (
            workload in _IMAGENET and (is_pytorch or is_from_algoperf)
        ),
        "PyTorch initialises this model differently": (
            workload in (*_SEQUENCE_MODELS, "fastmri") and is_pytorch
        ),
        "PyTorch trains wmt without dropout after the first eval": (
            workload == "wmt" and is_pytorch and bands.load().points[point - 1]["dropout_rate"] > 0
        ),
        "the published runs may have had the extra dropout of rules 0.5": (
            workload in _SEQUENCE_MODELS and is_from_algoperf and facts.rules != "0.5"
        ),
    }
    return [difference for difference, applies in differences.items() if applies]


def _require_baseline(place: TrialLocation, flags: dict[str, Any], records: TrialRecords) -> None:
    """Judges the algorithm by the best record that there is: its code, its file, or its folder."""
    origin, facts = records.origin, records.facts
    if origin.submission_sha256:
        identity = code_identity.file_identity(origin.submission_sha256, origin.built_in_identities)
        is_baseline = identity in _baseline_identities()
    elif "submission_path" in flags:
        is_baseline = bool(_BASELINE_FILE.search(str(flags["submission_path"])))
    else:
        # Any hyperparameters are the baseline's by now, which no other algorithm has by chance.
        is_baseline = bool(facts.hyperparameters or _BASELINE_FOLDER.fullmatch(place.submission))
    if not is_baseline:
        raise NotComparableError(
            "Nothing shows that the algorithm is the NAdamW baseline. If it is, or is a copy that "
            "should train alike, pass --assume_baseline."
        )


def _baseline_identities() -> set[str]:
    baseline = algorithms.BUILT_IN["nadamw"]
    return {
        code_identity.file_identity(code_identity.code_hash(path), {})
        for ruleset in ("external", "self")
        for path in (baseline.submission_path(ruleset, name) for name in ("jax", "pytorch"))
    }


def _require_same_task(records: TrialRecords) -> None:
    for reason in records.facts.unofficial:
        is_different = bool(_OTHER_TASK.match(reason))
        if reason.startswith(_OVERRIDES):
            names = re.findall(r"(?:^|, )([A-Za-z_][\w.]*)", reason.removeprefix(_OVERRIDES))
            is_different = not _HARMLESS_SETTINGS.issuperset(names)
        if is_different:
            raise NotComparableError(f"The data or the model is not the benchmark's: {reason}.")


def _require_batch_size(workload: str, records: TrialRecords, assumptions: list[str]) -> None:
    expected = bands.load().batch_sizes[workload]
    batch_size = records.origin.settings.get("the batch size")
    if batch_size is None:
        assumptions.append("The batch size is not recorded, and is taken to be the baseline's.")
    elif batch_size != str(expected):
        raise NotComparableError(f"The batch size is {batch_size:.20}, not {expected}.")


def _point(place: TrialLocation, records: TrialRecords, assumptions: list[str]) -> int:
    """Returns the number of the trial's point in the baseline's list."""
    points, facts = bands.load().points, records.facts
    if facts.hyperparameters:
        for number, point in enumerate(points, 1):
            if _is_same_point(facts.hyperparameters, point):
                return number
        raise NotComparableError("The hyperparameters are none of the baseline's five points.")
    if (facts.ruleset or place.ruleset) == "self":
        return _SELF_TUNING_POINT
    if facts.harness == "algoperf" or not 1 <= place.number <= len(points):
        raise NotComparableError("The hyperparameters are not recorded.")
    assumptions.append("There is no hparams.json, so the point is taken from the trial's number.")
    return place.number


def _is_same_point(hyperparameters: dict[str, Any], point: dict[str, float]) -> bool:
    """Returns whether the values are those of the point, perhaps rounded to five digits."""
    return hyperparameters.keys() == point.keys() and all(
        isinstance(value, int | float)
        and abs(value) < 1
        and math.isclose(value, point[name], rel_tol=1e-4)
        for name, value in hyperparameters.items()
    )


def _versions(workload: str, records: TrialRecords, assumptions: list[str]) -> list[str]:
    """Returns the versions whose step hint, and so whose schedule, the trial may have had."""
    hints = {name: rules.load(name).workloads[workload]["step_hint"] for name in rules.VERSIONS}
    hint = records.facts.step_hint or hints.get(records.facts.rules or "")
    if hint is None:
        assumptions.append("The rules' version is not recorded, so the closer bands are used.")
        return list(hints)
    if hint not in hints.values():
        raise NotComparableError(f"The step hint is {hint:,.0f}, which gives another schedule.")
    return [name for name in hints if hints[name] == hint]
