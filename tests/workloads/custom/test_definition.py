"""Tests the models, losses and metrics of `make_workload`, without running a trial."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional as F

import algoperf
from algoperf import spec
from algoperf.data.options import InputOptions
from algoperf.errors import UsageError
from tests import support

X = np.random.default_rng(0).normal(size=(23, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
TOKENS = np.random.default_rng(0).integers(0, 5, (23, 6))
LABELS = np.where(np.arange(6) > np.arange(23)[:, None] % 6, -100, TOKENS[:, ::-1])
TRAIN, EVAL = spec.ForwardPassMode.TRAIN, spec.ForwardPassMode.EVAL


def define(data=(X, Y), **arguments):
    defaults = {"name": "own", "model": lambda: nn.Linear(4, 3), "loss": "cross_entropy"}
    return algoperf.make_workload(**defaults | {"train": data, "validation": data} | arguments)


def built(data=(X, Y), **arguments):
    """Returns the workload, and a model's parameters and state."""
    definition = define(data, **arguments)
    workload = definition.workload_class(definition.framework())(inputs=InputOptions(workers=0))
    return workload, *workload.init_model_fn(support.key(0))


def evaluate(workload, params, state, batch_size=8):
    row = workload.eval_model(
        batch_size, params, state, support.key(0), "", None, 0, validation_only=True
    )
    return {name.removeprefix("validation/"): value for name, value in row.items()}


def first_batch(workload):
    return next(workload._build_input_queue(support.key(0), "train", "", 8))


class WithLogits(nn.Linear):
    def forward(self, x):
        return types.SimpleNamespace(logits=super().forward(x))


class WithDict(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x), "hidden": x}


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (nn.Linear, "cross_entropy"),
        (WithLogits, "cross_entropy"),
        (nn.Linear, nn.CrossEntropyLoss()),
        (nn.Linear, nn.CrossEntropyLoss(reduction="sum")),
        (nn.Linear, nn.CrossEntropyLoss(reduction="none")),
        (WithLogits, F.cross_entropy),
        (WithLogits, lambda out, y: F.cross_entropy(out.logits, y, reduction="none")),
        (WithLogits, lambda out, y: F.cross_entropy(out.logits, y)),
        (WithDict, lambda out, y: F.cross_entropy(out["logits"], y)),
    ],
)
def test_each_way_to_give_the_loss_has_its_value_and_gradient(model, loss):
    workload, params, _ = built(model=lambda: model(4, 3), loss=loss)
    expected = F.cross_entropy(nn.Linear.forward(params, torch.tensor(X)), torch.tensor(Y))
    assert evaluate(workload, params, None)["loss"] == pytest.approx(expected.item())
    outputs, _ = workload.model_fn(params, {"inputs": torch.tensor(X)}, None, TRAIN, None, True)
    losses = workload.loss_fn(torch.tensor(Y), outputs)
    mean = losses["summed"] / losses["n_valid_examples"]
    torch.testing.assert_close(*(torch.autograd.grad(x, params.weight) for x in (mean, expected)))


@pytest.mark.parametrize("batch_size", [5, 23, 64])
@pytest.mark.parametrize(
    "loss", ["cross_entropy", lambda logits, y: F.cross_entropy(logits.mT, y, reduction="none")]
)
def test_an_eval_is_the_mean_over_the_tokens_that_count(batch_size, loss):
    workload, params, _ = built((TOKENS, LABELS), model=lambda: nn.Embedding(5, 5), loss=loss)
    logits, labels = params(torch.tensor(TOKENS)), torch.tensor(LABELS)
    row = evaluate(workload, params, None, batch_size)
    assert row["loss"] == pytest.approx(F.cross_entropy(logits.mT, labels).item())
    if loss == "cross_entropy":
        assert row["accuracy"] == pytest.approx(
            (logits.argmax(-1) == labels)[labels >= 0].numpy().mean()
        )


def test_a_function_that_shifts_its_labels_does_not_count_their_padding():
    def loss(logits, labels, reduction="none"):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction=reduction)

    workload, params, _ = built((TOKENS, LABELS), model=lambda: nn.Embedding(5, 5), loss=loss)
    expected = loss(params(torch.tensor(TOKENS)), torch.tensor(LABELS), "mean")
    assert evaluate(workload, params, None)["loss"] == pytest.approx(expected.item())


def test_mse_does_not_broadcast_and_metrics_are_reported():
    metrics = {"absolute": lambda out, y: (out[:, 0] - y).abs()}
    workload, params, _ = built(
        (X, X[:, 0]), model=lambda: nn.Linear(4, 1), loss="mse", metrics=metrics
    )
    errors = params(torch.tensor(X))[:, 0].detach().numpy() - X[:, 0]
    expected = {"loss": (errors**2).mean(), "absolute": abs(errors).mean(), "num_examples": 23}
    assert evaluate(workload, params, None) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "model"),
    [
        ((X, np.eye(3, dtype=np.float32)[Y]), lambda: nn.Linear(4, 3)),
        ((X.reshape(23, 1, 2, 2), TOKENS[:, :4].reshape(23, 2, 2)), lambda: nn.Conv2d(1, 5, 1)),
    ],
)
def test_probabilities_and_pixels_have_pytorchs_smoothed_loss(data, model):
    workload, params, _ = built(data, model=model)
    logits, targets = params(torch.tensor(data[0])), torch.tensor(data[1])
    losses = workload.loss_fn(targets, logits, None, 0.1)
    expected = F.cross_entropy(logits, targets, label_smoothing=0.1)
    torch.testing.assert_close(losses["summed"] / losses["n_valid_examples"], expected)


def test_the_package_exports_what_its_stub_says():
    stub = {}
    exec((support.ROOT / "algoperf" / "__init__.pyi").read_text(), stub)
    assert {name: getattr(algoperf, name) for name in algoperf.__all__} == {
        name: stub[name] for name in stub["__all__"]
    }


SHARED = nn.Linear(4, 3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"name": "a/b"}, "cannot name a folder"),
        ({"name": "wmt"}, "Choose another name"),
        ({"model": SHARED}, "model=lambda"),
        ({"model": lambda: SHARED}, "same layers each time"),
        ({"model": lambda: "resnet"}, "returned a str"),
        ({"model": nn.ReLU}, "no parameters"),
        ({"model": lambda: nn.Linear(5, 3)}, r"inputs: float32 \[6, 4\]"),
        ({"model": lambda: nn.Linear(4, 1)}, "two or more classes"),
        ({"data": (X, Y + 1)}, "has the label 3"),
        ({"validation": (X, Y - 1)}, "of validation has the label -1"),
        ({"data": (X, Y + 0.5)}, "integer labels"),
        ({"loss": "crossentropy"}, "Did you mean cross_entropy"),
        ({"loss": "mse"}, "must be alike"),
        ({"data": (X, 0 * Y), "loss": nn.CrossEntropyLoss(torch.arange(1.0, 4))}, "plain mean"),
        ({"loss": lambda out, y: 1.0}, "returned a float"),
        ({"loss": lambda out, y: (out**2).mean().sqrt()}, "not their plain mean"),
        ({"loss": lambda out, y: (out[:, :1] - y) ** 2}, "depend on the other examples"),
        ({"loss": lambda out, y: ((out[:, :1] - y) ** 2).mean()}, "not their plain mean"),
        ({"target_metric_name": "acc"}, "must be loss or accuracy"),
        ({"higher_is_better": True}, "must be False"),
        ({"metrics": {"f1": abs}, "target_metric_name": "f1"}, "higher_is_better"),
        ({"batch_size": 0}, "above 0"),
        ({"step_hint": "100"}, "whole number"),
    ],
)
def test_a_mistake_is_named_before_training(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        built(**arguments)


def test_a_model_that_mixes_its_examples_in_an_eval_is_noted():
    def model(track):
        return lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=track))

    assert built(model=model(True))[0].unofficial_reasons() == []
    assert "padding" in built(model=model(False))[0].unofficial_reasons()[0]


def test_inputs_go_by_name_and_a_dropout_rate_only_in_training():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.LazyLinear(3)

        def forward(self, x, scale, dropout_rate=0.5):
            self.rate = dropout_rate
            return self.head(x * scale)

    data = {"id": np.arange(23), "scale": X[:, :1], "features": X, "label": Y}
    workload, params, _ = built(data, model=Outer)
    batch, rates = first_batch(workload), []
    for mode, rate in ((TRAIN, None), (TRAIN, 0.1), (EVAL, 0.1)):
        logits, _ = workload.model_fn(params, batch, None, mode, None, False, dropout_rate=rate)
        rates.append(params.rate)
    assert rates == [0.5, 0.1, 0.0]
    assert torch.equal(logits, params.head(batch["inputs"]["features"] * batch["inputs"]["scale"]))


def test_parameter_types_follow_the_classes_and_a_tied_head_is_the_output():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.last = nn.Embedding(5, 4), nn.Linear(4, 5)
            self.subnet, self.scale = nn.Linear(4, 4), nn.RMSNorm(4)
            self.mix = nn.MultiheadAttention(4, 1, batch_first=True)
            self.unused = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.BatchNorm1d(1))
            self.last.weight = self.table.weight

        def forward(self, tokens):
            x = self.scale(self.subnet(self.table(tokens)))
            return self.last(self.mix(x, x, x)[0])

    workload, *_ = built(TOKENS, model=Tied)
    assert {name: role.name for name, role in workload.model_params_types.items()} == {
        "table.weight": "EMBEDDING",
        "last.bias": "BIAS",
        "subnet.weight": "WEIGHT",
        "subnet.bias": "BIAS",
        "scale.weight": "LAYER_NORM_SCALE",
        "mix.in_proj_weight": "ATTENTION_QKV",
        "mix.in_proj_bias": "ATTENTION_BIAS",
        "mix.out_proj.weight": "ATTENTION_OUT",
        "mix.out_proj.bias": "ATTENTION_BIAS",
        "unused.0.weight": "CONV_WEIGHT",
        "unused.1.weight": "BATCH_NORM_SCALE",
        "unused.1.bias": "BATCH_NORM_BIAS",
    }
    assert list(filter(workload.is_output_params, workload.param_shapes)) == [
        "table.weight",
        "last.bias",
    ]


class Linen(linen.Module):
    deterministic: bool = True

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, name="a")(x)
        return linen.Dense(3, name="head")(linen.Dropout(0.5, deterministic=self.deterministic)(x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.a, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(self.a(x)))


def optax_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (Linen(), "cross_entropy"),
        pytest.param(Nnx, "cross_entropy", marks=pytest.mark.full),
        pytest.param(lambda: Nnx(nnx.Rngs(0)), optax_loss, marks=pytest.mark.full),
    ],
)
def test_a_flax_model_has_dropout_and_batch_statistics_only_in_training(model, loss):
    workload, params, state = built(model=model, loss=loss)
    logits = X / np.sqrt(1 + 1e-5) @ np.asarray(params["head"]["kernel"])
    expected = F.cross_entropy(torch.tensor(logits), torch.tensor(Y)).item()
    assert evaluate(workload, params, state)["loss"] == pytest.approx(expected, rel=1e-5)

    @jax.jit
    def train(rng):
        return workload.model_fn(params, {"inputs": jnp.asarray(X)}, state, TRAIN, rng, True)

    (first, new_state), (again, _), (other, _) = (train(support.key(n)) for n in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    (statistics,) = new_state.values()
    np.testing.assert_allclose(statistics["a"]["mean"], 0.01 * X.mean(0), rtol=1e-4)
    assert workload.model_params_types["a"]["scale"].name == "BATCH_NORM_SCALE"
    assert list(filter(workload.is_output_params, params)) == ["head"]


@pytest.mark.full
def test_a_plain_random_array_of_an_nnx_module_is_the_same_in_every_pass():
    class Projected(nnx.Module):
        def __init__(self, rngs):
            self.projection = jax.random.normal(rngs.params(), (4, 4))
            self.body = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs))

        def __call__(self, x):
            return self.body(x @ self.projection)

    workload, params, state = built(model=Projected)
    first, second = (
        workload.model_fn(params, {"inputs": X}, state, TRAIN, jax.random.key(seed), True)[0]
        for seed in (1, 2)
    )
    assert np.asarray(first).any()
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("class_axis", [1, 2])
def test_each_pixels_probabilities_may_have_their_classes_on_either_axis(class_axis):
    inputs = torch.randn(23, 3, 5, generator=torch.Generator().manual_seed(0))
    targets = inputs.flip(0).softmax(class_axis)
    workload, params, _ = built((inputs, targets), model=lambda: nn.Conv1d(3, 3, 1))
    expected = F.cross_entropy(*(x.movedim(class_axis, 1) for x in (params(inputs), targets)))
    assert evaluate(workload, params, None)["loss"] == pytest.approx(expected.item())


class EncoderDecoder(nn.Embedding):
    def prepare_decoder_input_ids_from_labels(self, labels):
        return F.pad(labels[:, :-1].clamp(min=0), (1, 0))

    def forward(self, input_ids, decoder_input_ids=None):
        return super().forward(input_ids).mean(1, True) + super().forward(decoder_input_ids)


@pytest.mark.parametrize("data", [(TOKENS, LABELS), {"input_ids": TOKENS, "labels": LABELS}])
def test_a_decoder_gets_the_inputs_that_it_makes_from_its_labels(data):
    workload, params, _ = built(data, model=lambda: EncoderDecoder(5, 5))
    labels = torch.tensor(LABELS)
    logits = params(torch.tensor(TOKENS), params.prepare_decoder_input_ids_from_labels(labels))
    expected = F.cross_entropy(logits.mT, labels)
    assert evaluate(workload, params, None)["loss"] == pytest.approx(expected.item())


def test_the_two_commonest_slips_with_a_loss_module_are_named():
    with pytest.raises(UsageError, match=r"loss=MSELoss\(\)"):
        define(loss=nn.MSELoss)
    with pytest.raises(UsageError, match="broadcast"), pytest.warns(UserWarning, match="size"):
        built((X, X[:, 0]), model=lambda: nn.Linear(4, 1), loss=nn.MSELoss())
