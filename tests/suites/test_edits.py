"""Files that are edited while a suite runs never get into its results."""

from dataclasses import replace

import pytest

from algoperf.errors import UsageError
from algoperf.suites.plan import plan_jobs
from algoperf.suites.preflight import require_same_launch
from algoperf.suites.state import JobRecord
from algoperf.suites.suite import load_suite
from tests import support
from tests.runner.resume.test_buckets import bucket, store  # noqa: F401
from tests.suites.common import TRIALS

SHORT = "--max_global_steps=2"


def run_job(capsys, flags, expect):
    arguments = (f"--{name}={value}" for name, value in flags.items())
    return support.command(capsys, "run", *arguments, expect=expect).err


def prepend(path, text):
    path.write_text(f"{text}\n{path.read_text()}")


@pytest.mark.parametrize(
    ("file", "subject"),
    [
        ("sgd/submission.py", "submission.py, or a file that it imports"),
        ("sgd/schedule.py", "submission.py, or a file that it imports"),
        ("task/mine.py", "The workload"),
        ("task/layers.py", "The workload"),
        ("sgd/tuning_search_space.json", "The search space"),
    ],
)
def test_a_job_that_starts_after_an_edit_refuses_to_run(bench, capsys, file, subject):
    prepend(bench.submission, "import schedule")
    support.write(bench.file("schedule.py"), "RATE = 0.01")
    support.write(bench.folder / "task/layers.py", "RATE = 0.01")
    workload = support.write(bench.folder / "task/mine.py", "import layers")
    flags, *_ = bench.flags(f"--workloads={workload}").values()
    path = bench.folder / file
    path.write_text(path.read_text().replace("0.01", "0.04") + "\n")
    refusal = run_job(capsys, flags, expect=2)
    assert subject in refusal
    assert "is not as it was when the suite started" in refusal
    assert not bench.root.exists()


def test_a_comment_in_the_search_space_and_an_unused_file_are_no_edit(bench):
    commands = bench.commands()
    prepend(bench.file("tuning_search_space.json"), "// Three rates.")
    support.write(bench.file("plots.py"), "import matplotlib")
    assert bench.commands() == commands


@pytest.mark.slow
def test_an_edit_while_a_job_loads_is_noticed(bench, capsys):
    prepend(bench.submission, "with open(__file__, 'a') as file: file.write('# edited')")
    assert "is not as it was" in run_job(capsys, bench.flags()[TRIALS[0]], expect=2)
    assert not list(bench.root.rglob("*.json"))


@pytest.mark.slow
def test_a_helper_that_only_an_import_finds_is_held_to_the_other_trials(bench, capsys, monkeypatch):
    helper = support.write(bench.folder / "library/distant.py", "SCALE = 1")
    monkeypatch.syspath_prepend(helper.parent)
    prepend(bench.submission, "import distant")
    more = SHORT, "--trials=1", "--fake_data"
    first, on_other_workload = bench.flags(*more, "--workloads=digits,mnist").values()
    run_job(capsys, first, expect=0)
    support.write(helper, "SCALE = 2")
    assert "distant.py was different" in run_job(capsys, on_other_workload, expect=2)
    assert "distant.py was different" in bench.run(*more, "--workloads=mnist", expect=2).err


@pytest.mark.full
def test_the_other_trials_are_also_found_in_a_bucket(bench, capsys, bucket):  # noqa: F811
    bench.root = bucket.url
    first, *_ = bench.flags(SHORT).values()
    run_job(capsys, first, expect=0)
    prepend(bench.submission, "# edited")
    _, second, _ = bench.flags(SHORT).values()
    assert "the submission's file was different" in run_job(capsys, second, expect=2)


@pytest.mark.slow
def test_a_suite_stops_at_the_first_job_after_an_edit_and_goes_on_once_it_is_undone(bench):
    editor = """
        def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
            if (edit := pathlib.Path(__file__).with_name("edit")).exists():
                edit.replace(__file__)
            return optimizer_state, current_param_container, model_state
    """
    source = bench.submission.read_text() + support.write(bench.file("edit"), editor).read_text()
    bench.submission.write_text(source)
    bench.file("edit").write_text(source.replace("0.9", "0.8"))
    assert "is not as it was" in bench.run(SHORT, "--parallel=1", expect=2).err
    assert bench.states() == ["done", "stopped", "waiting"]
    assert not (bench.root / TRIALS[1]).exists()
    bench.submission.write_text(source)
    assert list(bench.commands(SHORT)) == TRIALS[1:]


def test_a_waiting_job_is_held_to_its_hash_unless_an_earlier_release_submitted_it(bench):
    job, *_ = plan_jobs(load_suite(str(bench.path), {}, {}), bench.root)
    record = JobRecord(flags=dict(job.flags), command="", setup={})
    old_flags = {name: value for name, value in job.flags.items() if name != "source_hash"}
    require_same_launch(job, replace(record, flags=old_flags), record)
    with pytest.raises(UsageError, match="has changed since that job was submitted"):
        require_same_launch(job, replace(record, flags=old_flags | {"source_hash": "0"}), record)
