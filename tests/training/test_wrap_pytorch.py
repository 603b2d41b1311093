"""Tests what `wrap` gives a PyTorch optimizer, against bare loops."""

import functools

import numpy as np
import pytest
import torch
from torch.optim import SGD, lr_scheduler

from algoperf.errors import UsageError
from algoperf.training.pytorch import wrap
from tests.training.loops import Problem, bare_pytorch


class Counting(SGD):
    """Counts its steps before anything can fail, and shrinks its rate by that count."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.params = list(params)

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        for p, direction in zip(self.params, self.directions(closure), strict=True):
            p.sub_(direction, alpha=group["lr"] / group["count"])


class Sharp(Counting):
    def directions(self, closure):
        assert closure is not None
        nudges = [0.5 * p.grad for p in self.params]
        for p, nudge in zip(self.params, nudges, strict=True):
            p.data += nudge
        closure()
        torch._foreach_sub_(self.params, nudges)
        return [p.grad for p in self.params]


class SharpWithRequiredClosure(Sharp):
    def step(self, closure):
        super().step(closure)


class Polyak(Counting):
    def directions(self, closure):
        loss = closure()
        return [loss * p.grad for p in self.params]


class Newton(Counting):
    def directions(self, closure):
        vectors, grads = [torch.randn_like(p) for p in self.params], [p.grad for p in self.params]
        products = torch.autograd.grad(grads, self.params, vectors)
        return [g / (1 + 9 * h.abs()) for g, h in zip(grads, products, strict=True)]


def with_batch_norm():
    generator = np.random.default_rng(0)
    batch = {"inputs": generator.normal(size=(4, 3, 8, 8)).astype("f4"), "targets": np.arange(4)}
    return Problem("pytorch", "cifar", batch, tiny=True)


def values(problem):
    return torch.cat([p.detach().flatten() for p in problem.params.parameters()])


def count_passes(problem):
    passes = []
    problem.params.register_forward_hook(lambda *_: passes.append(None))
    return passes


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("cls", "option", "passes_per_step"),
    [
        (Sharp, {"closure": "later_passes"}, 2),
        (SharpWithRequiredClosure, {"closure": "later_passes"}, 2),
        (Polyak, {"closure": "all_passes"}, 1),
        (Newton, {"create_graph": True}, 1),
    ],
)
def test_a_need_is_found_and_the_failed_attempt_leaves_no_trace(cls, option, passes_per_step):
    bare = Problem("pytorch")
    bare_pytorch(bare, cls(list(bare.params.parameters())), 3, **option)
    for submission in wrap(cls), wrap(cls, **option):
        problem = Problem("pytorch").begin(submission).train(1)
        passes = count_passes(problem)
        torch.testing.assert_close(values(problem.train(2)), values(bare), rtol=0, atol=1e-6)
        assert len(passes) == 2 * passes_per_step


@pytest.mark.parametrize("cls", [Sharp, Polyak])
def test_each_step_updates_the_batch_statistics_once(cls):
    model = with_batch_norm().begin(wrap(cls)).train(2).params
    assert {int(b) for name, b in model.named_buffers() if name.endswith("tracked")} == {2}


@pytest.mark.parametrize(
    ("cls", "option", "text"),
    [
        (Sharp, {"closure": "later_passes"}, 'closure="later_passes"'),
        (Newton, {"create_graph": True}, "create_graph=True"),
    ],
)
def test_a_need_that_shows_late_names_its_option(cls, option, text):
    class Late(cls):
        def directions(self, closure):
            is_late = self.param_groups[0]["count"] > 2
            return super().directions(closure) if is_late else [p.grad for p in self.params]

    with pytest.raises(UsageError, match=f"In step 2.*{text}"):
        Problem("pytorch").begin(wrap(Late)).train(3)
    first = Problem("pytorch").eval_loss()
    assert Problem("pytorch").begin(wrap(Late, **option)).train(3).evaluate() < first


def test_a_step_that_moved_the_weights_before_it_failed_is_not_taken_again():
    class Hasty(Counting):
        def directions(self, closure):
            self.params[0].data *= 1.01
            closure()

    with pytest.raises(UsageError, match=r"In step 0.*closure="):
        Problem("pytorch").begin(wrap(Hasty)).train(1)


@pytest.mark.slow
def test_a_compiled_model_can_be_differentiated_twice():
    submission = wrap(Newton, create_graph=True)
    expected = values(Problem("pytorch").begin(submission).train(2))
    problem = Problem("pytorch")
    problem.params = torch.compile(problem.params, backend="aot_eager")
    assert torch.equal(values(problem.begin(submission).train(2)), expected)


def test_any_other_error_is_the_optimizers_own():
    with pytest.raises(AttributeError, match="directions"):
        Problem("pytorch").begin(wrap(Counting)).train(1)


def test_several_optimizers_take_the_steps_of_one_with_several_groups():
    def groups(params):
        return [{"params": params[:2], "lr": 0.3}, {"params": params[2:], "lr": 0.1}]

    def train(make):
        return values(Problem("pytorch").begin(wrap(make), warmup_factor=0.001).train(4))

    several = train(lambda params: [SGD([group]) for group in groups(params)])
    assert torch.equal(several, train(lambda params: SGD(groups(params))))


def test_the_function_gets_what_it_asks_for_by_name():
    def make(step_hint, model, named_parameters, param_types, *, workload, h, params=None):
        assert (step_hint, h.rate, params) == (workload.step_hint, 0.5, None)
        assert [name for name, _ in named_parameters] == list(param_types)
        return SGD(model.parameters(), h.rate)

    problem = Problem("pytorch")
    assert problem.eval_loss() > problem.begin(wrap(make), rate=0.5).train(2).evaluate()


@pytest.mark.parametrize("workload", ["criteo1tb", "finewebedu_lm", "imagenet_vit", "wmt"])
def test_hidden_matrices_leave_out_embeddings_and_the_head(workload):
    def make(hidden_matrices, other_params):
        return [SGD(hidden_matrices), SGD(other_params)]

    problem = Problem("pytorch", workload, tiny=True).begin(wrap(make))
    hidden, others = (set(group["params"]) for group in problem.state["optimizer"].param_groups)
    left_out = {n for n, p in problem.params.named_parameters() if p in others and p.ndim == 2}
    assert {p.ndim for p in hidden} == {2}
    assert len(hidden) + len(others) == len(list(problem.params.parameters()))
    assert left_out == {
        name
        for name, p in problem.params.named_parameters()
        if p.ndim == 2 and ("embed" in name or problem.workload.is_output_params(name))
    }
    assert left_out


def rates(submission, steps=4, **point):
    problem = Problem("pytorch", step_hint=4).begin(submission, **point)
    groups = problem.state["optimizer"].param_groups
    return [[group["lr"] for group in groups] for _ in range(steps) if problem.train(1)]


def pair(params):
    return [SGD(params[:2], 0.5), SGD(params[2:], 0.25)]


def pair_with_schedulers(params):
    optimizers = pair(params)
    return [*optimizers, *(lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers)]


@pytest.mark.parametrize(
    "submission",
    [
        wrap(pair, schedule=lambda step: 0.5 ** (step + 1)),
        wrap(pair, schedule=lambda step, h: h.base ** (step + 1)),
        wrap(pair, schedule=lambda step_hint: lambda t: (2 / step_hint) ** (t + 1)),
        wrap(pair, schedule=functools.partial(lr_scheduler.ExponentialLR, gamma=0.5)),
        wrap(pair_with_schedulers),
    ],
)
def test_any_schedule_takes_the_place_of_the_warm_up(submission):
    expected = [[0.5**step, 0.5**step / 2] for step in (1, 2, 3, 4)]
    assert rates(submission, base=0.5, warmup_factor=0.5) == expected


def test_a_trial_may_outlast_one_cycle():
    def schedule(optimizer, step_hint):
        return lr_scheduler.OneCycleLR(optimizer, 1.0, step_hint, pct_start=0.5, div_factor=10)

    expected = [0.1, 1, 0.500005, 1e-5, 1e-5, 1e-5]
    assert np.ravel(rates(wrap(SGD, schedule=schedule), 6)) == pytest.approx(expected)


def test_a_plateau_is_judged_once_at_each_eval():
    schedule = functools.partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0)
    problem = Problem("pytorch").begin(wrap(lambda params: SGD(params, 1.0), schedule=schedule))
    for loss in (2.0, 1.0, 1.5):
        metrics = {"validation/loss": loss, "validation/accuracy": 0.5}
        problem.eval_results.append((problem.train(3).step, metrics))
    assert problem.train(3).state["optimizer"].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("make", "options", "text"),
    [
        (lambda params, h, modle: None, {}, "'modle'.*params, model"),
        (lambda params: None, {}, "returned None"),
        (lambda params: [[SGD(params)], []], {}, "flat list"),
        ("SGD", {}, "needs a function"),
        (SGD, {"closure": True}, "all_passes"),
        (SGD, {"schedule": 0.1}, "function of the step"),
        (
            SGD,
            {"schedule": lambda opt: lr_scheduler.StepLR(opt, 1)},
            "named one of these: optimizer",
        ),
        (lambda p: torch.optim.Optimizer(p, {}), {"schedule": lambda step: 1}, "no `lr`"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(make, options, text):
    with pytest.raises(UsageError, match=text):
        Problem("pytorch").begin(wrap(make, **options))


@pytest.mark.parametrize("name", ["SGDScheduleFree", "SGDScheduleFreeClosure"])
def test_a_schedule_free_optimizer_is_judged_with_the_statistics_of_its_average(name):
    import schedulefree

    def error_of_statistics(**options):
        make = functools.partial(getattr(schedulefree, name), lr=0.5)
        problem = with_batch_norm().begin(wrap(make, **options)).train(3)
        problem.evaluate()
        layer = next(m for m in problem.params.modules() if hasattr(m, "running_mean"))
        inputs = []
        layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
        problem.eval_loss()
        assert layer.momentum == 0.1
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        return max(
            (mean - layer.running_mean).abs().max(), (variance - layer.running_var).abs().max()
        )

    assert error_of_statistics() < 1e-5 < 0.01 < error_of_statistics(refresh_batch_norm=False)
