"""Checks what the golden figures cannot: batch norm modes, dropout, epsilons and compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from algoperf.spec import ForwardPassMode, ShapeTuple
from algoperf.workloads import registry
from tests.support import key, make_workload, to_framework, to_numpy

pytestmark = pytest.mark.usefixtures("quick_compiles")

TRAIN, EVAL = ForwardPassMode.TRAIN, ForwardPassMode.EVAL
VITS = [name for name in registry.TASKS if name.startswith("imagenet_vit")]


def images(framework, count=4):
    """Returns a batch of random images. The first four are the same whatever the count."""
    pixels = np.random.default_rng(0).normal(1, 2, (count, 32, 32, 3)).astype(np.float32)
    pixels = pixels.transpose(0, 3, 1, 2).copy() if framework == "pytorch" else pixels
    return {"inputs": to_framework(pixels, framework)}


def tiny_vit(name, framework):
    """Returns a tiny ViT whose head is not all zeros, so that its logits depend on the encoder."""
    workload = make_workload(name, framework, tiny=True)
    params, state = workload.init_model_fn(key(0))
    if framework == "pytorch":
        torch.nn.init.normal_(params.head.weight)
    else:
        params["head"]["kernel"] = jax.random.normal(key(1), (32, 1000))
    return workload, params, state


@pytest.fixture(scope="module", params=["pytorch", "jax"])
def resnet(request):
    workload = make_workload("cifar", request.param, tiny=True, stage_sizes=[1])
    return workload, *workload.init_model_fn(key(0))


@pytest.mark.parametrize(
    ("mode", "update", "running", "in_pytorch", "in_jax"),
    [
        (TRAIN, True, None, "batch, updated", "batch, updated"),
        (TRAIN, False, None, "batch, kept", "running, kept"),
        (EVAL, False, None, "running, kept", "running, kept"),
        (EVAL, True, None, "refused", "batch, updated"),
        (TRAIN, False, False, "batch, kept", "batch, kept"),
        (TRAIN, True, True, "batch, updated", "running, kept"),
    ],
)
def test_batch_norm_follows_the_benchmarks_table(resnet, mode, update, running, in_pytorch, in_jax):
    workload, params, state = resnet
    framework = workload.framework
    options = {"use_running_average_bn": running} if framework == "jax" else {}

    def statistics(state):
        buffers = params.buffers() if framework == "pytorch" else jax.tree.leaves(state)
        return [to_numpy(buffer).tolist() for buffer in buffers]

    def forward(count):
        return workload.model_fn(
            params, images(framework, count), state, mode, key(0), update, **options
        )

    before = statistics(state)
    try:
        (alone, _), (among_more, new_state) = forward(4), forward(6)
    except ValueError:
        behaviour = "refused"
    else:
        is_independent = np.allclose(to_numpy(alone), to_numpy(among_more)[:4], atol=1e-6)
        is_kept = statistics(new_state) == before
        behaviour = (
            f"{'running' if is_independent else 'batch'}, {'kept' if is_kept else 'updated'}"
        )
    assert behaviour == (in_pytorch if framework == "pytorch" else in_jax)


@pytest.mark.slow
def test_dropout_rate_takes_effect_on_that_call_and_only_in_training(framework):
    workload, params, state = tiny_vit("imagenet_vit", framework)

    def logits(mode, rate):
        return workload.model_fn(
            params, images(framework), state, mode, key(3), False, dropout_rate=rate
        )[0]

    if framework == "jax":
        logits = jax.jit(logits, static_argnums=0)  # The rate is traced.
    plain = to_numpy(logits(EVAL, 0.0))
    assert not np.allclose(to_numpy(logits(TRAIN, 0.3)), plain, atol=0.01)
    np.testing.assert_allclose(to_numpy(logits(TRAIN, 0.0)), plain, atol=1e-5)
    np.testing.assert_allclose(to_numpy(logits(EVAL, 0.3)), plain, atol=1e-5)


@pytest.mark.parametrize("name", VITS)
def test_vit_drops_after_the_position_and_thrice_in_each_block(name, framework, monkeypatch):
    workload = make_workload(name, framework, tiny=True)
    shapes = []

    def forward(params):
        return workload.model_fn(
            params, images(framework), None, TRAIN, key(0), False, dropout_rate=0.1
        )

    if framework == "pytorch":
        monkeypatch.setattr(
            torch.nn.functional, "dropout", lambda x, p: shapes.append(x.shape) or x
        )
        forward(workload.init_model_fn(key(0))[0])
    else:
        monkeypatch.setattr(
            jax.random, "bernoulli", lambda k, p, shape: shapes.append(shape) or True
        )
        jax.eval_shape(lambda: forward(workload.init_model_fn(key(0))[0]))
    tokens, hidden = (4, 16, 32), (4, 16, 64)
    assert shapes == [tokens, *[tokens, hidden, tokens] * 2]


def test_pytorch_dropout_with_a_tensor_rate_keeps_the_mean():
    from algoperf.workloads.pytorch import dropout

    torch.manual_seed(0)
    outputs = dropout(torch.ones(20_000), torch.tensor(0.25))
    assert outputs.unique().tolist() == pytest.approx([0, 4 / 3])
    assert outputs.mean() == pytest.approx(1, abs=0.02)


def test_jax_dropout_keeps_the_mean():
    from flax import linen as nn

    from algoperf.workloads.jax import dropout

    class Probe(nn.Module):
        """Gives `dropout` a module to take its key from."""

        def __call__(self, x):
            return dropout(self, x, 0.25)

    outputs = np.asarray(Probe().apply({}, jnp.ones(20_000), rngs={"dropout": key(0)}))
    assert set(outputs.tolist()) == {0.0, np.float32(1 / 0.75).item()}
    assert outputs.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", VITS)
def test_every_layer_norm_has_the_benchmarks_epsilon(name):
    from flax import linen as nn

    module, _ = make_workload(name, "pytorch", tiny=True).init_model_fn(key(0))
    in_pytorch = [m.eps for m in module.modules() if isinstance(m, torch.nn.LayerNorm)]
    in_jax = []

    def record_epsilon(call, args, kwargs, context):
        if isinstance(context.module, nn.LayerNorm):
            in_jax.append(context.module.epsilon)
        return call(*args, **kwargs)

    with nn.intercept_methods(record_epsilon):
        jax.eval_shape(make_workload(name, "jax", tiny=True).init_model_fn, key(0))
    assert in_pytorch == in_jax == [1e-6] * (4 + ("post_ln" not in name) + ("map" in name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*VITS, "imagenet_resnet"])
def test_model_compiles_as_one_graph(name):
    workload = make_workload(name, "pytorch", tiny=True)
    module, _ = workload.init_model_fn(key(0))
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        workload.model_fn(compiled, images("pytorch"), None, TRAIN, key(0), True, dropout_rate=0.1)
    assert len(graphs) == 1


def test_a_thousand_integer_labels_are_not_taken_for_one_soft_label(framework):
    workload = make_workload("imagenet_resnet", framework)
    logits = to_framework(5 * np.eye(1000, dtype=np.float32), framework)
    losses = workload.loss_fn(to_framework(np.arange(1000), framework), logits)
    np.testing.assert_allclose(losses["per_example"], np.log(999 + np.exp(5)) - 5, rtol=1e-5)
    assert losses["n_valid_examples"].shape == ()
    assert losses["n_valid_examples"] == 1000


def test_each_init_is_a_fresh_model_that_its_key_decides():
    workload = make_workload("mnist", "pytorch")
    first, again, other = (workload.init_model_fn(key(seed))[0] for seed in (1, 1, 2))
    assert first is not again
    assert torch.equal(first.net.layer1.weight, again.net.layer1.weight)
    assert not torch.equal(first.net.layer1.weight, other.net.layer1.weight)


def test_jax_shapes_and_types_can_be_mapped_together_with_the_parameters():
    workload = make_workload("imagenet_vit_map", "jax", tiny=True)
    with pytest.raises(ValueError, match="init_model_fn"):
        _ = workload.param_shapes
    params, state = jax.eval_shape(workload.init_model_fn, key(0))
    trees = params, workload.param_shapes, workload.model_params_types
    assert all(jax.tree.leaves(jax.tree.map(lambda p, s, _: s == ShapeTuple(p.shape), *trees)))
    assert state == {}
    assert repr(ShapeTuple((3, 4))) == "ShapeTuple((3, 4))"


def test_output_activation_is_a_softmax_for_classifiers(framework):
    workload = make_workload("mnist", framework)
    logits = to_framework(np.log([[1, 3], [1, 1]], dtype=np.float32), framework)
    predictions = workload.output_activation_fn(logits, framework)
    np.testing.assert_allclose(predictions, [[0.25, 0.75], [0.5, 0.5]], rtol=1e-6)
    with pytest.raises(ValueError, match="tensorflow"):
        workload.output_activation_fn(logits, "tensorflow")


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("imagenet_resnet", "1.0", (0.77431, 0.656, 49918, 1996, 195999, 50176)),
        ("imagenet_resnet_gelu", "0.6", (0.76765, 0.6519, 66159, 510, 195999, 50176)),
        ("imagenet_vit_map", "0.5", (0.77113, 0.6523, 77520, 420, 186666, 51200)),
        ("imagenet_vit", "1.0", (0.77309, 0.6519, 64292, 2571, 167999, 51200)),
        ("cifar", "0.5", (0.85, 0.85, 3600, 600, 4883, 5120)),
        ("mnist", "1.0", (0.97, 0.97, 60, 10, 7813, 10000)),
    ],
)
def test_workloads_have_the_figures_of_their_rules(name, version, expected):
    workload = registry.model_class(name, "pytorch")(registry.task_for(name, version))
    targets = (workload.validation_target_value, workload.test_target_value)
    times = (workload.max_allowed_runtime_sec, workload.eval_period_time_sec)
    assert (*targets, *times, workload.step_hint, workload.num_eval_train_examples) == expected


def test_settings_are_read_only_and_a_subclass_may_compute_one_in_a_property():
    class Shortened(registry.model_class("mnist", "pytorch")):
        """Overrides a setting as a workload written for the reference would."""

        @property
        def step_hint(self):
            return self.task.step_hint // 10

    workload = Shortened(registry.task_for("mnist"))
    assert (workload.step_hint, workload.hidden_widths) == (781, (128,))
    with pytest.raises(AttributeError, match="hidden_widths is read-only"):
        workload.hidden_widths = (16,)
