"""`algoperf score`: what it prints, writes and refuses."""

import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scoring.logs import MISS, field, read_csv, trial
from tests.support import ROOT, command, write

OUT = Path("scoring_results")


@pytest.fixture
def root(tmp_path):
    times = {"a": {"ogbg": [10, 30, MISS], "wmt": 50}, "baseline": {"ogbg": 60, "fastmri": MISS}}
    return field(tmp_path / "logs", times)


def test_the_references_files_have_its_columns(root, capsys):
    printed = command(capsys, "score", root, "--workloads=wmt,ogbg,fastmri")
    assert "30 2/3" in printed.out
    assert "baseline did not run wmt" in printed.err
    assert [list(row.values()) for row in read_csv(OUT / "scores.csv")] == [
        ["a", str(2 / 3)],
        ["baseline", str(133 / 594)],
    ]
    assert (OUT / "time_to_targets.csv").read_text().splitlines() == [
        "submission,fastmri,ogbg,wmt",
        "a,,30.0,50.0",
        "baseline,inf,60.0,",
    ]
    _, profile = read_csv(OUT / "performance_profile_score.csv")
    assert (len(profile), float(profile["1.0"]), float(profile["4.0"])) == (101, 0, 1 / 3)
    assert (OUT / "performance_profile_by_score.pdf").read_bytes().startswith(b"%PDF")
    g = (30 / 60 * 50 / 16115 * 1) ** (1 / 3)
    assert float(read_csv(OUT / "speedups.csv")[0]["g"]) == pytest.approx(g)
    assert float(read_csv(OUT / "leaderboard.csv")[0]["score_low"]) == 1 / 3


def test_a_summary_keeps_the_hit_the_peak_and_the_test_split_apart(tmp_path, capsys):
    write(
        tmp_path / "a/study_1/ogbg_jax/trial_2/eval_measurements.csv",
        """\
        global_step,score,test/mean_average_precision,validation/mean_average_precision
        10,50,0.1,0.1
        20,100,0.2,0.29
        30,200,0.27,0.35
        40,220,0.4,0.3
        50,260,nan,nan
        """,
    )
    printed = command(capsys, "score", tmp_path, "--rules=0.5", "--nocompute_performance_profiles")
    assert "study_1 2 0.35 100 20 reached, then diverged at step 50" in " ".join(
        printed.out.split()
    )
    assert sorted(path.name for path in OUT.iterdir()) == ["a_summary.csv", "notes.txt"]
    (row,) = read_csv(OUT / "a_summary.csv")
    assert list(row.values()) == [
        *("0", "ogbg_jax", "trial_2"),
        *("validation/mean_average_precision", "0.28098", "True", "0.35", "200.0", "100.0"),
        *("test/mean_average_precision", "0.268729", "True", "0.4", "220.0", "200.0"),
        *("5.0", "80000", "study_1", "20.0", "reached", "50"),
    ]
    assert row["time to target on val (s)"] == "100.0"


def test_saved_results_score_the_same_without_the_logs(root, capsys):
    trial(root / "a/study_0/ogbg_jax/trial_2", [(1, math.nan)], hparams={"learning_rate": 1})
    first = command(capsys, "score", root, "--json", "--nofigures", "--save_results_to_filename=r")
    summary = (OUT / "a_summary.csv").read_text()
    shutil.rmtree(root)
    again = command(capsys, "score", "--json", "--nofigures", "--load_results_from_filename=r")
    assert json.loads(again.out) == json.loads(first.out)
    assert json.loads(first.out)["times"]["baseline"] == {"fastmri": None, "ogbg": 60}
    assert (OUT / "a_summary.csv").read_text() == summary

    write(OUT / "cut", "".join((OUT / "r").read_text().splitlines(keepends=True)[:-1]))
    assert "12 of its 13 trials" in command(capsys, "score", OUT / "cut", expect=2).err


@pytest.mark.parametrize("name", ["saved_results_1.jsonl", "experiment_1"])
def test_results_stored_in_format_1_still_open(capsys, name):
    saved = ROOT / "tests" / "formats" / name
    printed = command(capsys, "score", saved, "--by=steps", "--json", "--nofigures")
    assert json.loads(printed.out)["times"] == {"nadamw": {"digits": 100}}


class Trap:
    """Creates the folder `sprung` if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("protocol", [0, 4])
def test_a_pickle_is_never_loaded(capsys, protocol):
    Path("results.pkl").write_bytes(pickle.dumps(Trap(), protocol))
    assert "save them again" in command(capsys, "score", "--results_txt=results.pkl", expect=2).err
    assert not Path("sprung").exists()


def test_names_stay_text_in_files_and_on_the_terminal(tmp_path, capsys):
    names = ["=1+1", 'a,"b"\nc', "[red]\x1b[2J", "x" * 250, "Adam", "adam", os.fsdecode(b"\xff")]
    printed = command(capsys, "score", field(tmp_path, {name: {"ogbg": 5} for name in names}))
    assert r"[red]\x1b[2J" in printed.out
    assert "\x1b" not in printed.out + printed.err
    names_in_csv = {row["submission"] for row in read_csv(OUT / "scores.csv")}
    assert {"'=1+1", r'a,"b"\nc', r"\udcff"} <= names_in_csv
    assert len({path.name.lower() for path in OUT.glob("*_summary.csv")}) == len(names)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("", "Name the folder"),
        ("{root}x", "Did you mean"),
        ("{root} {root}", "Give one DIR"),
        (".", "holds no evals"),
        ("{root} --rules=2026", "0.5, 0.6, 1.0"),
        ("{root} --workloads=ogb", "Did you mean ogbg?"),
        ("{root} --workloads=cifar", "They have trials of fastmri, ogbg, wmt"),
        ("{root} --include_submissions=baselin", "Did you mean baseline?"),
        ("{root} --exclude_submissions=a,baseline", "nothing to score"),
        ("{root} --base=b", "There are: a, baseline"),
        ("{root} --comparison=b", "There are: a, baseline"),
        ("{root} --against=published --by=steps", "times only"),
        ("{root} --against=published --by=best", "times only"),
        ("{root} --target_relaxations=0.05", "not WORKLOAD=FRACTION"),
        ("{root} --target_relaxations=all=5%", "not WORKLOAD=FRACTION"),
        ("{root} --target_relaxations=all=nan", "not WORKLOAD=FRACTION"),
        ("{root} --target_relaxations=all=5", "For 5%, write 0.05"),
        ("{root} --target_relaxations=wmt=-0.1", "at least 0"),
        ("{root} --target_relaxations=wmt=0.1,wmt=0.2", "'wmt' twice"),
        ("{root} --target_relaxations=ogb=0.1", "Did you mean ogbg?"),
        ("{root} --target_relaxations=all=0.1 --by=best", "uses no target"),
        ("{root} --target_relaxations=all=0.1 --against=published", "official targets"),
        ("{root} --against=published --rules=1.0", "under rules 0.5"),
        ("{root} --replicates=10000000", "1,000,000"),
        ("{root} --strict", "Complete them, or drop --strict"),
        ("{root} --output_dir=/dev/null/out", "--output_dir"),
    ],
)
def test_a_mistake_gets_its_fix_and_nothing_is_written(root, capsys, arguments, advice):
    assert advice in command(capsys, "score", *arguments.format(root=root).split(), expect=2).err
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("targets", "advice"),
    [
        ([], '"workloads"'),
        ({"workloads": {}, "base_workload": []}, "'base_workload'"),
        ({"workloads": {}}, "no base workload"),
        ({"workloads": {"ogbg": {"validation_target_value": 1}}}, "target_metric_name"),
        (
            {"workloads": {"x": {"target_metric_name": "f1", "validation_target_value": 1}}},
            "higher",
        ),
        ({"workloads": {}, "base_workloads": ["toy"]}, "base_workloads must be"),
        ({"workloads": {}, "base_workloads": ["ogbg"], "held_out_workloads": ["wmt"]}, "<base>_"),
    ],
)
def test_a_bad_targets_file_is_explained(root, capsys, targets, advice):
    path = write(Path("targets.json"), json.dumps(targets))
    assert advice in command(capsys, "score", root, "--workload_targets", path, expect=2).err


@pytest.mark.parametrize(
    "script", [["-m", "scoring.score_submissions"], ["scoring/compute_speedups.py"]]
)
@pytest.mark.slow
def test_the_references_scripts_run_and_import_no_framework(root, tmp_path, script):
    flags = ["--submission_directory", root, "--output_dir", tmp_path / "out", "--comparison", "a"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *script, *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "a against baseline" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported
    assert imported.isdisjoint({"torch", "jax", "tensorflow", "pandas"})
