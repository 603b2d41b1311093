"""Optimizer states of every shape come back from a checkpoint, or are named at the first step."""

import json
import re
import textwrap

import numpy as np
import pytest

from algoperf.records import checkpoints
from tests import support
from tests.runner.resume.common import as_if_killed, checkpoint_steps, outcome

pytestmark = pytest.mark.usefixtures("quick_compiles")

PYTORCH_HEAD = """
    import collections, copy, dataclasses, enum, functools, random, threading, types
    import numpy as np, torch
    from torch.optim import lr_scheduler as schedulers
    def backward(workload, model, batch, rng):
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        (workload.loss_fn(batch["targets"], logits)["summed"] / 16).backward()
    def descend(model, rate):
        with torch.no_grad():
            for p in model.parameters():
                p -= float(rate) * p.grad
        model.zero_grad()
"""
PYTORCH_STEP = "s, model = optimizer_state, current_param_container\n"
PYTORCH_STEP += "backward(workload, model, batch, rng)\n"
# Each is the module's own code, `init_optimizer_state`, and the rest of a step.
PYTORCH = {
    "optimizer and nested schedulers": (
        "",
        """
        o = torch.optim.AdamW(params.parameters(), 0.01, amsgrad=True)
        parts = [schedulers.LambdaLR(o, lambda t: t / 5), schedulers.CosineAnnealingLR(o, 9)]
        return {"optimizer": o, "scheduler": schedulers.SequentialLR(o, parts, [5]), "n": 0}
        """,
        "s['optimizer'].step(); s['scheduler'].step(); model.zero_grad(); s['n'] += 1",
    ),
    "attributes that state_dict leaves out": (
        """
        class Outer(torch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1})
                self.inner, self.k = torch.optim.SGD(self.param_groups, 0.1, 0.9), 0
            def step(self):
                self.k += 1
                self.param_groups[0]["lr"] = 0.1 / self.k
                self.inner.step()
        """,
        "return Outer(params.parameters())",
        "s.step(); s.zero_grad()",
    ),
    "an optimizer that is made later": (
        "",
        "return {}",
        """
        if global_step % 3 == 0:
            s["o"] = torch.optim.Adam(model.parameters(), 0.01)
            s["s"] = schedulers.StepLR(s["o"], 1, 0.5)
        s["o"].step(); s["s"].step(); model.zero_grad()
        """,
    ),
    "gradients that accumulate": (
        "",
        "return None",
        "if global_step % 3 == 2: descend(model, 0.1)",
    ),
    "views and odd layouts": (
        "",
        "return {'early': torch.zeros(6).bfloat16(), 'p': next(params.parameters()).data}",
        """
        if not global_step:
            s["flat"] = torch.zeros(12)
            s["views"] = [s["flat"][2:8].view(2, 3).T, s["early"][::2]]
        assert s["views"][0].stride() == (1, 3)
        s["views"][0].add_(torch.rand(3, 2)); s["views"][1].add_(0.3); s["p"].mul_(0.9)
        descend(model, (s["flat"].sum() + s["early"].sum()) / 100)
        """,
    ),
    "parameters moved into one buffer": (
        "",
        "return {}",
        """
        descend(model, 0.1)
        if not global_step:
            s["flat"] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            torch.nn.utils.vector_to_parameters(s["flat"], model.parameters())
        s["flat"].mul_(0.9)
        """,
    ),
    "keys, ids and attributes of parameters": (
        "",
        "return collections.defaultdict(dict), {}",
        """
        for p in model.parameters():
            s[0][p]["m"] = s[0][p].get("m", 0) + p.grad
            s[1][id(p)] = s[1].get(id(p), 0) + 1
            p.seen = getattr(p, "seen", 0) + 1
            p.grad = s[0][p]["m"] / s[1][id(p)] / p.seen
        descend(model, 0.1)
        """,
    ),
    "copies of the model": (
        "",
        """
        ema = torch.optim.swa_utils.AveragedModel(params)
        return {'ema': ema, 'old': collections.deque([], 2)}
        """,
        """
        descend(model, 0.1); s["ema"].update_parameters(model)
        s["old"].append(copy.deepcopy(model))
        for p, a, b in zip(*(m.parameters() for m in (model, s["ema"], s["old"][0]))):
            p.data = (p + a + b).data / 3
        """,
    ),
    "a model that replaces the first": (
        "",
        "return {'other': copy.deepcopy(params)}",
        """
        descend(model, 0.1)
        if global_step % 3 == 1:
            current_param_container, s['other'] = s['other'], model
        """,
    ),
    "plain values and generators": (
        """
        Mode = enum.Enum("Mode", "WARM COLD")
        Pair = collections.namedtuple("Pair", "a b")
        @dataclasses.dataclass(frozen=True, slots=True)
        class Record:
            value: object
        TABLE = [{"rate": 0.1}, {"rate": 0.2}]
        """,
        """
        own = [np.random.default_rng(1), random.Random(1), torch.Generator().manual_seed(1)]
        return types.SimpleNamespace(own=own, row=TABLE[0], log=[], point=hyperparameters)
        """,
        """
        s.row = TABLE[global_step % 2]
        draws = s.own[0].random(), s.own[1].random(), torch.rand((), generator=s.own[2]).item()
        s.log.append(Record(Pair(np.float32(sum(draws)), {(1, "a"): {Mode.COLD}, None: 2**70})))
        s.odd = [float("inf"), 1j, b"\\xff", range(3), np.eye(2), torch.float16, Record]
        assert all(r.value.b == {(1, "a"): {Mode.COLD}, None: 2**70} for r in s.log)
        assert type(s.log[0].value.a) is np.float32 and s.point is hyperparameters
        descend(model, TABLE[0]["rate"] * sum(r.value.a for r in s.log) / 10)
        """,
    ),
    "a submission that restarts itself": (
        "",
        """
        o, start = torch.optim.Adam(params.parameters(), 0.01), random.random()
        return {"o": o, "s": schedulers.LambdaLR(o, lambda t, k=2: start / (k + t))}
        """,
        """
        s["o"].step(); s["s"].step(); model.zero_grad()
        if global_step % 3 == 1:
            optimizer_state = init_optimizer_state(workload, model, None, None, rng)
        """,
    ),
    "odd corners": (
        "",
        """
        params.register_buffer("count", torch.zeros(()), persistent=False)
        return types.SimpleNamespace(warm=True, draw=random.Random(0).random)
        """,
        """
        descend(model, s.draw() / model.count.add_(1) / (1 + hasattr(s, "warm")))
        vars(s).pop("warm", None)
        """,
    ),
    "a closure's variables": (
        "",
        """
        count, history = 0, []
        def rate():
            nonlocal count
            count += 1
            history.append(count)
            return 1 / sum(history)
        return functools.partial(rate)
        """,
        "descend(model, s())",
    ),
    "views of parameters, with and without a graph": (
        "",
        "with torch.no_grad(): return {'early': next(params.parameters()).view(-1)}",
        """
        *_, weight, bias = model.parameters()
        if not global_step:
            s["row"] = weight[1]
            with torch.no_grad():
                s["late"] = weight.T
        s["row"].square().sum().backward()
        descend(model, 0.1)
        with torch.no_grad():
            s["early"].mul_(0.9); s["late"].mul_(0.8)
        """,
    ),
    "tensors whose graph is never used": (
        "",
        "return {'mean': torch.zeros(10), 'copies': [p.clone() for p in params.parameters()]}",
        """
        *_, bias = model.parameters()
        assert s["mean"].requires_grad == bool(global_step)
        s["mean"].add_(bias); s["norm"] = s.get("norm", 0) + bias.norm()
        descend(model, (s["norm"] + s["mean"].sum()).detach() / 100)
        """,
    ),
    "parameters and buffers that training ties": (
        "",
        """
        params.register_buffer("count", torch.zeros(2))
        params.twin = torch.nn.Parameter(next(params.parameters()).detach().clone())
        return {}
        """,
        """
        model.twin.grad = torch.zeros_like(model.twin)
        descend(model, 0.1 / (1 + model.count.sum()))
        if not global_step:
            model.twin.data = next(model.net.parameters()).data
            s["flat"] = torch.zeros(4); model.count = s["flat"][1:3]
        s["flat"].add_(1); model.twin.data.mul_(0.9)
        """,
    ),
    "keys that are addresses": (
        "",
        "own = torch.ones(3); return {'own': own, 'table': {id(own): [1], 5_000_000: [1]}}",
        """
        if not global_step:
            s["row"], s["late"] = next(model.parameters()).data[1], torch.ones(2)
            s["keys"] = [s["row"].data_ptr(), id(s["late"])]
            s["table"] |= {(key, "step"): [1] for key in s["keys"]}
        assert s["keys"] == [s["row"].data_ptr(), id(s["late"])]
        for key in (id(s["own"]), 5_000_000, *((key, "step") for key in s["keys"])):
            s["table"][key][0] += 1
        descend(model, 1 / sum(count for count, in s["table"].values()))
        """,
    ),
    "NumPy's views and a sparse tensor": (
        "",
        "return {'flat': np.zeros((3, 4))}",
        """
        if not global_step:
            s["views"] = s["flat"][::-1, 1::2].T, next(model.parameters()).detach()[2:].T.numpy()
        s["views"][0][0] += np.arange(3); s["views"][1][:5] *= 0.9
        s["sparse"] = torch.rand(4).round().to_sparse() + s.get("sparse", torch.ones(4).to_sparse())
        descend(model, 1 / (s["flat"][0].sum() + s["sparse"].sum()))
        """,
    ),
    "attributes of layers, and what hooks have captured": (
        "",
        """
        params.net.scale, params.net.history = 1.0, []
        def damping(count=0):
            def hook(*arguments):
                nonlocal count
                count += 1
                next(params.parameters()).data.mul_(1 - 0.1 / count)
            return hook
        next(params.parameters()).register_post_accumulate_grad_hook(damping())
        (o := torch.optim.SGD(params.parameters(), 0.1)).register_step_post_hook(damping())
        return o
        """,
        """
        net = model.net
        net.scale *= 0.9; net.history.append(net.scale)
        net.noise = getattr(net, "noise", 0) + torch.rand(())
        s.param_groups[0]["lr"] = float(sum(net.history) + net.noise) / 100
        s.step(); s.zero_grad()
        """,
    ),
    "an object that saves itself": (
        """
        class Rates:
            def __init__(self):
                self.load_state_dict({"used": 0})
                self.left_out, self.odd = 0, torch.ones(2, dtype=torch.cfloat).conj()
            def __next__(self):
                self.used += 1; self.left_out += 1
                return next(self.rates) / self.left_out
            def state_dict(self):
                return {"used": self.used}
            def load_state_dict(self, state):
                self.used = state["used"]
                self.rates = (1 / t for t in range(self.used + 1, 99))
        """,
        "return [Rates()]",
        "descend(model, next(s[0]))",
    ),
}

JAX_HEAD = """
    import flax, jax, jax.numpy as jnp, optax
    def gradient(workload, params, batch, rng):
        def loss(params):
            mode = spec.ForwardPassMode.TRAIN
            logits, _ = workload.model_fn(params, batch, None, mode, rng, True)
            return workload.loss_fn(batch["targets"], logits)["summed"] / 16
        return jax.grad(loss)(params)
    gradient = jax.jit(gradient, static_argnums=0)
"""
JAX_STEP = (
    "s, p = optimizer_state, current_param_container\ng = gradient(workload, p, batch, rng)\n"
)
JAX = {
    "optax beside its closure": (
        "",
        """
        adam = optax.inject_hyperparams(optax.adam, "mu_dtype")(0.01, mu_dtype=jnp.bfloat16)
        mask = jax.tree.map(lambda p: p.ndim > 1, params)
        rule = optax.MultiSteps(optax.chain(optax.masked(optax.trace(0.9), mask), adam), 3)
        return rule.init(params), jax.jit(rule.update, donate_argnums=1)
        """,
        """
        updates, inner = s[1](g, s[0], p)
        optimizer_state, current_param_container = (inner, s[1]), optax.apply_updates(p, updates)
        """,
    ),
    "optax that is made again": (
        "",
        """
        schedule = optax.warmup_cosine_decay_schedule(0, float(rng[0] % 7 + 1) / 100, 1, 9)
        return (rule := optax.adamw(schedule)).init(params), rule.update
        """,
        """
        updates, inner = s[1](g, s[0], p)
        optimizer_state, current_param_container = (inner, s[1]), optax.apply_updates(p, updates)
        if global_step % 3 == 1:
            optimizer_state = init_optimizer_state(workload, p, None, None, rng)
        """,
    ),
    "classes, keys and weak types": (
        """
        @flax.struct.dataclass
        class State:
            key: object
            scale: object
            name: str = flax.struct.field(pytree_node=False)
        """,
        """
        zeros = jax.tree.map(jnp.zeros_like, params)
        own = State(jax.random.key(1), jnp.full(3, 0.5), "a")
        count = jax.new_ref(jnp.zeros(()))
        rest = {"cold": flax.core.freeze({}), "count": count, "read": lambda: count[...]}
        return {"own": own, "m": zeros, "v": zeros, "first": params, **rest}
        """,
        """
        assert (s["own"].scale * jnp.ones(3, jnp.bfloat16)).dtype == jnp.bfloat16
        s["count"][...] += 1
        assert s["read"]() == global_step + 1
        key, noise = jax.random.split(s["own"].key)
        s["own"] = s["own"].replace(key=key, scale=s["own"].scale * 0.9)
        s["m"] = jax.tree.map(lambda m, g: m + g * jax.random.uniform(noise), s["m"], g)
        s["cold"] = flax.core.freeze({"rate": s["cold"].get("rate", 0.0) + s["own"].scale[0]})
        rule = lambda p, m, v, first: (p + first) / 2 - s["cold"]["rate"] * (m + v)
        current_param_container = jax.tree.map(rule, p, s["m"], s["v"], s["first"])
        """,
    ),
}
JAX_MARKS = pytest.mark.slow, pytest.mark.full, pytest.mark.slow
FLAGS = {"hparams": "{}", "max_global_steps": 9, "eval_every_steps": 9, "checkpoint_every_steps": 2}
FLAGS["workload_config"] = {"max_allowed_runtime_sec": 600}  # A busy machine must not run out.


def reasons_from_resuming(result):
    return [reason for reason in result.json()["unofficial"] if "resumed" in reason]


def flags_for(folder, framework, body, init, update):
    head, step = {"pytorch": (PYTORCH_HEAD, PYTORCH_STEP), "jax": (JAX_HEAD, JAX_STEP)}[framework]
    body, update = textwrap.dedent(head) + textwrap.dedent(body), step + textwrap.dedent(update)
    path = support.submission(folder / "s.py", body, init=init, update=update)
    return {"framework": framework, "submission_path": path, **FLAGS}


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        *(("pytorch", name) for name in PYTORCH),
        *(pytest.param("jax", name, marks=mark) for name, mark in zip(JAX, JAX_MARKS, strict=True)),
    ],
)
@pytest.mark.slow
def test_a_state_comes_back_whole_and_again_from_a_resumed_trial(run, tmp_path, framework, name):
    flags = flags_for(tmp_path, framework, *(PYTORCH | JAX)[name])
    result = run(**flags)
    expected = outcome(result)
    assert "heckpoints" not in result.err
    for step in (4, 8):
        as_if_killed(result, step)
        result = run(resume_last_run=True, **flags)
        assert f"resumes from step {step}" in result.err
        assert not reasons_from_resuming(result)
        assert outcome(result) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("init", "update", "name"),
    [
        (
            "return {'a': [(1 / t for t in range(1, 99))]}",
            "rate = next(s['a'][0])",
            "['a'][0] (a gen",
        ),
        ("return {}", "rate = s.setdefault('f', lambda: 0.1)()", "['f'] (a function that init_"),
        (
            "o = torch.optim.SGD(params.parameters(), 0.1); o.rates = iter([0.1] * 9); return o",
            "rate = next(s.rates)",
            ".rates (a list_iterator)",
        ),
        ("return iter([0.1] * 9).__next__", "rate = s()", ".__self__ (a list_iterator)"),
        ("return [threading.local()]", "rate = 0.1", "[0] (a _local)"),
        (
            "return functools.reduce(lambda a, _: [a], range(500), [])",
            "rate = 0.1",
            "over 100 deep",
        ),
    ],
)
def test_what_cannot_be_saved_is_named_at_the_first_step_and_never_guessed(
    run, tmp_path, init, update, name
):
    flags = flags_for(tmp_path, "pytorch", "", init, f"{update}\ndescend(model, rate)")
    result = run(**flags)
    expected, (before_first_eval, *_) = outcome(result), result.err.split("Time since start")
    assert "Checkpoints cannot hold optimizer_state" in before_first_eval
    assert name in before_first_eval
    assert result.err.count("Checkpoints cannot hold") == 1
    as_if_killed(result, 4)
    result = run(resume_last_run=True, **flags)
    assert "starts again from its first step" in result.err
    assert outcome(result) == expected


def test_a_lock_and_a_changing_global_are_named_but_do_not_stop_a_resume(run, tmp_path):
    update = "G['n'] += 1; C.n += 1\nwith s['guard']: descend(model, 0.1)"
    body = "G = {'n': 0}\nclass C: n = 0"
    flags = flags_for(tmp_path, "pytorch", body, "return {'guard': threading.Lock()}", update)
    result = run(**flags)
    assert "do not hold optimizer_state['guard'] (a lock)" in result.err
    assert "changes its class attribute C.n, its global G, which" in result.err
    assert not reasons_from_resuming(result)
    expected = outcome(result)
    as_if_killed(result, 4)
    result = run(resume_last_run=True, **flags)
    assert outcome(result) == expected
    assert reasons_from_resuming(result) == [
        "it was resumed at step 4, and the checkpoint did not hold its class attribute C.n, "
        "its global G"
    ]


@pytest.mark.parametrize(
    ("init", "update", "reason"),
    [
        (
            "return {}",
            """
            *_, bias = model.parameters()
            if global_step: s["sum"].backward(retain_graph=True)
            else: s["sum"] = bias.sum()
            """,
            "a backward pass reached a tensor whose graph no checkpoint can hold",
        ),
        (
            "return {}",
            "if not global_step: model.net.register_forward_hook(lambda _, x, y: 2 * y)",
            "the checkpoint did not hold the code or the hooks of the layer 'net'",
        ),
        (
            "return torch.optim.SGD(params.parameters(), 0.1)",
            """
            if not global_step: s.register_step_pre_hook(lambda *_: model.zero_grad(False))
            s.step()
            """,
            "the checkpoint did not hold the hooks of optimizer_state",
        ),
    ],
    ids=["a graph", "a layer's hook", "an optimizer's hook"],
)
@pytest.mark.slow
def test_a_resume_that_ends_with_other_bits_says_why(run, tmp_path, init, update, reason):
    update = textwrap.dedent(update) + "\ndescend(model, 0.1)"
    flags = flags_for(tmp_path, "pytorch", "", init, update)
    result = run(**flags)
    assert not reasons_from_resuming(result)
    unbroken = outcome(result)
    as_if_killed(result, 4)
    result = run(resume_last_run=True, **flags)
    assert outcome(result) != unbroken
    assert reasons_from_resuming(result) == [f"it was resumed at step 4, and {reason}"]
    assert result.err.count(f"The trial is unofficial: it was resumed at step 4, and {reason}") == 1


LIBRARY = """
    import pickle, torch
    class Average:
        value = 0.0
    def make_counter(count=0):
        def counter():
            nonlocal count
            count += 1
            return count
        return counter
    class Library(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params, 0.1)
            self.counter = make_counter()
        def step(self):
            average = vars(self).setdefault("average", Average())
            average.value += 1 / self.counter()
            self.param_groups[0]["lr"] = 0.1 / average.value
            super().step()
        def state_dict(self):
            return super().state_dict() | {"extra": {"schedule": pickle.dumps(None)}}
        def load_state_dict(self, state):
            pickle.loads(state["extra"]["schedule"])
            super().load_state_dict(state)
"""


@pytest.fixture
def library_flags(tmp_path, monkeypatch):
    """Returns the flags for a submission whose optimizer is from an installed library."""
    monkeypatch.syspath_prepend(support.write(tmp_path / "site-packages/own.py", LIBRARY).parent)
    init = "return own.Library(params.parameters())"
    return flags_for(tmp_path, "pytorch", "import own", init, "s.step(); s.zero_grad()")


def test_a_librarys_closures_and_later_objects_come_back(run, library_flags):
    result = run(**library_flags)
    expected = outcome(result)
    as_if_killed(result, 4)
    result = run(resume_last_run=True, **library_flags)
    assert "resumes from step 4" in result.err
    assert outcome(result) == expected


def test_a_library_is_not_handed_a_pickle_from_a_checkpoint(run, library_flags):
    def mapping(key, node):
        blank = {"kind": "mapping", "class": ["builtins", "dict", ""], "core": {}, "number": 1}
        return blank | {"members": {"": {"entries": [[key, node]]}}}

    other_pickle = {"kind": "bytes", "core": {"": "80044b012e"}, "members": {}, "number": 2}
    members = {"state_dict()": mapping("extra", mapping("schedule", other_pickle))}
    node = BLANK | {"kind": "state_dict", "was": "optimizer_state", "members": members}
    result = run(**library_flags)
    as_if_killed(result, 4)
    forge(result.trial() / "checkpoint_4", "state.npz", with_state(node))
    assert "it has a pickle" in run(resume_last_run=True, expect=2, **library_flags).err


def test_memory_that_a_late_tensor_takes_from_numpy_is_named(run, tmp_path):
    update = "s.setdefault('tensor', torch.from_numpy(s['array'][1:]))"
    flags = flags_for(tmp_path, "pytorch", "", "return {'array': np.zeros(3)}", update)
    assert "cannot hold the memory that a tensor shares through" in run(**flags).err


def test_a_checkpoint_that_can_be_resumed_is_kept_beside_later_ones_that_cannot(run, tmp_path):
    update = "descend(model, 0.1)\nif global_step == 4: s['late'] = iter(())"
    flags = flags_for(tmp_path, "pytorch", "", "return {}", update)
    assert checkpoint_steps(run(save_intermediate_checkpoints=False, **flags).root) == [4, 9]


def test_a_function_of_ours_is_found_after_a_release_has_moved_its_line(run, tmp_path):
    init = "return [common.cosine_after(0.1, 2, 9)]"
    update = "descend(model, s[0](global_step)); s[0] = common.cosine_after(s[0](3), 2, 9)"
    flags = flags_for(tmp_path, "pytorch", "from algoperf.training import common", init, update)
    result = run(**flags)
    expected = outcome(result)
    as_if_killed(result, 4)

    def with_other_lines(arrays):
        tree, count = re.subn(rb"common\.py:\d+:", b"common.py:1:", arrays["tree"].tobytes())
        assert count == 2  # The schedule, and the shape of its decay.
        return arrays | {"tree": np.frombuffer(tree, np.uint8)}

    forge(result.trial() / "checkpoint_4", "state.npz", with_other_lines)
    result = run(resume_last_run=True, **flags)
    assert "resumes from step 4" in result.err
    assert outcome(result) == expected


@pytest.mark.parametrize(
    ("body", "init", "file"),
    [
        (
            "def make():\n    up = lambda: 1\n    down = lambda: -1\n    return up, down",
            "return [make()]",
            "s",
        ),
        ("make = lambda: functools.lru_cache(2)", "return [make()]", "functools"),
    ],
    ids=["two functions of one name", "a library's function"],
)
def test_a_function_that_has_moved_is_never_guessed(run, tmp_path, body, init, file):
    update = "descend(model, 0.1); s[0] = make()"
    flags = flags_for(tmp_path, "pytorch", body, init, update)
    result = run(**flags)
    as_if_killed(result, 4)

    def with_other_lines(arrays):
        tree = re.sub(rb"\.py:\d+:", b".py:1:", arrays["tree"].tobytes())
        return arrays | {"tree": np.frombuffer(tree, np.uint8)}

    forge(result.trial() / "checkpoint_4", "state.npz", with_other_lines)
    refusal = run(resume_last_run=True, expect=2, **flags).err
    assert f"of {file}.py, which init_optimizer_state no longer makes" in refusal


def forge(folder, name, change):
    """Changes the arrays of a checkpoint's file, and its checksums to match."""
    arrays = checkpoints.unpack((folder / name).read_bytes())
    np.savez(folder / name, **change(arrays))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["files"][name] = checkpoints.sha256((folder / name).read_bytes())
    fields = {key: manifest[key] for key in ("files", "progress")}
    manifest["sha256"] = checkpoints.sha256(json.dumps(fields).encode())
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def with_state(node):
    def change(arrays):
        tree = json.loads(arrays["tree"].tobytes()) | {"optimizer_state": node}
        return arrays | {"tree": np.frombuffer(json.dumps(tree).encode(), np.uint8)}

    return change


BLANK = {"kind": "object", "core": {}, "members": {}, "number": 0}


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("state.npz", with_state({"named": ["os", "system", ""]}), "it names os.system"),
        (
            "state.npz",
            with_state(BLANK | {"class": ["subprocess", "Popen", ""]}),
            "subprocess.Popen",
        ),
        ("model.npz", lambda a: {f"module.{k}": v for k, v in a.items()}, "nothing for net.layer1"),
        (
            "model.npz",
            lambda a: {k: v[:1] for k, v in a.items()},
            "for net.layer1.weight, which is",
        ),
        ("model.npz", lambda a: a | {"x": np.array([print], object)}, "model.npz is not plain"),
    ],
)
@pytest.mark.usefixtures("new_interpreters")  # So that subprocess.Popen is the real one.
def test_a_checkpoint_that_names_code_or_does_not_fit_is_an_error(run, name, change, expected):
    result = run()
    forge(result.trial() / "checkpoint_3", name, change)
    finished = result.json()
    refusal = run(resume_last_run=True, max_global_steps=4, expect=2).err
    assert result.json() == finished
    assert "does not fit this run" in refusal
    assert expected in refusal
