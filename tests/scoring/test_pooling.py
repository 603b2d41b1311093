"""Entries whose trials do not belong together."""

import json
from pathlib import Path

import pytest

from algoperf import code_identity, scoring
from algoperf.errors import UsageError
from algoperf.records.origin import point_digests
from tests import support
from tests.scoring.logs import notes, timed
from tests.support import command, write

ALARMS = {"pooled", "same seed"}


def recorded(root, study=0, number=1, workload="ogbg", framework="_jax", flags=(), **meta_data):
    """Writes a trial with the flags and meta data that algoperf records."""
    point = meta_data.setdefault("drawn_point", {"learning_rate": number})
    usual_flags = {"workload": workload, "tuning_ruleset": "external", "num_tuning_trials": 5}
    files = {
        "meta_data_0": {"version.algoperf": "0.1.0", "rng_seed": study} | meta_data,
        "flags_0": usual_flags | dict(flags),
        "hparams": point,
    }
    timed(root / f"a/study_{study}", workload, 7, number, framework, **files)


def alarms(root):
    board = scoring.score(root)
    return ALARMS & {caveat for caveats in board.caveats.values() for caveat in caveats}


@pytest.mark.parametrize(
    ("key", "values", "subject"),
    [
        ("submission_sha256", ["1", "2"], "the submission's file"),
        ("helpers_sha256", [{"lib/util.py": "1"}, {"util.py": "2"}], "the file util.py"),
        ("train_step", [{"steps": "1"}, {"steps": "2"}], "the train step in steps"),
        ("libraries", [{"optax": "1.0"}, {"optax": "1.1"}], "the version of optax (1."),
    ],
)
@pytest.mark.parametrize("place", [{"number": 2}, {"study": 1}, {"workload": "wmt"}])
def test_other_code_anywhere_in_an_entry_is_named(tmp_path, key, values, subject, place):
    recorded(tmp_path, **{key: values[0]})
    recorded(tmp_path, study=2)  # An earlier release did not record it.
    recorded(tmp_path, **place, **{key: values[0]})
    assert not alarms(tmp_path)
    recorded(tmp_path, **place, **{key: values[1]})
    assert alarms(tmp_path) == {"pooled"}
    with pytest.raises(UsageError, match="different code") as error:
        scoring.score(tmp_path, strict=True)
    assert f"differ in {subject}" in str(error.value)


def test_equal_revisions_of_a_built_in_are_the_same_code(tmp_path):
    first, *_, last = max(json.loads(code_identity.TABLE.read_text()).values(), key=len)
    recorded(tmp_path, submission_sha256=first + "0" * 48)
    recorded(tmp_path, study=1, submission_sha256="f" * 64, built_in_identities={"f" * 64: last})
    assert not alarms(tmp_path)


def test_each_framework_and_each_users_workload_has_files_of_its_own(tmp_path):
    recorded(tmp_path, workload="fastmri", framework="_pytorch", submission_sha256="0")
    for name in ("ogbg", "wmt"):
        flags, helpers = {"workload": f"{name}/workload.py"}, {"workload.py": name}
        recorded(
            tmp_path, workload=name, flags=flags, helpers_sha256=helpers, submission_sha256="1"
        )
    assert not alarms(tmp_path)


@pytest.mark.parametrize(
    ("other_trial", "remark"),
    [
        ({"study": 1, "drawn_point": {"learning_rate": 9}}, "differ in point 1 of their search"),
        ({"number": 2, "drawn_point": {"beta": 1}}, "the names of their hyperparameters"),
        ({"number": 2, "search_points": point_digests([{"learning_rate": 9}])}, "in point 1 of"),
        ({"number": 2, "flags": {"tuning_search_space": "b.json"}}, "trial_2 ran b.json"),
        ({"number": 2, "flags": {"hparams": "{}"}}, "trial_2 ran --hparams"),
        ({"number": 2, "flags": {"skip_points": 5}}, "differ in --skip_points (0 and 5)"),
        ({"number": 2, "rng_seed": 5}, "was replaced by one with another --rng_seed"),
        ({"number": 2, "flags": {"precision": "bf16"}}, 'in --precision ("float32" and "bf16")'),
        ({"study": 1, "global_batch_size": 32}, "differ in the batch size (16 and 32)"),
    ],
)
def test_another_search_launch_or_setting_is_named(tmp_path, other_trial, remark):
    recorded(tmp_path, flags={"precision": "float32"}, global_batch_size=16)
    recorded(tmp_path, **other_trial)
    assert alarms(tmp_path) == {"pooled"}
    assert remark in notes(scoring.score(tmp_path))


def test_slices_may_each_have_a_seed_and_name_the_space_from_anywhere(tmp_path):
    for number, path in enumerate(["space.json", "/home/space.json", "./space.json"], 1):
        flags = {"hparam_start_index": number - 1, "hparam_end_index": number}
        recorded(tmp_path, 0, number, flags=flags | {"tuning_search_space": path}, rng_seed=number)
    assert not alarms(tmp_path)


@pytest.mark.slow
def test_what_overwrite_leaves_of_a_longer_search_is_named(run, tmp_path):
    def launch(rates, **flags):
        points = [support.POINT | {"learning_rate": rate} for rate in rates]
        space = write(tmp_path / "space.json", json.dumps(points))
        run(tuning_search_space=space, num_tuning_trials=len(rates), max_global_steps=1, **flags)

    launch([0.1, 0.2])
    launch([0.1, 0.2, 0.3], resume_last_run=True)
    launch([0.1, 0.2, 0.3], overwrite=True, hparam_start_index=1, hparam_end_index=2)
    assert not alarms(run.root)
    launch([0.1, 0.2, 0.3], overwrite=True)
    launch([0.4, 0.5], overwrite=True)
    assert "study/digits_pytorch/trial_3 is left over" in notes(scoring.score(run.root))
    launch([0.1, 0.2, 0.3], overwrite=True)
    launch([0.1, 0.6, 0.3], overwrite=True, hparam_start_index=1, hparam_end_index=2)
    assert "differ in point 2 of their search" in notes(scoring.score(run.root))


@pytest.mark.slow
def test_studies_with_one_seed_and_an_edited_submission_are_named(run, tmp_path):
    for study, (seed, body) in enumerate([(1, ""), (2, ""), (1, "EDITED = True")]):
        assert study < 2 or not alarms(run.root)
        path = support.submission(tmp_path / "mine.py", body)
        flags = {"tuning_ruleset": "self", "max_global_steps": 1, "rng_seed": seed}
        run(submission_path=path, experiment_name=f"a/study_{study}", **flags)
    text = notes(scoring.score(run.root))
    assert "a ran digits with one seed in study_0, study_2\n" in text
    assert "a/study_2/digits_pytorch/trial_1 differ in the submission's file\n" in text


def test_the_references_studies_with_one_seed_are_named_but_not_its_shuffled_points(tmp_path):
    for study, seed in enumerate([-5, 6, -5]):
        assert study < 2 or not alarms(tmp_path)
        files = {"meta_data_0": {"rng_seed": seed}, "hparams": {"learning_rate": study}}
        timed(tmp_path / f"a/study_{study}", "ogbg", 7, **files)
    assert alarms(tmp_path) == {"same seed"}


@pytest.mark.parametrize("is_dealt", [False, True])
def test_intervals_say_once_if_they_leave_out_the_luck_of_tuning(tmp_path, capsys, is_dealt):
    for study in range(3):
        skipped = 2 * study if is_dealt else 0
        for number in (1, 2):
            point = {"learning_rate": skipped + number}
            recorded(tmp_path, study, number, flags={"skip_points": skipped}, drawn_point=point)
    assert not alarms(tmp_path)
    assert scoring.score(tmp_path).bootstrap(10)["a"].omits_tuning is not is_dealt
    texts = ["".join(command(capsys, "report", tmp_path, "--nofigures", "--output_dir=out"))]
    texts += [command(capsys, "score", tmp_path, "--nofigures", "--json").out]
    texts += [Path("out", name).read_text() for name in ("report.html", "leaderboard.tex")]
    assert [text.count("luck of tuning") for text in texts] == [0 if is_dealt else 1] * 4
    without_intervals = command(capsys, "score", tmp_path, "--nofigures", "--replicates=0")
    assert "luck of tuning" not in "".join(without_intervals)
