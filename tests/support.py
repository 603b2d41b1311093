"""Small data sets on disk, and ways to drive the command line."""

import contextlib
import csv
import gzip
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from algoperf.cli.main import main
from algoperf.data.images import kernel
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import allocate
from algoperf.workloads import registry
from algoperf.workloads.dataset import open_dataset
from algoperf.workloads.overrides import with_overrides
from tests import fork_server

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
BASELINES = ROOT / "algorithms" / "baselines"
V2 = "imagenetv2-matched-frequency-format-val"
POINT = {
    "learning_rate": 0.01,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "weight_decay": 0.01,
    "warmup_factor": 0.0,
}


def need(present, what):
    """Skips for want of a component, unless this machine is meant to have them all."""
    if not present:
        (pytest.fail if os.environ.get("ALGOPERF_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def read_golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def rebuild(name, shape, recipe):
    """A tensor of a golden case."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    if "values" in recipe:
        return np.array(recipe["values"], np.float32).reshape(shape)
    if "lengths" in recipe:
        return (np.arange(shape[1]) >= np.array(recipe["lengths"])[:, None]).astype(np.float32)
    if "low" in recipe:
        return generator.randint(recipe["low"], recipe["high"], shape)
    return (recipe["offset"] + recipe["scale"] * generator.standard_normal(shape)).astype("float32")


def code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save_if_named(code, folder):
    """A block of the manual is a file if its first line is a comment with just a file name."""
    match = re.match(r"(?:#|//) ([\w/]+\.\w+)\n", code)
    return match and write(folder / match[1], code)


def photo(seed, width=64, height=48):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_imagenet(root, test=True):
    seeds = iter(range(1000))
    synsets = ["n01440764", "n01443537", "n01484850"]
    splits = [("train", synsets, 7), ("val", synsets, 7), (V2, "012", 2 * test)]
    for split, classes, count in splits:
        for name, i in ((name, i) for name in classes for i in range(count)):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            photo(next(seeds), 50 + 9 * i, 80 - 5 * i).save(root / split / name / f"{i}.JPEG")
    return root


def write_idx(folder, prefix, count, compress=True):
    generator = np.random.default_rng(count)
    images = generator.integers(0, 256, (count, 28, 28), np.uint8)
    labels = generator.integers(0, 10, count, np.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        data = (
            struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        )
        path = folder / f"{prefix}-{name}-ubyte{'.gz' if compress else ''}"
        path.write_bytes(gzip.compress(data) if compress else data)
    return images, labels


def write_binary_cifar(folder):
    """Returns the records of the five train batches, each a label and 3072 values."""
    folder.mkdir(parents=True)
    records = np.random.default_rng(0).integers(0, 256, (6, 8, 3073), np.uint8)
    records[..., 0] %= 10
    for name, batch in zip(
        [*(f"data_batch_{n}" for n in "12345"), "test_batch"], records, strict=True
    ):
        (folder / f"{name}.bin").write_bytes(batch.tobytes())
    return records[:5].reshape(40, 3073)


def make_workload(name, framework, data_dir=None, workers=0, **overrides):
    task = with_overrides(registry.task_for(name), overrides)
    workload = registry.model_class(name, framework)(task, InputOptions(workers=workers))
    if data_dir is not None:
        workload.use_dataset(open_dataset(task, DataOptions(data_dir=data_dir)))
    return workload


def opened(name, folder, test_dir=None, inputs=None, **overrides):
    task, inputs = with_overrides(registry.TASKS[name], {"tiny": True} | overrides), inputs or {}
    inputs = InputOptions(**inputs)
    places = {"data_dir": inputs.locate(folder), "test_dir": test_dir and inputs.locate(test_dir)}
    return open_dataset(task, DataOptions(inputs=inputs, **places))


def examples(source, seeds=None):
    out = allocate(source.fields, len(source))
    source.plan(np.arange(len(source)), seeds)(out, WorkerPool(0))
    return out


def labelled_crops(source):
    """In an order of their own, so that two layouts can be compared."""
    out = examples(source)
    return sorted(zip(out["targets"].tolist(), map(bytes, out["inputs"]), strict=True))


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def built_kernel():
    built = kernel.find()
    need(not isinstance(built, str), f"the C kernel, but {built}")
    return built


def command(capsys, *arguments, expect=0):
    status = main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert status == expect, printed.err
    return printed


def key(seed):
    return np.array([seed, seed + 1], np.uint32)


def to_numpy(tensor):
    return np.asarray(tensor.detach() if hasattr(tensor, "detach") else tensor)


def to_framework(array, framework):
    if framework == "pytorch":
        import torch

        return torch.from_numpy(np.asarray(array))
    import jax.numpy as jnp

    return jnp.asarray(array)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


@dataclass
class Result:
    status: int
    out: str
    err: str
    root: Path

    def trial(self, number=1):
        (folder,) = self.root.glob(f"**/trial_{number}")
        return folder

    def json(self, name="summary.json", number=1):
        return json.loads((self.trial(number) / name).read_text())

    def rows(self, name="eval_measurements.csv", number=1):
        return read_rows(self.trial(number) / name)


TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def torchrun(ranks, *more):
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--rdzv-id={uuid.uuid4()}"
    return [*TORCHRUN, f"--nproc-per-node={ranks}", *meeting, *more]


def xla_python():
    path = ROOT / ".venv-xla" / "bin" / "python"
    need(path.exists(), "torch_xla, from `make .venv-xla/installed`")
    return str(path)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def rank_variables(count, env=()):
    if count == 1:
        return [dict(env)]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **dict(env)}
    common |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]


class Processes(list):
    """Commands that run side by side and share one console. None outlives the `with`."""

    def __init__(self, commands, variables=None, cwd=ROOT):
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in "oe")  # noqa: SIM115
        for command, changes in zip(commands, variables or [{}] * len(commands), strict=True):
            env = os.environ | {name: str(value) for name, value in changes.items()}
            streams = {"stdin": subprocess.DEVNULL, "stdout": self._out, "stderr": self._err}
            self.append(subprocess.Popen(command, env=env, cwd=cwd, **streams))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._out.close()
        self._err.close()

    def kill(self):
        for process in (process for process in self if process.poll() is None):
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in (process, *psutil.Process(process.pid).children(recursive=True)):
                    member.kill()
            process.wait()

    def have_ended(self):
        return all(process.poll() is not None for process in self)

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.have_ended(), 300)
        assert condition(), self.finish()[2]

    def finish(self, timeout_sec=900):
        statuses = [process.wait(timeout_sec) for process in self]
        self._out.seek(0)
        self._err.seek(0)
        return statuses, self._out.read(), self._err.read()


class Runner:
    def __init__(self, folder, capsys):
        self.root = folder / "experiments"
        self._capsys = capsys

    def arguments(self, **flags):
        defaults = {
            "framework": "pytorch",
            "workload": "digits",
            "submission_path": "nadamw",
            "experiment_dir": self.root,
            "experiment_name": "study",
            "rng_seed": 1,
            "max_global_steps": 3,
            "input_workers": 0,
        }
        return [
            f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
            for name, value in (defaults | flags).items()
            if value is not None
        ]

    def __call__(self, *more, expect=0, **flags):
        status = main(["run", *self.arguments(**flags), *more])
        return self._result(status, *self._capsys.readouterr(), expect, flags)

    def in_new_process(self, *more, expect=0, env=(), cwd=ROOT, **flags):
        command = self.command(*more, **flags)
        with Processes([command], [dict(env)], cwd) as process:
            return self.result_of(process, expect, **flags)

    def command(self, *more, launcher=(), **flags):
        python = xla_python() if flags.get("device") == "xla" else sys.executable
        return [python, *launcher, str(fork_server.SCRIPT), *self.arguments(**flags), *more]

    def as_ranks(self, count, *more, expect=0, env=(), **flags):
        """Without torchrun, which costs seconds and ends the other ranks by itself."""
        with Processes([self.command(*more, **flags)] * count, rank_variables(count, env)) as ranks:
            return self.result_of(ranks, expect, **flags)

    def result_of(self, processes, expect=0, **flags):
        statuses, out, err = processes.finish()
        assert statuses == [expect] * len(statuses), err
        return self._result(expect, out, err, expect, flags)

    def _result(self, status, out, err, expect, flags):
        assert status == expect, err
        return Result(status, out, err, self.root / flags.get("experiment_name", "study"))


def submission(path, body="", **functions):
    """A submission that changes nothing, but for the given bodies of its functions."""
    bodies = {"init": "return {}", "select": "return next(input_queue)", "update": "pass"}
    init, select, update = (
        textwrap.indent(textwrap.dedent(text), "    ") for text in (bodies | functions).values()
    )
    return write(
        path,
        f"""from algoperf import spec
def get_batch_size(workload_name):
    return 16
def init_optimizer_state(workload, params, model_state, hyperparameters, rng):
{init}
def data_selection(workload, input_queue, state, params, model_state, hyperparameters, step, rng):
{select}
def update_params(workload, current_param_container, current_params_types, model_state,
        hyperparameters, batch, loss_type, optimizer_state, eval_results, global_step, rng):
{update}
    return optimizer_state, current_param_container, model_state
{textwrap.dedent(body)}
""",
    )


def forget_users_modules():
    def is_users(name, module):
        is_package = name.startswith(("_algoperf_user", "submissions", "board", "algorithms"))
        return is_package or "pytest-of-" in str(vars(module).get("__file__"))

    for name in [name for name, module in list(sys.modules.items()) if is_users(name, module)]:
        del sys.modules[name]


def wait_until(condition, timeout_sec=60):
    deadline = time.monotonic() + timeout_sec
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
