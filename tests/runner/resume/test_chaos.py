"""Runs that are killed at random moments end where an unbroken run ends.

ALGOPERF_CHAOS_KILLS sets the number of kills in each case of the long test.
"""

import collections
import contextlib
import itertools
import os
import random
import time

import pytest

from tests import support
from tests.runner.resume.common import RESTLESS, checkpoint_steps, outcome
from tests.support import Processes

BACK_ENDS = {
    "pytorch": (1, {}),
    "jax": (1, {"framework": "jax"}),
    "four ranks": (4, {}),
    "xla": (1, {"device": "xla"}),
    "two jax hosts": (2, {"framework": "jax"}),
}
DEVICES = {"CPU_NUM_DEVICES": "2"}
STEPS_PER_KILL, MAX_STEPS = 8, 100


@pytest.fixture
def data(imagenet, tmp_path):
    support.write_idx(tmp_path / "mnist", "train", 300)
    support.write_idx(tmp_path / "mnist", "t10k", 40)
    tiny = {"data_dir": imagenet, "workload_config": "tiny", "input_workers": 1}
    return {
        "mnist": {"workload": "mnist", "data_dir": tmp_path / "mnist"},
        "vit": {"workload": "imagenet_vit", **tiny},
        "resnet": {"workload": "imagenet_resnet", **tiny},
    }


def is_writing(root):
    with contextlib.suppress(FileNotFoundError):
        return any(root.glob("*/trial_1/.checkpoint_*"))
    return False


def kill_at_a_random_moment(processes, root, rng):
    """Kills one process, and returns what it was doing, or None if the run had finished."""
    aim = rng.choices(["start-up", "checkpoint", "training"], [1, 3, 4])[0]
    step = max(checkpoint_steps(root), default=0) + rng.randrange(STEPS_PER_KILL)
    launches = len(list(root.glob("*/trial_1/flags_*")))

    def is_time():
        if aim == "start-up":  # From the moment at which it starts to put the folder in order.
            return len(list(root.glob("*/trial_1/flags_*"))) != launches
        is_there = max(checkpoint_steps(root), default=0) > step
        return is_there and (aim == "training" or is_writing(root))

    while not (is_time() or processes.have_ended()):
        time.sleep(0.001 if root.exists() else 0.05)
    time.sleep(rng.expovariate({"start-up": 3, "checkpoint": 1000, "training": 30}[aim]))
    victim = rng.choice(processes)
    victim.kill()
    statuses, _, err = processes.finish()  # The other ranks have to end by themselves.
    assert set(statuses) <= ({0, 1, -9} if len(statuses) > 1 else {0, -9}), err
    assert "damaged" not in err
    assert "heckpoints cannot hold" not in err
    if victim.returncode == 0:
        return None
    if is_writing(root):
        return "a checkpoint's write"
    return "start-up" if aim == "start-up" else "training"


def survive(run, back_end, data, kills, seed):
    ranks, flags = BACK_ENDS[back_end]
    flags = {**RESTLESS, **data, **flags, "global_batch_size": 8, "eval_batch_size": 24}
    flags |= {"max_global_steps": min(STEPS_PER_KILL * (kills + 1), MAX_STEPS)}
    flags |= {"eval_every_steps": 5, "checkpoint_every_steps": 3, "validation_only": True}
    unbroken = run.as_ranks(ranks, env=DEVICES, save_checkpoints=False, **flags)
    rng, hits = random.Random(seed), collections.Counter()
    for name in (f"chaos_{count}" for count in itertools.count()):
        flags |= {"experiment_name": name, "resume_last_run": True}
        flags["save_intermediate_checkpoints"] = rng.random() < 0.5
        while hits.total() < kills:
            commands = [run.command(**flags)] * ranks
            with Processes(commands, support.rank_variables(ranks, DEVICES)) as processes:
                if not (hit := kill_at_a_random_moment(processes, run.root / name, rng)):
                    break
            hits[hit] += 1
            if '"step_limit"' in "".join(
                p.read_text() for p in (run.root / name).glob("*/*/summary.json")
            ):
                break
        assert outcome(run.as_ranks(ranks, env=DEVICES, **flags)) == outcome(unbroken)
        if hits.total() == kills:
            return hits
    raise AssertionError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("back_end", "workload"),
    [
        ("pytorch", "vit"),
        ("jax", "mnist"),
        pytest.param("xla", "mnist", marks=pytest.mark.full),
        pytest.param("four ranks", "resnet", marks=pytest.mark.full),
    ],
)
def test_a_few_kills_change_nothing(run, data, back_end, workload):
    survive(run, back_end, data[workload], kills=2, seed=1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("back_end", "workload"), [*itertools.product(BACK_ENDS, ("mnist", "vit"))]
)
def test_many_kills_change_nothing(run, data, back_end, workload):
    kills = int(os.environ.get("ALGOPERF_CHAOS_KILLS", "3"))
    hits = survive(run, back_end, data[workload], kills, seed=f"{back_end} {workload}")
    print(f"{back_end}, {workload}: {dict(hits)}")
