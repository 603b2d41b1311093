"""Tests that searches give the reference's points, and read files as people type them."""

import codecs
import copy
import json
import pickle

import pytest

from algoperf import halton
from algoperf.errors import UsageError
from algoperf.hyperparameters import make_hyperparameters, unread_names
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_search
from tests import support
from tests.support import POINT

GOLDEN = json.loads((support.GOLDEN / "halton.json").read_text())
RANGES = """{
  "lr": {"min": 0.0001, "max": 0.01, "scaling": "log"},
  "name": {"feasible_points": ["a // b", "c,]#é"]}
}
"""


@pytest.fixture
def plan(tmp_path):
    def plan(content=RANGES, seed=0, **flags):
        path = tmp_path / "space.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        names = dict.fromkeys(["workload", "framework", "submission_path", "experiment_name"], "x")
        flags = {"num_tuning_trials": 5, "tuning_search_space": path} | flags
        return read_search(Settings(experiment_dir=tmp_path, **names, **flags)).points(seed)

    return plan


@pytest.mark.parametrize("case", GOLDEN["unit"])
def test_unit_points_are_the_references(case):
    points = halton.unit_points(case["num_dims"], len(case["points"]))
    assert [list(point) for point in points] == case["points"]


@pytest.mark.parametrize("case", GOLDEN["searches"])
def test_searches_are_the_references(case):
    points = halton.generate_search(case["search_space"], case["num_trials"])
    for point, expected in zip(points, case["points"], strict=True):
        assert point._fields == tuple(case["search_space"])
        assert point._asdict() == pytest.approx(expected, rel=1e-14)


def test_slices_get_the_points_and_seeds_of_the_whole_search(plan):
    whole = plan()
    assert plan(hparam_end_index=2) + plan(hparam_start_index=2) == whole
    assert [point.number for point in whole] == [1, 2, 3, 4, 5]
    assert len({point.seed for point in whole}) == 5


def test_skipping_points_moves_the_points_and_keeps_the_numbers_and_seeds(plan):
    whole, skipped = plan(num_tuning_trials=10), plan(skip_points=5)
    assert [point.values for point in skipped] == [point.values for point in whole[5:]]
    assert [(p.number, p.seed) for p in skipped] == [(p.number, p.seed) for p in whole[:5]]
    assert [point.values for point in plan('[{"a": 1}, {"a": 2}]', skip_points=1)] == [{"a": 2}]
    with pytest.raises(UsageError, match="skips all 2 points"):
        plan('[{"a": 1}, {"a": 2}]', skip_points=2)


@pytest.mark.parametrize("spelling", ["uniform", "Linear", "lin"])
def test_other_words_for_linear_give_its_points(plan, spelling):
    assert plan(RANGES.replace("log", spelling)) == plan(RANGES.replace("log", "linear")) != plan()


def test_any_integer_is_a_seed_and_none_moves_the_points(plan):
    plans = [plan(seed=seed) for seed in (0, 1, -1, -1283159881, 2**32, 10**30)]
    assert len({points[0].seed for points in plans}) == 6
    assert all(points[3].values == plans[0][3].values for points in plans)


def test_a_list_gives_its_first_points_in_order(plan):
    points = '[{"a": 1, "b": true}, {"b": false, "a": "x"}, {"a": 0.5, "b": true}]'
    assert [point.values["a"] for point in plan(points, num_tuning_trials=2)] == [1, "x"]
    assert len(plan(points)) == 3


@pytest.mark.parametrize(
    "content",
    [
        RANGES.encode("utf-8-sig"),
        RANGES.encode("utf-16"),
        codecs.BOM_UTF16_BE + RANGES.encode("utf-16-be"),
        RANGES.encode("cp1252"),
        RANGES.replace("\n", "\r\n"),
        RANGES.replace("\n", ' // a comment, with a quote"\r'),
        "# a comment\n/* and\nanother */" + RANGES,
        RANGES.replace('"log"}', '"log",}').replace("]}\n", "], /* end */ },\n"),
        RANGES.replace("0.0001", '"1e-4"'),
        RANGES.replace("  ", "\xa0\xa0"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(plan, content):
    assert plan(content) == plan()


def test_a_quoted_decimal_is_a_number_and_other_text_stays_text(plan):
    (point,) = plan('[{"lr": "1e-3", "mode": "2", "name": "nan"}]')
    assert point.values == {"lr": 0.001, "mode": "2", "name": "nan"}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"lr": {"min": 1, "max": 2, "scaling": "logg"}}', "scaling of lr .* Did you mean log"),
        ('{"lr": {"min": 1, "max": 2, "scaling": "LOG"}}', "any scaling but log as linear"),
        ('{"lr": {"min": 1, "max": 2, "scaling": "log_uniform"}}', "any scaling but log as linear"),
        ('{"lr": {"min": 1e-300, "max": 1e300, "scaling": "log"}}', "too wide"),
        pytest.param(f'[{{"lr": {"9" * 400}}}]', "limit of 100 digits", id="digits"),
        ('{"lr": {"min": 1, "max": 2}}', "lr lacks the key 'scaling'"),
        ('{"lr": {"min": 2, "max": 1, "scaling": "log"}}', "min of lr, 2, is above"),
        ('{"lr": {"min": 0, "max": 1, "scaling": "log"}}', "min must be above 0"),
        ('{"lr": {"min": "0,1", "max": 1, "scaling": "log"}}', "must be finite numbers"),
        ('{"lr": {"feasible_point": [1]}}', "Did you mean feasible_points"),
        ('{"lr": {"feasible_points": []}}', "at least one value"),
        ('{"lr": 0.1}', "lr is 0.1, which is not a range"),
        ('[{"lr": {"feasible_points": [1]}}]', "one value, not a range"),
        ('[{"lr": 1}, {"rl": 1}]', "points 1 and 2 must have the same names"),
        ('[{"lr": 1, "lr": 2}]', "key 'lr' twice"),
        ('[{"learning-rate": 1}]', "cannot name a hyperparameter"),
        ('[{"lr": NaN}]', "must be finite"),
        ('[\n{"lr": 1}\n{"lr": 2}]', "line 3 column 1"),
        ('[{"lr": 1}] /* unclosed', "not valid JSON"),
        ("[]", "lists no point"),
        ("{}", "has 0 names"),
        ("3", "must hold a list"),
        ("", "is empty"),
        pytest.param("[" * 100_000, "deeper than the limit", id="deep"),
        pytest.param(" " * 2_000_000, "larger than the limit", id="large"),
    ],
)
def test_a_mistake_is_refused_with_its_file(plan, content, complaint):
    with pytest.raises(UsageError, match=complaint) as refusal:
        plan(content)
    assert "space.json" in str(refusal.value)


@pytest.mark.parametrize(("start", "end"), [(5, None), (2, 2), (3, 1), (None, 0)])
def test_an_empty_slice_is_refused(plan, start, end):
    with pytest.raises(UsageError, match="select none of the 5 points"):
        plan(hparam_start_index=start, hparam_end_index=end)


def test_hyperparameters_are_a_namedtuple_that_knows_what_was_read():
    import jax

    point = make_hyperparameters({"learning_rate": 0.5, "label_smothing": 0.1, "index": 3})
    assert type(point).__name__ == "Hyperparameters"
    assert getattr(point, "label_smoothing", 0) == 0
    with pytest.raises(AttributeError, match="Did you mean learning_rate"):
        _ = point.learning_rte
    assert jax.jit(lambda h: h.learning_rate * h.index)(point) == 1.5
    assert pickle.loads(pickle.dumps(point)) == copy.deepcopy(point) == (0.5, 0.1, 3)
    assert unread_names(point) == ["label_smothing"]
    assert point._replace(index=4)._asdict() == {
        "learning_rate": 0.5,
        "label_smothing": 0.1,
        "index": 4,
    }


def test_quoted_numbers_inside_a_value_are_understood_too(run):
    result = run(hparams=POINT | {"betas": ["0.9", {"last": "1e-3"}]})
    assert result.json()["hyperparameters"]["betas"] == [0.9, {"last": 0.001}]
    assert "betas is '1e-3' in quotes" in result.err
