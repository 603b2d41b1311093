"""Tests `algoperf.run` and `algoperf.run_suite` as a notebook would call them."""

import argparse
import collections
import dataclasses
import logging as python_logging
import os
import random
import signal
import sys
import tempfile
import textwrap
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from absl import flags, logging
from nbclient import NotebookClient

import algoperf
from algoperf.api import keywords
from algoperf.api.listing import listing_of
from algoperf.api.run import _Launch
from algoperf.cli import suite_run
from algoperf.errors import UsageError
from algoperf.training.pytorch import wrap
from tests import support
from tests.support import submission

pytestmark = pytest.mark.slow

QUICK = {"max_global_steps": 4, "rng_seed": 1, "input_workers": 0}
POINT = {"learning_rate": 0.01}
SGD = wrap(lambda params, h: torch.optim.SGD(params, h.learning_rate))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cell(monkeypatch):
    """Runs code as a notebook does, in a `__main__` that has no file, and returns that module."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))

    def run_cell(code):
        exec(textwrap.dedent(code), vars(notebook))
        return notebook

    return run_cell


def test_it_trains_the_same_bits_as_the_command_and_names_each_run(run, tmp_path, framework):
    expected = run(framework=framework, max_global_steps=4)
    first, second = (algoperf.run("nadamw", "digits", framework=framework, **QUICK) for _ in "12")
    for (trial,), name in ((first, "nadamw"), (second, "nadamw_2")):
        assert trial.summary["params_sha256"] == expected.json()["params_sha256"]
        assert trial.path == tmp_path / f"experiments/{name}/digits_{framework}/trial_1"
        assert trial.evals == support.read_rows(trial.path / "eval_measurements.csv")
        assert "Time since start" in (trial.path / "logs/rank_0.log").read_text()


CELL = """
    import numpy as np, torch, algoperf
    from algoperf.training.pytorch import wrap
    MOMENTUM, WIDTH = 0.9, 8
    class Velocity:
        def __init__(self, value):
            self.value = value
    class Mine(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                before = self.state[p].get("velocity", Velocity(0))
                self.state[p]["velocity"] = Velocity(MOMENTUM * before.value + p.grad)
                p -= self.param_groups[0]["lr"] * self.state[p]["velocity"].value
    submission = wrap(lambda params, h: Mine(params, h.learning_rate))
    x = np.random.default_rng(0).normal(size=(200, 4))
    workload = algoperf.make_workload(
        name="largest", loss="cross_entropy", step_hint=8,
        model=lambda: torch.nn.Sequential(torch.nn.Linear(4, WIDTH), torch.nn.Linear(WIDTH, 4)),
        train=(x[:150], x[:150].argmax(1)), validation=(x[150:], x[150:].argmax(1)),
    )
"""


def test_objects_from_a_cell_resume_exactly_unless_their_code_or_constants_change(cell):
    def train(code, **flags):
        notebook = cell(code)
        flags = {"hparams": POINT, "rng_seed": 1, "resume_last_run": True} | flags
        return algoperf.run(notebook.submission, notebook.workload, **flags)[0].summary

    unbroken = train(CELL, experiment_name="unbroken")
    assert train(CELL, on_eval=lambda row: row["global_step"] == 3)["status"] == "pruned"
    for old, new, file in [
        ("0.9", "0.8", "the submission's file"),
        ("p -=", "p +=", "the submission's file"),
        ("Linear(WIDTH, 4)", "Linear(WIDTH, 4, bias=False)", "workload.py"),
    ]:
        with pytest.raises(UsageError, match=f"{file} was different"):
            train(CELL.replace(old, new))
    resumed = train(f"\n\n{CELL}")
    assert (resumed["global_step"], resumed["goodput"]["restarts"]) == (8, 1)
    assert resumed["params_sha256"] == unbroken["params_sha256"]


def test_the_framework_follows_from_a_wrapped_optimizer(cell):
    notebook = cell("""
        import optax
        from algoperf.training.jax import wrap
        submission = wrap(lambda rate, h: optax.lion(rate))
    """)
    (trial,) = algoperf.run(notebook, "digits", hparams=POINT, **QUICK)
    assert (trial["framework"], trial["status"]) == ("jax", "step_limit")


def test_an_edit_to_a_file_or_its_helper_takes_effect_in_the_next_call(tmp_path):
    path = submission(tmp_path / "mine" / "submission.py", "from sizes import get_batch_size")
    support.write(path.with_name("tuning_search_space.json"), '[{"label": 1}]')
    for size in (8, 128):
        support.write(path.with_name("sizes.py"), f"get_batch_size = lambda _: {size}")
        (trial,) = algoperf.run(path.parent, "digits", **QUICK)
        assert f'"global_batch_size": {size}' in (trial.path / "meta_data_0.json").read_text()
        assert (trial["label"], trial["experiment"][:4]) == (1, "mine")


def process_state():
    import jax

    logger = logging.get_absl_logger()
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "paths": (dict(os.environ), list(sys.path), list(sys.meta_path)),
        "streams": (sys.stdout, sys.stderr, list(warnings.filters)),
        "logging": (list(logger.handlers), logger.propagate, logger.level),
        "verbosity": (logging.get_verbosity(), python_logging.root.level, flags.FLAGS.is_parsed()),
        "generators": (random.getstate(), torch.get_rng_state().tolist()),
        "NumPy's generator": str(np.random.get_state()),  # noqa: NPY002
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "precision": torch.get_float32_matmul_precision(),
        "jax": dict(jax.config.values),
        "numpy": set(vars(np)) & {"Inf", "NaN"},
    }


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_leaves_the_process_as_it_was(framework, fails):
    before, threads = process_state(), set(threading.enumerate())
    flags = {"framework": framework, "deterministic": True, "device": "cpu", "verbosity": 1}
    if fails:
        with pytest.raises(ZeroDivisionError):
            algoperf.run("nadamw", "digits", on_eval=lambda _: 1 / 0, **flags, **QUICK)
    else:
        algoperf.run("nadamw", "digits", **flags, **QUICK)
    assert process_state() == before
    support.wait_until(lambda: set(threading.enumerate()) <= threads, 10)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"max_steps": 3}, "There is no flag --max_steps"),
        ({"max_global_steps": 0.5}, "must be a whole number"),
        ({"submission": torch.optim.SGD}, "use `wrap`"),
        ({"submission": "nadam"}, "Did you mean"),
        ({"workload": torch.nn.Linear(1, 1)}, "algoperf.make_workload"),
        ({"hparams": {"rate": object()}}, "hparams may hold only numbers"),
        ({"tuning_search_space": {"rate": {"min": 1}}}, "^tuning_search_space: .*rate"),
        ({"experiment_dir": object()}, "experiment_dir may hold only numbers, text, paths"),
        ({"hparams": [POINT]}, "must be an object such as"),
        ({"on_eval": 3}, "on_eval must be a function"),
    ],
)
def test_bad_input_raises_a_usage_error_and_writes_nothing(tmp_path, arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        algoperf.run(**{"submission": "nadamw", "workload": "digits"} | arguments)
    assert not list(tmp_path.iterdir())


def test_results_go_into_pandas_and_show_as_tables(tmp_path):
    points = [{"rate": np.float64(0.5), "status": "<b>"}, {"rate": 2, "status": "x"}]
    path = submission(tmp_path / "idle.py")
    trials = algoperf.run(path, "digits", tuning_search_space=points, num_tuning_trials=2, **QUICK)
    table, evals = pd.DataFrame(trials + trials), pd.DataFrame(trials.evals)
    assert table[["trial", "rate", "status"]].values.tolist()[1] == [2, 2, "step_limit"]
    assert table["hyperparameters.status"].tolist() == ["<b>", "x"] * 2
    assert evals[["rate", "global_step"]].values.tolist() == [[0.5, 1], [0.5, 4], [2, 1], [2, 4]]
    assert "<td>&lt;b&gt;</td>" in trials._repr_html_()
    board = algoperf.score("experiments")
    assert pd.DataFrame(board)[["submission", "score"]].values.tolist() == [["idle", 0]]
    assert "<td>idle</td>" in board._repr_html_()


def test_a_callback_prunes_one_trial_and_an_exception_ends_the_launch(tmp_path):
    flags = {"num_tuning_trials": 2, "eval_every_steps": 2, **QUICK}

    def prune_the_first(row):
        torch.rand(1)  # This must not change what training draws.
        return (row["trial"], row["global_step"]) == (1, 2)

    trials = algoperf.run("nadamw", "digits", on_eval=prune_the_first, **flags)
    assert [(t["status"], t["global_step"]) for t in trials] == [("pruned", 2), ("step_limit", 4)]
    with pytest.raises(KeyError):
        algoperf.run("nadamw", "digits", on_eval=lambda row: row["nothing"], **flags)
    assert [path.name for path in tmp_path.glob("experiments/nadamw_2/*/trial_*")] == ["trial_1"]


def test_ctrl_c_writes_a_checkpoint_and_then_interrupts_the_caller(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="resume_last_run=True"):
        algoperf.run("nadamw", "digits", on_eval=lambda _: signal.raise_signal(signal.SIGINT))
    assert list(tmp_path.rglob("checkpoint_1"))


def test_the_manuals_examples_run_and_optuna_prunes(tmp_path):
    names = {}
    for language, code in support.code_blocks(support.ROOT / "docs/python.md"):
        if language in ("python", "py"):
            exec(code.replace("max_global_steps=200", "max_global_steps=2"), names)
    states = [trial.state.name for trial in names["study"].trials]
    summaries = [path.read_text() for path in tmp_path.glob("experiments/adamw*/*/*/summary.json")]
    assert 0 < states.count("PRUNED") >= sum('"pruned"' in text for text in summaries) > 0
    result = names["result"]
    assert result.passed
    assert [trial["experiment"] for trial in result.trials] == ["nadamw/study_0", "muon/study_0"]
    assert sorted(result.board.entries) == ["muon", "nadamw"]
    assert max(result.board.scores.values()) == 1  # By time, both would have missed the target.


@pytest.mark.usefixtures("new_interpreters")
def test_the_notebook_runs_in_a_real_kernel_and_draws_its_figure(tmp_path):
    notebook = nbformat.read(support.ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    tables = [o.data["text/html"] for o in outputs if "text/html" in o.get("data", {})]
    assert tables[0].count("<td>budget_spent</td>") == 4
    assert "<td>prodigy</td>" in tables[1]
    assert "image/png" in outputs[-1].data
    (listing,) = tmp_path.glob("notebook_results/prodigy/*/trial_1/source/workload.py")
    assert "return self.head(self.features(images))" in listing.read_text()


def test_each_eval_is_shown_as_one_short_line(capsys):
    (trial,) = algoperf.run("nadamw", "digits", **QUICK)
    lines = [line for line in capsys.readouterr().err.splitlines() if "validation" in line]
    row = trial.evals[-1]
    assert [line.split()[:2] for line in lines] == [["step", "1"], ["step", "4"]]
    assert lines[1].endswith(
        f"validation accuracy {row['validation/accuracy']:.4f}, loss {row['validation/loss']:.4f}"
    )


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("max_global_steps", 1e4, 10_000),
        ("max_global_steps", np.float32(3), 3),
        ("rules", 1.0, "1.0"),
        ("stop_at_target", np.False_, False),
        ("trace_steps", range(10, 12), "10:12"),
        ("submissions", {"sam", "muon"}, "muon,sam"),
        ("device", torch.device("cpu"), "cpu"),
        ("precision", torch.bfloat16, "bfloat16"),
        ("hparams", argparse.Namespace(rate=0.5), '{"rate": 0.5}'),
        ("hparams", collections.namedtuple("Point", "rate")(0.5), '{"rate": 0.5}'),
        ("hparams", dataclasses.make_dataclass("Point", ["rate"])(0.5), '{"rate": 0.5}'),
        ("hparams", pd.Series({"rate": 0.5}), '{"rate": 0.5}'),
        ("hparams", {"betas": (torch.tensor(0.5), 1)}, '{"betas": [0.5, 1]}'),
    ],
)
def test_a_flag_takes_any_natural_value(name, value, expected):
    required = {"suite": "laptop", "experiment_dir": "results"}
    settings = keywords.parse(suite_run.Settings, required | {name: value})
    assert settings.flags | settings.options == {name: expected}


def test_the_rows_of_a_data_frame_are_the_points_of_a_search():
    points = pd.DataFrame({"learning_rate": [0.5, 0.25]})
    trials = algoperf.run(SGD, "digits", tuning_search_space=points, num_tuning_trials=2, **QUICK)
    assert [trial["learning_rate"] for trial in trials] == [0.5, 0.25]


def test_an_object_gets_no_search_space_from_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    support.write(tmp_path / "tuning_search_space.json", '[{"learning_rate": 1}]')
    with pytest.raises(UsageError, match="External tuning needs"):
        algoperf.run(SGD, "digits", **QUICK)


def test_a_librarys_absl_flags_outlast_the_call_that_first_imports_it(tmp_path, monkeypatch):
    define = "from absl import flags\nSIZE = flags.DEFINE_integer(__name__[-4:], 8, 'A size.')\n"
    library = support.write(tmp_path / "site-packages" / "flagged.py", define)
    monkeypatch.syspath_prepend(library.parent)
    code = f"{define}import flagged\nget_batch_size = lambda _: SIZE.value + flagged.SIZE.value"
    path = submission(tmp_path / "mine.py", code)
    try:
        trials = [algoperf.run(path, "digits", hparams={}, **QUICK)[0] for _ in "12"]
        assert [trial["status"] for trial in trials] == ["step_limit"] * 2
        assert "mine" not in flags.FLAGS
    finally:
        delattr(flags.FLAGS, sys.modules.pop("flagged").SIZE.name)


def test_calls_from_several_threads_take_turns_and_none_starts_within_another():
    before, order = process_state(), []

    def train(label):
        flags = {"hparams": POINT, "on_eval": lambda _: order.append(label), **QUICK}
        return algoperf.run(SGD, "digits", **flags)[0]["experiment"]

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(train, "ab")) == ["submission", "submission_2"]
    assert "".join(order) in ("aabb", "bbaa")
    with pytest.raises(UsageError, match="within another"):
        algoperf.run("nadamw", "digits", on_eval=lambda _: train("c"), **QUICK)
    assert process_state() == before


def test_a_lambda_resumes_when_the_rest_of_its_line_has_changed():
    adam, flags = torch.optim.Adam, {"hparams": {}, "experiment_name": "inline"}
    algoperf.run(wrap(lambda p: adam(p, 0.1)), "digits", max_global_steps=1, **flags)
    flags |= {"resume_last_run": True}
    (trial,) = algoperf.run(wrap(lambda p: adam(p, 0.1)), "digits", max_global_steps=2, **flags)
    assert (trial["global_step"], trial.summary["goodput"]["restarts"]) == (2, 1)
    assert "\n# adam(p, 0.1)\n" in (trial.path / "source/submission.py").read_text()


def test_a_listing_is_short_and_tells_apart_the_values_that_a_notebook_has():
    import jax
    from flax import linen

    def listings():
        values = [jax.random.key(0), jax.random.key(1), torch.float32, torch.bfloat16]
        values += [np.tanh, np.sin, "a" * 10**6, "a" * 10**6 + "b", np.array([object()])]
        values += [torch.eye(2).to_sparse(), torch.ones(2, device="meta")]
        values += [linen.Sequential([linen.Dense(2), last]) for last in (linen.gelu, linen.tanh)]
        values += [torch.nn.Sequential(last()) for last in (torch.nn.GELU, torch.nn.Tanh)]
        return values, [listing_of("value", value) for value in values]

    (values, texts), (_, second_texts) = listings(), listings()
    assert texts == second_texts
    assert len(set(texts)) == len(values)
    assert max(map(len, texts)) < 2000


def test_the_framework_is_that_of_wrap_whatever_else_is_imported(tmp_path):
    import optax
    import prodigyopt

    borrowing = wrap(prodigyopt.Prodigy, schedule=optax.cosine_decay_schedule(0.1, 4))
    (trial,) = algoperf.run(borrowing, "digits", hparams={}, **QUICK)
    assert (trial["framework"], trial["status"]) == ("pytorch", "step_limit")
    path = support.write(tmp_path / "mine.py", "from algoperf.training.jax import wrap\n1 / 0")
    assert _Launch(path, "digits", tmp_path).settings({}).framework == "jax"


def test_an_unnamed_run_joins_its_entry_or_gets_a_number_and_resumes_the_last():
    def name_of_run(workload="digits", **flags):
        return algoperf.run("nadamw", workload, **QUICK | flags)[0]["experiment"]

    names = [name_of_run(), name_of_run("mnist", fake_data=True)]
    names += [name_of_run(overwrite=False, resume_last_run=False, rng_seed=2)]
    names += [name_of_run(resume_last_run=True, rng_seed=2), name_of_run(overwrite=True)]
    assert names == ["nadamw", "nadamw", "nadamw_2", "nadamw_2", "nadamw"]
    (trial,) = algoperf.run("adamw", "digits", append_timestamp=True, **QUICK)
    assert trial["experiment"] == trial.path.parents[1].name != "adamw"


@pytest.mark.parametrize(("answer", "status"), [(57, "step_limit"), (np.True_, "pruned")])
def test_only_true_prunes_and_not_what_a_logging_call_returns(answer, status):
    (trial,) = algoperf.run("nadamw", "digits", on_eval=lambda _: answer, **QUICK)
    assert trial["status"] == status


def test_the_readmes_example_learns():
    names = {}
    blocks = support.code_blocks(support.ROOT / "README.md")
    (code,) = (code for language, code in blocks if language == "python")
    exec(code, names)
    assert names["trials"][0].evals[-1]["validation/accuracy"] > 0.7


def test_a_submission_in_the_working_folder_is_named_after_it(tmp_path, monkeypatch):
    monkeypatch.chdir(submission(tmp_path / "adam.v2" / "submission.py").parent)
    assert algoperf.run(".", "digits", hparams={}, **QUICK)[0]["experiment"] == "adam.v2"


def test_a_misspelt_option_of_score_is_a_usage_error():
    with pytest.raises(UsageError, match=r"no option 'rule'\. Did you mean"):
        algoperf.score("experiments", rule="0.5")
