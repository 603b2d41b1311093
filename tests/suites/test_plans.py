"""From a file and a command line to each job's command."""

import itertools
import json
import shlex
import subprocess

import pytest

from algoperf import halton
from algoperf.cli.flags import parse
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_search
from algoperf.suites import built_in
from tests import support
from tests.suites.common import SUITE, TRIALS

YAML = """
    submissions: [sgd/submission.py]
    workloads:
      digits:
    trials: 3
    hardware: cpu
    flags:
      max_global_steps: 300
      eval_every_steps: "100"
      checkpoint_every_steps: 20
      save_intermediate_checkpoints: False
      stop_at_target: false
      workload_config: {max_allowed_runtime_sec: 600}
"""


def use(bench, text, name="other.yaml"):
    bench.path = support.write(bench.folder / name, text)


def test_yaml_gives_the_jobs_that_toml_gives_however_it_was_saved(bench):
    expected = bench.commands()
    assert list(expected) == TRIALS
    assert not bench.root.exists()
    for text, name in ((YAML, "a.yml"), (YAML, "no_suffix"), (SUITE, "suite.txt")):
        use(bench, text, name)
        assert bench.commands() == expected
        bench.path.write_bytes(bench.path.read_text().replace("\n", "\r\n").encode("utf-16"))
        assert bench.commands() == expected


def test_the_command_line_beats_an_entry_which_beats_the_suite_which_beats_the_default(bench):
    use(
        bench,
        """
        submissions: [nadamw]
        workloads:
          - digits
          - {name: mnist, flags: {max_global_steps: 7, workload_config: {step_hint: 5}}}
        hardware: v4-8
        frameworks: jax
        flags: {max_global_steps: 50, save_checkpoints: false, workload_config: tiny}
        """,
    )
    digits, mnist = bench.flags().values()
    assert (digits["max_global_steps"], mnist["max_global_steps"]) == ("50", "7")
    assert (digits["save_checkpoints"], digits["preset"]) == ("false", "tpuv4")
    assert "precision" not in digits
    more = "--max_global_steps=3", "--save_checkpoints", '--workload_config={"tiny": false}'
    digits, mnist = bench.flags(*more).values()
    assert (digits["max_global_steps"], mnist["max_global_steps"]) == ("3", "3")
    assert digits["save_checkpoints"] == "true"
    assert json.loads(mnist["workload_config"]) == {"step_hint": 5, "tiny": False}
    assert len(bench.flags("--studies=2", "--workloads=mnist", "--trials=3")) == 6


def test_seeds_differ_by_study_and_workload_and_stay_when_the_suite_grows(bench):
    def seeds(*more):
        return {name: flags["rng_seed"] for name, flags in bench.flags("--trials=1", *more).items()}

    grown = seeds("--studies=2", "--workloads=mnist,digits", "--submissions=nadamw,sgd")
    assert (len(grown), len(set(grown.values()))) == (8, 4)
    assert seeds().items() <= grown.items()
    assert seeds("--seed=1") != seeds()


RANGES = {"rate": {"min": 0.001, "max": 0.1, "scaling": "log"}}


def rates(bench, *more):
    """Returns the rate that `algoperf run` would draw for each job's command, by the job's name."""
    commands = {
        name: [f"--{k}={v}" for k, v in f.items()] for name, f in bench.flags(*more).items()
    }
    searches = {name: read_search(parse(Settings, words)) for name, words in commands.items()}
    return {name: search.points(0)[0].values["rate"] for name, search in searches.items()}


def test_studies_share_the_points_of_ranges_unless_those_are_dealt(bench):
    support.write(bench.file("tuning_search_space.json"), json.dumps(RANGES))
    drawn = [point.rate for point in halton.generate_search(RANGES, 15)]
    size = "--studies=3", "--trials=5"
    same, dealt = rates(bench, *size), rates(bench, *size, "--points=dealt")
    assert (list(same.values()), list(dealt.values())) == (drawn[:5] * 3, drawn)
    assert list(dealt) == list(same)
    assert "leave out the luck of tuning" in " ".join(bench.run("--dry_run", *size).out.split())

    bench.path.write_text('points = "dealt"\n' + bench.path.read_text())
    assert rates(bench, "--studies=2", "--trials=5").items() < dealt.items()
    printed = " ".join(bench.run("--dry_run", *size).out.split())
    assert "draws 15 points from its ranges, and deals 5 to each study" in printed


def test_a_list_of_points_is_not_dealt(bench):
    more = "--studies=2", "--trials=2", "--points=dealt"
    assert list(rates(bench, *more).values()) == [0.01, 0.02] * 2
    assert "they come from a list" in " ".join(bench.run("--dry_run", *more).out.split())


@pytest.mark.slow
def test_dealt_trials_resume_and_do_not_mix_with_others(bench):
    support.write(bench.file("tuning_search_space.json"), json.dumps(RANGES))
    more = "--studies=2", "--trials=2", "--points=dealt"
    bench.run_by_hand(*more, "--max_global_steps=2")
    bench.run_by_hand(*more, "--max_global_steps=4")
    summaries = [bench.summary(path.parent) for path in sorted(bench.root.rglob("summary.json"))]
    assert [(s["trial"], s["goodput"]["restarts"]) for s in summaries] == [(1, 1), (2, 1)] * 2
    assert [s["hyperparameters"] for s in summaries] == [
        point._asdict() for point in halton.generate_search(RANGES, 4)
    ]
    assert len({summary["seed"] for summary in summaries}) == 4
    assert not bench.commands(*more, "--max_global_steps=4")
    assert "the hyperparameter rate was" in bench.run(*more, "--points=same", expect=2).err


def test_a_file_runs_only_in_its_framework_and_xla_has_its_own_folder(bench):
    flags = bench.flags("--trials=1", "--frameworks=jax,pytorch,xla_spatial")
    assert [name.split("/")[0] for name in flags] == ["sgd", "sgd_xla_spatial"]
    assert [job_flags.get("spmd_sharding") for job_flags in flags.values()] == [None, "spatial"]


@pytest.mark.parametrize(
    ("name", "jobs", "hours"),
    [
        ("official_1.0_external", 9 * 3 * 5, 15 * 265_883 / 3600),
        ("official_0.6_self", 8 * 3, 3 * 1.5 * 305_827 / 3600),
        ("official_0.5_external", 14 * 5 * 5, 25 * (340_292 + 207_266) / 3600),
        ("qualification_0.6_external", 3 * 5, 5 * 63_050 / 3600),
        ("convergence", 1, 49_918 / 3600),
    ],
)
@pytest.mark.slow
def test_a_built_in_suite_has_the_rules_jobs_and_hours(bench, name, jobs, hours):
    bench.path = name
    plan = json.loads(bench.run("--dry_run", "--json").out)
    assert (plan["jobs"], plan["budget_hours"]) == (jobs, pytest.approx(hours))
    assert f"machine hours: {hours:,.2f}" in bench.run("--dry_run").out


def test_the_screening_jobs_come_first_and_then_the_cheapest_workloads(bench):
    bench.path = "screening"
    screening = bench.commands("--trials=1")
    bench.path = "official"
    official = bench.commands("--trials=1")
    assert list(official.items())[:3] == list(screening.items())
    studies, workloads = zip(*(name.split("/")[1:3] for name in list(official)[3:]), strict=True)
    assert studies[:5] == ("study_0", "study_1", "study_2", "study_1", "study_2")
    assert [name.removesuffix("_pytorch") for name, _ in itertools.groupby(workloads)] == [
        *("fastmri", "criteo1tb", "ogbg", "wmt", "finewebedu_lm", "librispeech_deepspeech"),
        *("librispeech_conformer", "imagenet_resnet", "imagenet_vit"),
    ]


@pytest.mark.full
@pytest.mark.parametrize("name", built_in.suites())
def test_every_built_in_suite_can_be_planned(bench, name):
    bench.path = name
    assert bench.commands("--studies=1", "--trials=1")


def test_a_job_has_the_gpus_of_its_slot_and_a_rank_for_each(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    words = shlex.split(bench.commands("--hardware=gpu", "--gpus=2")[TRIALS[0]])
    assert {"CUDA_VISIBLE_DEVICES=4,5", "--nproc-per-node=2"} <= set(words)
    assert "needs 1 core(s) and 8 GPU(s)" in bench.run("--gpus=8", "--cores=1", expect=2).err


def test_a_users_text_stays_text_in_a_printed_command(bench):
    text = "a b'c\"$(touch x);`touch x`\n"
    command = bench.commands(f"--data_dir={text}", "--python=echo")[TRIALS[0]]
    process = subprocess.run(
        ["bash", "-c", command], cwd=bench.folder, capture_output=True, text=True
    )
    assert f"--data_dir={text}" in process.stdout
    assert not (bench.folder / "x").exists()


BASE = "submissions: [nadamw]\nworkloads: [digits]\n"
BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys and values"),
        ("workloads: [digits]", "has no submissions"),
        (BASE + "studys: 2", "Did you mean studies?"),
        (BASE + "studies: 0", "at least 1"),
        (BASE + "studies: 2\nstudies: 3", "line 4 repeats 'studies'"),
        (BASE + "time_limit: 1:30", "needs units"),
        (BASE + "max_global_steps: 3", "Move it under flags"),
        (BASE + "flags: {max_global_step: 3}", "Did you mean max_global_steps?"),
        (BASE + "flags: {rng_seed: 3}", "Use seed"),
        (BASE + "flags: {fake_data: maybe}", "true or false"),
        (BASE + "flags: {workload_config: {step_hnt: 3}}", "Did you mean step_hint?"),
        (BASE + "expect: {accuracy: 75}", "such as 0.75"),
        (BASE + "expect: {bleu: 30}", "judged by accuracy"),
        (BASE + "hardware: v4-8", "PyTorch runs through XLA"),
        (BASE + "env: {A: 1.10}", "in quotes"),
        (BASE + "hardware: abacus", "there are cpu"),
        (BASE + "frameworks: [tensorflow]", "there are pytorch"),
        (BASE + "format_version: 2", "reads only 1"),
        (BASE + "trials: 5\nstudies: 9999999999", "limit of 10,000 jobs"),
        (BASE + "description: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (BASE + "description: " + "[" * 5000, "nests deeper"),
        (BASE + "description: &a [*a]", "nests deeper"),
        (BOMB, "limit of 20,000 values"),
        ("submissions: [nadamw, nadamw]\nworkloads: [digits]", "two submissions are named"),
        ("submissions: [{name: ../x, path: adamw}]\nworkloads: [digits]", "cannot name a folder"),
        ("submissions: [nadam]\nworkloads: [digits]", "Did you mean nadamw?"),
        ("submissions: [nadamw]\nworkloads: [digits, digit]", "Did you mean digits?"),
        ("submissions: [nadamw]\nworkloads: [digits, cifar]", "CIFAR"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_before_anything_is_written(bench, text, message):
    use(bench, text)
    assert message in bench.run(f"--data_dir={bench.folder}", expect=2).err
    assert not bench.root.exists()


def test_flags_that_a_suite_sets_itself_are_refused_with_what_to_use(bench):
    assert "Use trials" in bench.run("--num_tuning_trials=2", expect=2).err
    assert "lacks torch_xla" in bench.run("--frameworks=xla", "--xla_python=python3", expect=2).err
