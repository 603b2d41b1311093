"""Every model against figures computed with the reference's."""

import json
import math
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

from algoperf.spec import ForwardPassMode
from tests.support import key, make_workload, to_framework, to_numpy

GOLDEN = Path(__file__).with_name("golden")
NAMES = sorted(path.name.split(".")[0] for path in GOLDEN.glob("*.jax.json"))


def rebuild(name, shape, recipe):
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    if "values" in recipe:
        return np.array(recipe["values"], np.float32)
    if "low" in recipe:
        return generator.randint(recipe["low"], recipe["high"], shape)
    return (recipe["offset"] + recipe["scale"] * generator.standard_normal(shape)).astype("float32")


class PyTorchModel:
    def __init__(self, workload):
        self.workload = workload
        self.module, state = workload.init_model_fn(key(0))
        assert state is None
        self.params = {name: to_numpy(p) for name, p in self.module.named_parameters()}
        self.shapes, self.types = workload.param_shapes, workload.model_params_types
        self.output_keys = list(self.params)

    def forward(self, fill, batch, mode, smoothing):
        """The logits, losses, gradients and new state."""
        state = {k: v for k, v in self.module.state_dict().items() if "num_batches" not in k}
        assert state.keys() == fill.keys()
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(fill[name]))
        training = mode is ForwardPassMode.TRAIN
        logits, _ = self.workload.model_fn(self.module, batch, None, mode, key(0), training)
        losses = self.workload.loss_fn(batch["targets"], logits, batch["weights"], smoothing)
        assert logits.requires_grad == training
        if training:
            (losses["summed"] / losses["n_valid_examples"]).backward()
        return logits, losses, {k: p.grad for k, p in self.module.named_parameters()}, state


class JaxModel:
    def __init__(self, workload):
        self.workload = workload
        params, self.state = workload.init_model_fn(key(0))
        self.params = flatten_dict(params, sep="/")
        self.shapes = flatten_dict(workload.param_shapes, sep="/")
        self.types = flatten_dict(workload.model_params_types, sep="/")
        self.output_keys = list(params)

    def forward(self, fill, batch, mode, smoothing):
        assert fill.keys() == self.params.keys() | flatten_dict(self.state or {}, sep="/").keys()
        params = unflatten_dict(fill, sep="/")
        state = {"batch_stats": params.pop("batch_stats")} if self.state else self.state
        training = mode is ForwardPassMode.TRAIN

        def loss(params, state, batch):
            logits, new = self.workload.model_fn(params, batch, state, mode, key(0), training)
            losses = self.workload.loss_fn(batch["targets"], logits, batch["weights"], smoothing)
            return losses["summed"] / losses["n_valid_examples"], (logits, losses, new)

        function = jax.grad(loss, has_aux=True) if training else loss
        grads, (logits, losses, new) = jax.jit(function)(params, state, batch)
        grads = flatten_dict(grads, sep="/") if training else {}
        return logits, losses, grads, flatten_dict(new or {}, sep="/")


def check_parameters(model, golden):
    rows = golden["params"]
    in_order = list if golden["framework"] == "pytorch" else sorted
    assert in_order(model.params) == in_order(row[0] for row in rows)
    assert sum(p.size for p in model.params.values()) == golden["num_params"]
    for name, shape, kind, mean, stddev in rows:
        values = np.asarray(model.params[name], np.float64)
        assert values.shape == model.shapes[name].shape_tuple == tuple(shape), name
        assert (model.params[name].dtype, model.types[name].name) == (np.float32, kind), name
        # The golden is a sample too. Five standard errors of the difference are allowed.
        error = stddev * math.sqrt(2 / values.size)
        assert values.mean() == pytest.approx(mean, abs=5 * error), name
        assert values.std() == pytest.approx(
            stddev, abs=5 * error / math.sqrt(2) + 1e-3 * stddev
        ), name

    outputs = {name for name in model.output_keys if model.workload.is_output_params(name)}
    forgotten = {"net.layer2.bias"} & model.params.keys()  # The reference leaves it out.
    assert outputs == set(golden["output_params"]) | forgotten


@pytest.mark.parametrize(
    "name", [n if n == "mnist" else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_model_reproduces_the_reference(name, framework):
    golden = json.loads((GOLDEN / f"{name}.{framework}.json").read_text())
    workload = make_workload(name, framework)
    model = {"pytorch": PyTorchModel, "jax": JaxModel}[framework](workload)
    check_parameters(model, golden)

    case = golden["case"]
    fill = {n: rebuild(n, shape, {"offset": o, "scale": s}) for n, shape, o, s in case["fill"]}
    batch = {n: to_framework(rebuild(n, *rest), framework) for n, *rest in case["batch"]}
    # Only gradients need the loose tolerance of the ResNets, where rounding can flip a ReLU.
    loose = case["tolerance"]
    tight = loose | {"rtol": min(loose["rtol"], 1e-3)}

    def check(got, expected, what, tolerance=tight):
        np.testing.assert_allclose(to_numpy(got), expected, **tolerance, err_msg=what)

    def check_losses(losses, expected):
        check(losses["summed"], expected["loss_summed"], "summed")
        check(losses["n_valid_examples"], expected["n_valid_examples"], "count")
        check(losses["per_example"], expected["per_example"], "per example")

    for mode, expected in (
        (ForwardPassMode.EVAL, case["eval"]),
        (ForwardPassMode.TRAIN, case["train"]),
    ):
        smoothing = expected.get("label_smoothing", 0.0)
        logits, losses, grads, state = model.forward(fill, batch, mode, smoothing)
        assert list(logits.shape) == expected["logits_shape"]
        check(to_numpy(logits).ravel()[:32], expected["logits_head"], "logits")
        check(np.linalg.norm(to_numpy(logits)), expected["logits_norm"], "norm of logits")
        check_losses(losses, expected)
        for what, norm in expected.get("grad_norms", {}).items():
            check(np.linalg.norm(to_numpy(grads[what]).astype(float)), norm, what, loose)
        for what, norm in expected.get("state_norms", {}).items():
            check(np.linalg.norm(to_numpy(state[what])), norm, what)

    if soft := case.get("soft_labels"):
        hard = np.eye(1000, dtype=np.float32)[to_numpy(batch["targets"])]
        labels = to_framework(
            soft["mix"] * hard + (1 - soft["mix"]) * np.roll(hard, 1, 0), framework
        )
        check_losses(
            workload.loss_fn(labels, logits, batch["weights"], soft["label_smoothing"]), soft
        )
