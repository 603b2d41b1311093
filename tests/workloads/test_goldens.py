"""Checks every model against golden figures that were computed with the reference's."""

import itertools
import math

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

from algoperf.data.pipeline.batches import nested
from algoperf.spec import ForwardPassMode
from algoperf.workloads.common.speech.wer import collapsed
from tests.support import GOLDEN, key, make_workload, read_golden, rebuild, to_framework, to_numpy

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAMES = sorted(path.name.split(".")[0] for path in GOLDEN.glob("*.jax.json"))
SAMPLED_VOCABULARY = 4096  # In place of Criteo's table of 2 GB.
# For these, the reference's `is_output_params` names no layer, or the wrong one.
TRUE_OUTPUT_LAYERS = {
    "mnist.pytorch": "net.layer2",
    **{f"criteo1tb{suffix}.pytorch": "top_mlp.9" for suffix in ("", "_test", "_embed_init")},
    "criteo1tb_layernorm.pytorch": "top_mlp.13",
    "criteo1tb_resnet.pytorch": "top_mlp.4.module.0",
    "fastmri_model_size.pytorch": "up_conv.2.1",
    **{f"ogbg{suffix}.jax": "Dense_15" for suffix in ("", "_gelu", "_silu")},
    "ogbg_model_size.jax": "Dense_18",
    "finewebedu_lm.pytorch": "embed_tokens",
    "finewebedu_lm.jax": "embed",
}
# These take long to compile in JAX, and differ in one switch from a model of the routine tests.
RARE = {"fastmri_layernorm", "fastmri_tanh", "fastmri_model_size", "criteo1tb_test"}
RARE |= {"ogbg_model_size", "ogbg_gelu", "ogbg_silu"}
RARE |= {"imagenet_vit_glu", "imagenet_vit_map", "imagenet_vit_post_ln", "imagenet_resnet_gelu"}
RARE |= {"imagenet_resnet_silu", "imagenet_resnet_large_bn_init"}

SPEECH = [name for name in NAMES if name.startswith("librispeech")]
BASE_SPEECH = {"librispeech_conformer", "librispeech_deepspeech"}
RARE |= set(SPEECH) - BASE_SPEECH
SPEECH_ENTRIES = {
    "inputs": "inputs/values",
    "input_paddings": "inputs/paddings",
    "targets": "targets/values",
    "target_paddings": "targets/paddings",
}

TEXT = [name for name in NAMES if name.startswith(("wmt", "finewebedu"))]
RARE |= {"wmt_post_ln", "wmt_attention_temp", "wmt_glu_tanh"}


def batch_entry(name, shape, recipe):
    array = rebuild(name, shape, recipe)
    if name in ("inputs/senders", "inputs/receivers", "inputs/n_node", "inputs/n_edge"):
        return array.astype(np.int64)
    return array if name == "targets" and len(shape) == 1 else array.astype(np.float32)


def full_size_shapes(name, framework):
    """Returns the shapes of the full-size model's parameters, without allocating any."""
    workload = make_workload(name, framework)
    if framework == "jax":
        params = flatten_dict(jax.eval_shape(workload.init_model_fn, key(0))[0], sep="/")
    else:
        with torch.device("meta"):
            params = dict(workload.build_model().named_parameters())
    return {name: list(p.shape) for name, p in params.items()}


def with_smaller_table(golden):
    """Returns the golden figures as they would be for a table of SAMPLED_VOCABULARY rows.

    Such a table's initial values are larger, by the square root of the ratio of the sizes.
    """
    ratio = make_workload(golden["workload"], "jax").vocab_size // SAMPLED_VOCABULARY
    factor = 1 if golden["workload"].endswith("embed_init") else math.sqrt(ratio)
    rows = [
        [name, [shape[0] // ratio, shape[1]], param_type, mean * factor, stddev * factor]
        if name.startswith("embedding_")
        else [name, shape, param_type, mean, stddev]
        for name, shape, param_type, mean, stddev in golden["params"]
    ]
    return golden | {"params": rows, "num_params": sum(math.prod(row[1]) for row in rows)}


class Kinks(torch.overrides.TorchFunctionMode):
    """Finds ReLU inputs that rounding could put on either side of zero, and can flip one."""

    def __init__(self, flipped=None):
        super().__init__()
        self.flipped, self.near_zero, self.calls = flipped, [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.relu:
            return function(*args, **kwargs or {})
        self.calls += 1
        x = args[0]
        on = x > 0
        for index in map(tuple, ((x != 0) & (x.abs() < 5e-6)).nonzero().tolist()):
            self.near_zero.append((self.calls, index))
            on[index] ^= self.near_zero[-1] == self.flipped
        return x * on


class PyTorchModel:
    """Gives the tests one interface to a PyTorch workload's parameters and passes."""

    def __init__(self, workload):
        self.workload = workload
        self.module, state = workload.init_model_fn(key(0))
        assert state is None
        self.params = {name: to_numpy(p) for name, p in self.module.named_parameters()}
        self.shapes, self.types = workload.param_shapes, workload.model_params_types
        self.output_keys = list(self.params)

    def forward(self, fill, batch, mode, smoothing):
        """Returns the logits, losses, gradients and new state, with `fill` as the weights."""
        state = {k: v for k, v in self.module.state_dict().items() if "num_batches" not in k}
        state.pop("lm_head.weight", None)  # It is the embedding.
        assert state.keys() == fill.keys()
        for name, tensor in state.items():
            tensor.copy_(torch.as_tensor(fill[name]))
        self.module.zero_grad()
        training = mode is ForwardPassMode.TRAIN
        logits, _ = self.workload.model_fn(
            self.module, batch, None, mode, key(0), training, dropout_rate=0.0
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch["weights"], smoothing)
        assert jax.tree.leaves(logits)[0].requires_grad == training
        if training:
            (losses["summed"] / losses["n_valid_examples"]).backward()
        return logits, losses, {k: p.grad for k, p in self.module.named_parameters()}, state


class JaxModel:
    """Gives the tests the same interface to a JAX workload."""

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
            logits, new = self.workload.model_fn(
                params, batch, state, mode, key(0), training, dropout_rate=0.0
            )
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
    for name, shape, param_type, mean, stddev in rows:
        values = np.asarray(model.params[name], np.float64)
        assert values.shape == model.shapes[name].shape_tuple == tuple(shape), name
        assert (model.params[name].dtype, model.types[name].name) == (np.float32, param_type), name
        if name.endswith("attn_scale"):
            assert values == pytest.approx(mean, abs=1e-4), name
            continue
        if values.size == 1 and mean:  # One draw has no spread. It is Criteo's last bias, N(0, 1).
            assert 0 < abs(values.item()) < 5, name
            continue
        # The golden is a sample too. Five standard errors of the difference are allowed.
        error = stddev * math.sqrt(2 / values.size)
        assert values.mean() == pytest.approx(mean, abs=5 * error), name
        assert values.std() == pytest.approx(
            stddev, abs=5 * error / math.sqrt(2) + 1e-3 * stddev
        ), name

    outputs = {name for name in model.output_keys if model.workload.is_output_params(name)}
    layer = TRUE_OUTPUT_LAYERS.get(f"{golden['workload']}.{golden['framework']}")
    true_outputs = {name for name in model.output_keys if layer in (name, name.rpartition(".")[0])}
    assert outputs == (true_outputs if layer else set(golden["output_params"])) != set()


def gradient_norms(grads, golden):
    return {name: np.linalg.norm(to_numpy(grads[name]).astype(float)) for name in golden}


def norms_past_each_kink(model, inputs, golden):
    """Yields the gradient norms with each doubtful ReLU flipped in turn.

    The gradient jumps where a ReLU's input is zero, and CPUs differ in the side that they land on.
    """
    with Kinks() as kinks:
        model.forward(*inputs)
    for kink in kinks.near_zero[:10]:
        with Kinks(kink):
            grads = model.forward(*inputs)[2]
        yield gradient_norms(grads, golden)


def case_of(name, framework):
    mark = pytest.mark.full if framework == "jax" and name in RARE else pytest.mark.slow
    return pytest.param(name, framework, marks=() if name == "mnist" else mark)


@pytest.mark.parametrize(
    ("name", "framework"), [case_of(name, f) for f in ("pytorch", "jax") for name in NAMES]
)
def test_model_reproduces_the_reference(name, framework):
    golden = read_golden(f"{name}.{framework}")
    case, model_class = golden["case"], {"pytorch": PyTorchModel, "jax": JaxModel}[framework]
    if is_speech := name in SPEECH:
        case["config"]["use_specaug"] = False
    elif name in TEXT:
        if framework == "pytorch":
            assert full_size_shapes(name, framework) == {row[0]: row[1] for row in golden["params"]}
    elif "vocab_size" in case["config"]:
        shapes = full_size_shapes(name, framework)
        assert shapes == {row[0]: row[1] for row in golden["params"]}
        assert sum(map(math.prod, shapes.values())) == golden["num_params"]
        sample = model_class(make_workload(name, framework, vocab_size=SAMPLED_VOCABULARY))
        check_parameters(sample, with_smaller_table(golden))
    model = model_class(workload := make_workload(name, framework, **case["config"]))
    if not case["config"]:
        check_parameters(model, golden)

    fill = {n: rebuild(n, shape, {"offset": o, "scale": s}) for n, shape, o, s in case["fill"]}
    batch = {row[0]: to_framework(batch_entry(*row), framework) for row in case["batch"]}
    if name in TEXT:
        batch = {k: to_framework(to_numpy(a).astype(int), framework) for k, a in batch.items()}
    if is_speech:
        batch = {SPEECH_ENTRIES[name]: array for name, array in batch.items()} | {"weights": None}
    batch = nested(batch)
    # Only gradients need the loose tolerance of the ResNets, where rounding can flip a ReLU.
    loose = case["tolerance"]
    tight = loose | {"rtol": min(loose["rtol"], 1e-3)}

    def check(actual, expected, what, tolerance=tight):
        np.testing.assert_allclose(to_numpy(actual), expected, **tolerance, err_msg=what)

    def check_losses(losses, expected):
        check(losses["summed"], expected["loss_summed"], "summed")
        check(losses["n_valid_examples"], expected["n_valid_examples"], "count")
        check(to_numpy(losses["per_example"]).ravel()[:32], expected["per_example"], "per example")

    for mode, expected in (
        (ForwardPassMode.EVAL, case["eval"]),
        (ForwardPassMode.TRAIN, case["train"]),
    ):
        smoothing = expected.get("label_smoothing", 0.0)
        logits, losses, grads, state = model.forward(fill, batch, mode, smoothing)
        values, paddings = map(to_numpy, logits) if is_speech else (to_numpy(logits), None)
        assert list(values.shape) == expected["logits_shape"]
        check(values.ravel()[:32], expected["logits_head"], "logits")
        if is_speech:  # Padded frames hold arbitrary values.
            assert (1 - paddings).sum(1).tolist() == expected["valid_frames"]
            check(np.linalg.norm(values[paddings == 0]), expected["logits_norm_valid"], "norm")
        elif name in TEXT:  # So do padded tokens.
            valid = values[to_numpy(batch["weights"]) > 0]
            check(np.linalg.norm(valid), expected["logits_norm_valid"], "norm")
        else:
            check(np.linalg.norm(values), expected["logits_norm"], "norm of logits")
        for row, ids in enumerate(expected.get("greedy", []) if is_speech else []):
            assert collapsed(values[row, paddings[row] == 0].argmax(1)) == ids
        check_losses(losses, expected)
        for what, norm in expected.get("state_norms", {}).items():
            check(np.linalg.norm(to_numpy(state[what])), norm, what)
        for what, norm in expected.get("state_change_norms", {}).items():
            check(np.linalg.norm(to_numpy(state[what]) - fill[what]), norm, what, {"rtol": 0.01})
        if expected_norms := expected.get("grad_norms"):
            norms = gradient_norms(grads, expected_norms)
            flipped_norms = norms_past_each_kink(
                model, (fill, batch, mode, smoothing), expected_norms
            )
            for candidate in itertools.chain([norms], flipped_norms):
                if np.allclose([*candidate.values()], [*expected_norms.values()], **loose):
                    break
            else:
                for what, norm in expected_norms.items():
                    check(norms[what], norm, what, loose)

    if decode := case.get("decode"):
        short = make_workload(
            name, framework, **case["config"], max_length=decode["max_decode_len"]
        )
        params = model.module if framework == "pytorch" else unflatten_dict(fill, sep="/")
        translations = short.translate(
            params, np.array(decode["inputs"], np.int32), decode["eos_id"]
        )
        assert [translation.ids for translation in translations.values()] == decode["outputs"]

    if soft := case.get("soft_labels"):
        hard = np.eye(1000, dtype=np.float32)[to_numpy(batch["targets"])]
        labels = to_framework(
            soft["mix"] * hard + (1 - soft["mix"]) * np.roll(hard, 1, 0), framework
        )
        check_losses(
            workload.loss_fn(labels, logits, batch["weights"], soft["label_smoothing"]), soft
        )


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        pytest.param(name, f, marks=pytest.mark.slow if is_routine else pytest.mark.full)
        for f in ("pytorch", "jax")
        for name in SPEECH + TEXT
        for is_routine in [f == "pytorch" and name in BASE_SPEECH]
    ],
)
def test_full_size_model_has_the_references_parameters(name, framework):
    model_class = {"pytorch": PyTorchModel, "jax": JaxModel}[framework]
    check_parameters(
        model_class(make_workload(name, framework)), read_golden(f"{name}.{framework}")
    )
