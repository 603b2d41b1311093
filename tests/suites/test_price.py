"""A dry run ends with what the suite should cost, and with what it could."""

import json

import pytest

from algoperf.rules import baseline_costs
from tests.support import command

# Under rules 0.6, OGBG has a budget of 12,011 s for 52,000 steps, and an eval every 240 s.
OGBG = "official_0.6_external", "--workloads=ogbg", "--studies=1", "--trials=1"
BUDGET_SEC, PUBLISHED = 12_011, baseline_costs.load("0.6", "ogbg")


@pytest.fixture
def dry_run(bench):
    def run(suite, *flags):
        bench.path = suite
        return json.loads(bench.run("--dry_run", "--json", *flags).out)

    return run


def test_on_the_rules_hardware_the_price_has_evals_and_an_expectation(dry_run, bench):
    plan, expected_sec = dry_run(*OGBG), PUBLISHED.budget_share * BUDGET_SEC
    worst_hours = (BUDGET_SEC + 51 * PUBLISHED.eval_sec) / 3600
    expected_hours = (expected_sec + 44 * PUBLISHED.eval_sec) / 3600
    assert plan["budget_accelerator_hours"] == pytest.approx(8 * BUDGET_SEC / 3600)
    assert plan["worst_accelerator_hours"] == pytest.approx(8 * worst_hours)
    assert plan["expected_accelerator_hours"] == pytest.approx(8 * expected_hours)
    assert bench.run("--dry_run", *OGBG[1:]).out.splitlines()[-1] == (
        f"Price in accelerator hours, with evals: {8 * expected_hours:.2f} expected, and "
        f"{8 * worst_hours:.2f} at worst."
    )


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--hardware=8xH100", "hardware other than the rules' 8xV100"),
        ("--gpus=4", "hardware other than the rules' 8xV100"),
        ("--workload_config=tiny", "reconfigured"),
        ("--tuning_ruleset=self", "self-tuning"),
        ("--workloads=digits", "no published run of digits"),
    ],
)
def test_without_a_basis_there_is_no_expectation_and_a_reason(dry_run, flag, reason):
    plan = dry_run(*OGBG, flag)
    assert plan["expected_hours"] is plan["expected_accelerator_hours"] is None
    assert reason in " ".join(plan["price_notes"])


def test_figures_that_are_carried_over_or_missing_are_said_to_be(dry_run):
    size = "--studies=1", "--trials=1"
    ogbg = dry_run("official", "--workloads=ogbg", *size)
    both = dry_run("official", "--workloads=ogbg,finewebedu_lm", *size)
    assert both["expected_hours"] == pytest.approx(ogbg["expected_hours"] + 31_967 / 3600)
    assert "none is from 4xA100" in " ".join(ogbg["price_notes"])
    assert "no published run of finewebedu_lm" in " ".join(both["price_notes"])


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        (["--max_global_steps=520"], 120 + 2 * BUDGET_SEC / 100),
        (["--max_global_steps=52000"], BUDGET_SEC),
        (["--max_global_steps=520", '--workload_config={"step_hint": 520}'], 120 + BUDGET_SEC / 50),
        (
            [
                "--max_global_steps=10",
                '--workload_config={"step_hint": 100, "max_allowed_runtime_sec": 1000}',
            ],
            120 + 2 * 100,
        ),
        (["--time_limit=10m"], 600),
    ],
)
def test_the_worst_case_respects_a_limit_on_steps_or_time(dry_run, flags, seconds):
    assert dry_run(*OGBG, *flags)["budget_hours"] == pytest.approx(seconds / 3600)


def test_the_flags_that_change_a_trials_evals_or_end_change_its_price(dry_run):
    plan = dry_run(*OGBG, "--skip_evals")  # With no eval, no target ends a trial.
    assert plan["expected_hours"] == plan["worst_hours"] == pytest.approx(BUDGET_SEC / 3600)
    plan = dry_run(*OGBG, "--nostop_at_target")
    assert plan["expected_hours"] == plan["worst_hours"]
    plan = dry_run(*OGBG, "--max_global_steps=1000", "--eval_every_steps=100")
    eval_hours = 11 * PUBLISHED.eval_sec / 3600
    assert plan["worst_hours"] == pytest.approx(plan["budget_hours"] + eval_hours)


@pytest.mark.parametrize(
    ("flags", "words", "is_said"),
    [
        (["--stop_beaten_trials"], "beaten", True),
        (["--score_only", "--hardware=8xH100"], "beaten", True),
        (["--score_only", "--tuning_ruleset=self"], "beaten", False),
        (["--eval_every_steps=100"], "more evals", True),
        (["--eval_every_steps=100", "--max_global_steps=1000"], "more evals", False),
    ],
)
def test_a_price_says_what_it_cannot_foresee(dry_run, flags, words, is_said):
    assert (words in " ".join(dry_run(*OGBG, "--trials=2", *flags)["price_notes"])) is is_said


@pytest.mark.slow
def test_an_estimate_has_the_price_that_a_suite_has(dry_run, capsys):
    arguments = "estimate", "nadamw", "--hardware=8xV100", "--workloads=ogbg", "--json"
    estimate, plan = json.loads(command(capsys, *arguments).out), dry_run(*OGBG)
    for case in ("expected", "worst"):
        hours = plan[f"{case}_accelerator_hours"]
        assert estimate["workloads"]["ogbg"][f"{case}_device_hours_per_trial"] == pytest.approx(
            hours
        )
        assert estimate["score_price"][f"{case}_hours"] == pytest.approx(15 * hours)
