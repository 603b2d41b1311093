"""Runs each command with --json, as briefly as it can, and lists the keys that it prints."""

import contextlib
import io
import json
import math
import re

from algoperf.cli.main import main
from tests import support
from tests.scoring import logs

# The keys of the objects at these paths are names, such as those of workloads, and not fields.
_KEYED_BY_NAME = re.compile(
    r"""(?x) (\.scores)? \. (scores
    | (study_times|times|ratios|without_each_workload|best_values|targets) (\.\*)*)
    | \. (algorithms|commands|counts|examples|hardware|jobs|presets|suites|workloads)
    | .* \. (hyperparameters|point)"""
)
_SUITE = """
    submissions = ["adamw"]
    workloads = ["digits"]
    trials = 1
    hardware = "cpu"
    flags.max_global_steps = 2
"""


def paths_in(value, path=""):
    """Yields the path of each key, as jq writes it, with * for a key that is a name."""
    if isinstance(value, list):
        for item in value:
            yield from paths_in(item, f"{path or '.'}[]")
    elif isinstance(value, dict):
        is_by_name = _KEYED_BY_NAME.fullmatch(path) and not (path == ".scores" and "rules" in value)
        for key, item in value.items():
            yield (child := f"{path}.{'*' if is_by_name else key}")
            yield from paths_in(item, child)


def shape(command, *arguments):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        main([*command.split(), *map(str, arguments), "--json"])
    return {f"json of {command}: {path}" for path in paths_in(json.loads(printed.getvalue()))}


def facts(folder):
    return shape("list") | shape("doctor")


def run(folder):
    flags = ["--framework=pytorch", "--workload=digits", "--submission_path=nadamw"]
    place = f"--experiment_dir={folder}", "--experiment_name=study"
    return shape("run", *flags, *place, "--max_global_steps=2") | shape(
        "bench step", *flags, "--steps=2"
    )


def data(folder):
    imagenet = support.write_imagenet(folder / "imagenet")
    flags = "--workload=imagenet_resnet", f"--data_dir={imagenet}"
    timing = "--seconds=1", "--global_batch_size=4", "--input_workers=0"
    return shape("data verify", *flags) | shape("bench input", *flags, *timing)


def score(folder):
    times = {"first": {"ogbg": 10, "wmt": 30}, "second": {"ogbg": 20, "wmt": 20}}
    root = logs.field(folder / "logs", times)
    for number, value in enumerate([0.1, 0.2, math.nan], 2):
        trial = root / f"first/study_0/ogbg_jax/trial_{number}"
        logs.trial(trial, [(1, value)], hparams={"learning_rate": number})
    flags = "--analysis", "--target_relaxations=all=0.1", f"--output_dir={folder / 'scores'}"
    # The keys under `relaxed` are those of the top level again.
    return {line for line in shape("score", root, *flags) if ".relaxed." not in line}


def points(folder):
    return shape("points", "adamw")


def conformance(folder):
    return shape("conformance", logs.field(folder / "logs", {"baseline": {"ogbg": 10}}))


def suite(folder):
    path, results = support.write(folder / "suite.toml", _SUITE), folder / "results"
    return {
        *shape("suite run", path, f"--experiment_dir={results}", "--dry_run"),
        *shape("suite run", path, f"--experiment_dir={results}"),
        *shape("suite status", results),
        *shape("suite cancel", results),
    }


def calibrate(folder):
    path = support.write(folder / "suite.toml", _SUITE)
    flags = "--submissions=adamw", "--trials=1", "--studies=1"
    return shape("calibrate", path, f"--experiment_dir={folder / 'results'}", *flags)


def check(folder):
    return shape("check", "nadamw", "--framework=pytorch", "--workloads=mnist")


def estimate(folder):
    return shape("estimate", "nadamw", "--framework=pytorch", "--workloads=mnist")


def selftest(folder):
    return shape("selftest", "--frameworks=pytorch", "--only=kernels")


# Each function, with the commands that it runs.
CASES = {
    facts: ("list", "doctor"),
    run: ("run", "bench step"),
    data: ("data verify", "bench input"),
    score: ("score",),
    points: ("points",),
    conformance: ("conformance",),
    suite: ("suite run", "suite status", "suite cancel"),
    calibrate: ("calibrate",),
    check: ("check",),
    estimate: ("estimate",),
    selftest: ("selftest",),
}
