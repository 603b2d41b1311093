"""Holds `wrap` against bare loops, for every optimizer of six public libraries.

An optimizer works in a bare loop if one of the usual loops lowers the loss by 5% in 40 steps, at
its own learning rate or one of two others. Through `wrap`, with no option, it must
reach the same loss.
"""

import contextlib
import functools
import itertools

import pytest

from algoperf.training import jax, pytorch
from tests import optimizer_libraries as libraries
from tests import support
from tests.training.loops import Problem, bare_optax, bare_pytorch, jax_compiles

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

GOAL = 0.95
SLOW_STARTERS = {"DAdaptAdaGrad", "TRAC", "dog"}  # They begin with a tiny rate, and get 200 steps.
OWN_LOOPS = {
    "AdaLOMO",
    "GSAM",
    "LOMO",
    "dpsgd",
}  # They work in special loops, so they count against us.
PYTORCH_LOOPS = [{}, {"create_graph": True}, {"closure": "later_passes"}, {"closure": "all_passes"}]
OPTAX_LOOPS = [
    {},
    {"keywords": ["value", "grad", "value_fn"]},
    {"keywords": ["obj_fn"]},
    {"has_pair": True},
]


def build_at(rate, library, name, model):
    optimizer = libraries.build_pytorch(library, name, model)
    for group in optimizer.param_groups if rate else []:
        group["lr"] = rate
    return optimizer


def pytorch_losses(library, name, steps):
    """Returns the final loss in a bare loop and through `wrap`, as shares of the first loss."""
    for rate, loop in itertools.product([None, 0.01, 0.3], PYTORCH_LOOPS):
        problem, build = Problem("pytorch"), functools.partial(build_at, rate, library, name)
        first = problem.eval_loss()
        with contextlib.suppress(Exception):
            if (bare := bare_pytorch(problem, build(problem.params), steps, **loop)) < GOAL * first:
                break
    else:
        return None
    return bare / first, Problem("pytorch").begin(pytorch.wrap(build)).train(
        steps
    ).evaluate() / first


def optax_losses(library, name, steps):
    problem = Problem("jax")
    first = problem.eval_loss()
    for rate, loop in itertools.product([0.01, 0.3, 3.0], OPTAX_LOOPS):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Exception):
            patch.setattr(libraries, "LEARNING_RATE", rate)
            rule = libraries.build_optax(library, name)
            if (bare := bare_optax(problem, rule, steps, **loop)) < GOAL * first:
                break
    else:
        return None
    problem.begin(jax.wrap(rule)).train(1)
    with jax_compiles() as programs:
        problem.train(steps - 1)
    assert programs == [], name
    return bare / first, problem.evaluate() / first


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_what_learns_in_a_bare_loop_learns_as_much_through_wrap(library):
    measure = optax_losses if library in libraries.JAX_LIBRARIES else pytorch_losses
    names = libraries.optimizer_names(library)
    losses = {name: measure(library, name, 200 if name in SLOW_STARTERS else 40) for name in names}
    learners = {name: pair for name, pair in losses.items() if pair}
    for name, (bare, wrapped) in learners.items():
        assert wrapped == pytest.approx(bare, abs=1e-4), name
    assert len(learners) >= 0.95 * len(learners.keys() | (OWN_LOOPS & set(names)))
    manual = (support.ROOT / "docs/algorithms.md").read_text()
    assert f"| `{library}` | {len(names)} | {len(learners)} |" in manual
    assert [name for name in names if name not in learners and f"`{name}`" not in manual] == []
