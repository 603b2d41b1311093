"""Trials whose files were cut, edited or mixed up, and sound trials that must raise no alarm."""

import json
import re
import shutil
from pathlib import Path

import pytest

from algoperf import scoring
from algoperf.cli.main import main
from algoperf.errors import UsageError
from algoperf.records import evals
from algoperf.records.summary import read_summary
from tests import support
from tests.scoring.logs import MISS, field, notes, timed, trial
from tests.support import ROOT, command, write

CSV = "eval_measurements.csv"
TRIAL = "a/study_0/digits_pytorch/trial_1"
ALARMS = {"damaged", "unfinished", "pooled", "same seed"}


@pytest.fixture(scope="module")
def sound_logs(tmp_path_factory):
    """Three self-tuning studies, each with evals at steps 1, 20, ..., 100 and a hit before 100."""
    root = tmp_path_factory.mktemp("sound")
    for study in range(3):
        arguments = support.Runner(root, None).arguments(
            experiment_name=f"a/study_{study}",
            rng_seed=study,
            tuning_ruleset="self",
            workload_config={"validation_target_value": 0.5},
            max_global_steps=100,
            eval_every_steps=20,
            save_checkpoints=False,
        )
        assert main(["run", *arguments]) == 0
    return root / "experiments"


@pytest.fixture
def root(sound_logs, tmp_path):
    return shutil.copytree(sound_logs, tmp_path / "logs")


def change_lines(change):
    def damage(folder):
        lines = (folder / CSV).read_text().splitlines(keepends=True)
        (folder / CSV).write_text("".join(change(lines)))

    return damage


def change_cell(row, column, text):
    def change(lines):
        cells = lines[row].split(",")
        cells[lines[0].split(",").index(column)] = text
        return [*lines[:row], ",".join(cells), *lines[row + 1 :]]

    return change_lines(change)


def change_summary(**fields):
    def damage(folder):
        path = folder / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return damage


def copy_from_another_study(name):
    return lambda folder: shutil.copy(Path(str(folder).replace("study_0", "study_1"), name), folder)


# The summary alone reveals these.
DAMAGE = {
    "cut before the hit": (change_lines(lambda lines: lines[:2]), "has no such eval"),
    "cut after the hit": (change_lines(lambda lines: lines[:-1]), "is at step 80"),
    "half a row": (change_lines(lambda lines: [*lines[:-1], lines[-1][:60]]), "1 cut or ragged"),
    "only the header": (change_lines(lambda lines: lines[:1]), "has no eval"),
    "empty": (change_lines(lambda lines: []), "has no such eval"),
    "no file": (lambda folder: (folder / CSV).unlink(), f"has lost its {CSV}"),
    "false hit": (change_cell(1, "validation/accuracy", "0.51"), "first hit its target at step 1"),
    "better best": (change_cell(6, "validation/accuracy", "0.9999"), "but of 0.9999 in"),
    "other evals": (copy_from_another_study(CSV), "has no such eval"),
    "other summary": (copy_from_another_study("summary.json"), "has no such eval"),
    "other number": (change_summary(trial=2), "has the summary.json of trial 2"),
    "no summary": (lambda folder: (folder / "summary.json").unlink(), "lost its summary.json"),
    "wrong type": (change_summary(unofficial="no"), "with an invalid unofficial"),
    "failed": (change_summary(status="failed"), "has the status 'failed'"),
    "running": (change_summary(status="running"), "has the status 'running'"),
    "interrupted": (change_summary(status="interrupted"), "has the status 'interrupted'"),
}
# These take the copy of the evals in measurements.csv.
SUBTLE_DAMAGE = {
    "no first row": (change_lines(lambda lines: lines[:1] + lines[2:]), "lacks 1 of the evals"),
    "no middle row": (change_lines(lambda lines: lines[:5] + lines[6:]), "the first at step 80"),
    "other time": (change_cell(1, "score", "1e-5"), "differs in 1 of the evals"),
    "other value": (change_cell(1, "validation/accuracy", "0.001"), "differs in 1 of the evals"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*DAMAGE, *SUBTLE_DAMAGE])
def test_damage_is_named_marks_the_entry_and_fails_strict(root, kind):
    damage, remark = (DAMAGE | SUBTLE_DAMAGE)[kind]
    damage(root / TRIAL)
    if kind in DAMAGE:
        (root / TRIAL / "measurements.csv").unlink()
    board = scoring.score(root)
    assert any(TRIAL in line and remark in line for line in notes(board).splitlines())
    assert ("unfinished" if "status" in remark else "damaged") in board.caveats["a"]
    with pytest.raises(UsageError, match=f"(?s)--strict.*{remark}"):
        scoring.score(root, strict=True)


@pytest.mark.slow
def test_sound_logs_pass_strict_even_after_a_spreadsheet_has_saved_them(root):
    times = scoring.score(root, strict=True).study_times["a"]["digits"]
    assert times["study_0"] == read_summary(root / TRIAL).time_to_target_sec
    header, *rows = (line.split(",") for line in (root / TRIAL / CSV).read_text().splitlines())
    rows = [[f"{float(cell):.9g}".replace(".", ",") for cell in row] for row in rows]
    (root / TRIAL / CSV).write_text("\r\n".join(map(";".join, [header, *rows])))
    saved_times = scoring.score(root, strict=True).study_times["a"]["digits"]
    assert saved_times == pytest.approx(times)


@pytest.mark.slow
def test_saved_results_remember_the_damage(root, capsys):
    change_lines(lambda lines: lines[:2])(root / TRIAL)
    command(capsys, "score", root, "--nofigures", "--save_results_to_filename=r")
    assert "has no such eval" in notes(scoring.score("scoring_results/r"))


@pytest.mark.slow
def test_a_workload_that_lost_all_its_evals_is_not_dropped_in_silence(root):
    for path in root.rglob(CSV):
        path.unlink()
    with pytest.raises(UsageError, match=f"{TRIAL} has lost its {CSV}"):
        scoring.score(root)
    timed(root / "a/study_0", "mnist", 5)
    assert f"{TRIAL} has lost its {CSV}" in notes(scoring.score(root))


@pytest.mark.slow
def test_trials_that_ended_in_any_honest_way_raise_no_alarm(run, tmp_path):
    update = "for p in current_param_container.parameters(): p.data.fill_(float('nan'))"
    diverging = support.submission(tmp_path / "nan.py", update=update)
    stopping = support.submission(
        tmp_path / "stop.py", update="if global_step == 1: raise spec.TrainingCompleteError"
    )
    logging = support.submission(
        tmp_path / "log.py",
        update="""\
            row = dict(eval_results[-1][1]) if eval_results else {}
            row["x"] = [0.123456789] * 20_000 if global_step == 2 else 0
            workload.metrics_logger.append_scalar_metrics(row, global_step + 7, is_eval=True)""",
    )
    easy = {"validation_target_value": 0.2, "test_target_value": 0.2}
    launches = {
        "reopened": {"max_global_steps": 2},
        "skipped": {"skip_evals": True},
        "diverged": {"submission_path": diverging, "stop_on_divergence": True},
        "all_nan": {"submission_path": diverging},
        "stopped": {"submission_path": stopping},
        "logs_its_evals": {"submission_path": logging, "save_checkpoints": False},
        "reached": {"workload_config": easy, "max_global_steps": 200, "eval_every_steps": 10},
        "spent": {"workload_config": {"max_allowed_runtime_sec": 0.05}, "max_global_steps": None},
    }
    for name, flags in launches.items():
        run(experiment_name=name, tuning_ruleset="self", **flags)
    run(experiment_name="reopened", tuning_ruleset="self", max_global_steps=4, resume_last_run=True)
    caveats = scoring.score(run.root).caveats
    assert caveats.keys() == launches.keys()
    assert [entry for entry in launches if ALARMS & {*caveats[entry]}] == []


@pytest.mark.parametrize("name", ["trials_1", "experiment_1"])
def test_the_finished_trials_of_earlier_releases_raise_no_alarm(name):
    (caveats,) = scoring.score(ROOT / "tests/formats" / name).caveats.values()
    assert ALARMS.isdisjoint(caveats)


def test_a_last_row_of_the_references_that_is_cut_anywhere_is_noticed(tmp_path):
    folder = trial(tmp_path / "a/ogbg_jax/trial_1", [(1.5, 0.125), (9.25, 0.25)])
    whole = (folder / CSV).read_text()
    for length in range(whole.rindex("\n", 0, -1) + 2, len(whole) - 1):
        (folder / CSV).write_text(whole[:length])
        assert evals.read_curve(str(folder), "mean_average_precision").flaws, whole[:length]


def test_a_cell_with_a_long_array_is_read(tmp_path):
    array = str([0.1234567890123456] * 8000)
    write(tmp_path / CSV, f'global_step,score,x,validation/loss\n1,2.5,"{array}",0.5\n')
    curve = evals.read_curve(str(tmp_path), "loss")
    assert (curve.seconds.tolist(), curve.validation.tolist(), curve.flaws) == ([2.5], [0.5], [])


@pytest.mark.parametrize(
    ("folder", "remark"),
    [
        (".hidden/study_0/ogbg_jax/trial_1", ".hidden has trials, but is hidden"),
        ("a/.study_1/ogbg_jax/trial_1", "a/.study_1 has trials, but is hidden"),
        ("b/ogbg/run_1", f"b/ogbg/run_1 has an {CSV}, but is not named trial_<number>"),
    ],
)
def test_trials_that_are_passed_over_are_named(tmp_path, folder, remark):
    trial(tmp_path / folder, [(1, 1.0)])
    with pytest.raises(UsageError, match=remark):
        scoring.score(tmp_path)
    timed(tmp_path / "a/study_0", "ogbg", 7)
    write(tmp_path / ".git/objects/00", "")
    board = scoring.score(tmp_path)
    assert board.times == {"a": {"ogbg": 7}}
    (detail,) = board.notes[0].details
    assert detail.startswith(remark)


def test_an_experiment_that_is_named_like_a_trial_is_scored(tmp_path):
    field(tmp_path, {"trial_1": {"ogbg": 7}, "b": {"ogbg": MISS}})
    assert scoring.score(tmp_path).times == {"trial_1": {"ogbg": 7}, "b": {"ogbg": MISS}}


WRONG_VALUES = [10**400, "text", [{}], {"update": "text"}, {"seconds": 10**400}, True, None, 1e308]


def wrong_copies(record):
    return ((key, record | {key: value}) for key in record for value in WRONG_VALUES)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("global_step", "4"),
        ("global_step", 10**400),
        ("seconds", {}),
        ("status", "done"),
        ("goodput", {"restarts": 1}),
        ("unofficial", None),
        ("format_version", "one"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_summary_with_a_wrong_type_is_refused_by_name(tmp_path, key, value):
    folder = shutil.copytree(ROOT / "tests/formats/trials_1/digits_pytorch/trial_1", tmp_path / "t")
    assert read_summary(folder).global_step == 4
    change_summary(**{key: value})(folder)
    with pytest.raises(UsageError, match=f"summary.json is damaged .{key} cannot be"):
        read_summary(folder)


@pytest.mark.full
@pytest.mark.parametrize("name", ["summary.json", "meta_data_0.json", "flags_0.json"])
def test_no_wrong_value_in_a_trials_records_gives_a_traceback(root, name):
    path = root / TRIAL / name
    for key, record in wrong_copies(json.loads(path.read_text())):
        path.write_text(json.dumps(record))
        try:
            board = scoring.score(root)
        except UsageError:
            continue
        assert board.entries[0].startswith("a"), key


@pytest.mark.parametrize("part", ["place", "facts", "curve"])
def test_a_saved_file_with_a_wrong_type_is_refused(part):
    header, line = (ROOT / "tests/formats/saved_results_1.jsonl").read_text().splitlines()
    fields = json.loads(line)
    for key in fields[part]:
        wrong_line = json.dumps(fields | {part: fields[part] | {key: [10**400]}})
        with pytest.raises(UsageError, match="save them again"):
            scoring.score(write(Path("saved"), f"{header}\n{wrong_line}\n"))


def test_numbers_of_hundreds_of_digits_get_a_message(tmp_path, capsys):
    huge = 10**400
    meta_data = {"workload.max_allowed_runtime_sec": huge, "workload.validation_target_value": huge}
    summary = {"seconds": {"update": huge}, "time_to_target_sec": huge}
    timed(tmp_path / "a/study_0", "ogbg", 7, meta_data_0=meta_data, summary=summary)
    trial(tmp_path / "a/study_1/ogbg_jax/trial_1", [(10**300, 1.0), (huge, 1.0)])
    printed = command(capsys, "report", tmp_path, "--nofigures")
    assert "invalid time_to_target_sec, seconds" in printed.err
    assert "has 2 row(s) with no time or step" in printed.err
    assert "replicates" in command(capsys, "score", tmp_path, f"--replicates={huge}", expect=2).err
    ogbg = {"target_metric_name": "loss", "validation_target_value": huge}
    targets = write(Path("targets.json"), json.dumps({"workloads": {"ogbg": ogbg}}))
    printed = command(capsys, "score", tmp_path, "--workload_targets", targets, expect=2)
    assert re.search("--workload_targets targets.json.* a number", printed.err)
