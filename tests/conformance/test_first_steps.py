"""Holds the first steps of our full-size models, on small real samples, against the published runs.

docs/conformance.md has the figures, which `pytest -m full -s` prints, and says what they show.
"""

import csv
import fnmatch
import gzip
import io
import json
import shutil
import tarfile

import numpy as np
import pytest

from algoperf import algorithms
from algoperf.records.training_curves import read_training_curves
from tests import real_data, support
from tests.data import raw_tables

pytestmark = pytest.mark.full

POINTS = json.loads(algorithms.BUILT_IN["nadamw"].search_space_path.read_text())
# Step 0 is logged before any update, so an optimizer without state gives NAdamW's figures in half
# the memory.
STATELESS = {
    "jax": "import optax\nsubmission = wrap(lambda rate, h: optax.sgd(rate))",
    "pytorch": "import torch\nsubmission = wrap(lambda params, h: torch.optim.SGD(params))",
}


def logged(folder, step):
    curves = read_training_curves(str(folder))
    return [curves[name].values[curves[name].steps == step][0] for name in ("loss", "grad_norm")]


@pytest.fixture
def train(run, framework):
    """Returns a function that runs one trial without evals, and returns its folder."""

    def train(**flags):
        flags |= {"framework": framework, "rules": "0.6", "save_checkpoints": False}
        return run("--skip_evals", "--overwrite", **flags).trial()

    return train


@pytest.fixture
def first_step(train, framework, tmp_path):
    """Returns a function that gives step 0's loss and norm, without smoothing or dropout."""
    source = f"from algoperf.training.{framework} import wrap\n{STATELESS[framework]}\n"
    flags = {"submission_path": support.write(tmp_path / "sgd.py", source), "hparams": POINTS[2]}
    return lambda **more: np.array(logged(train(max_global_steps=1, **flags, **more), 0))


@pytest.fixture
def compare(published, framework):
    """Returns a function that checks a loss and a norm against the range of the published ones.

    `slack` widens each range by a fraction. The default `runs` have no smoothing or dropout.
    """

    def compare(workload, measured, slack, step=0, runs="v0?/*/*/{}_jax/trial_[34]"):
        figures = np.array([logged(path, step) for path in published.glob(runs.format(workload))])
        low, high = figures.min(axis=0), figures.max(axis=0)
        print(f"\n{workload} {framework} step {step}: {measured}, published {low} to {high}")
        assert (measured >= low * (1 - np.array(slack))).all()
        assert (measured <= high * (1 + np.array(slack))).all()
        return low, high

    return compare


@pytest.fixture(scope="module")
def molecules(tmp_path_factory):
    """Returns ogbg-molbace with 128 random labels, as often missing and positive as molpcba's."""
    folder = tmp_path_factory.mktemp("molecules")
    sample = real_data.real_sample("ogbg-molbace-sample")
    shutil.copytree(sample, folder / "raw", copy_function=shutil.copyfile)
    missing, positive = np.random.default_rng(0).random((2, 1513, 128))
    labels = np.where(missing < 0.39, "", np.where(positive < 0.014, "1.0", "0.0"))
    with gzip.open(folder / "raw" / "raw" / "graph-label.csv.gz", "wt", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(labels)
    return raw_tables.prepare("ogbg", folder / "raw", folder)


def test_ogbg_follows_the_published_curve_for_300_steps(train, compare, molecules):
    flags = {"workload": "ogbg", "data_dir": molecules, "hparams": POINTS[0]}
    trial = train(global_batch_size=32, max_global_steps=301, log_every_steps=100, **flags)
    compare("ogbg", np.array(logged(trial, 0)), (0.03, 0.05), runs="v06/*/*/{}_jax/trial_?")
    for step in (100, 200, 300):
        compare("ogbg", np.array(logged(trial, step)), (0.12, 0.12), step, "v06/*/*/{}_jax/trial_1")


@pytest.fixture(scope="module")
def photos(real_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for split in ("train", "val"):
        (folder / split).symlink_to(real_photos)
    return folder


@pytest.mark.parametrize("workload", ["imagenet_resnet", "imagenet_vit"])
def test_imagenet_starts_as_published(first_step, compare, photos, workload):
    # An untrained classifier's gradients for different classes are nearly orthogonal, so the norm
    # of their mean falls with the root of the batch size.
    figures = first_step(workload=workload, data_dir=photos, global_batch_size=32)
    compare(workload, figures * (1, (32 / 1024) ** 0.5), (0.02, 0.1))


@pytest.fixture
def speech_step(first_step, real_speech):
    # The loss is per token, and the clips have from 3 to 9 frames for each token. So the loss of
    # four clips can only be roughly that of a whole batch.
    flags = {"global_batch_size": 4, "workload_config": {"max_samples": 128_000}}
    return lambda workload: first_step(workload=workload, data_dir=real_speech, **flags)


def test_the_conformer_starts_as_published(speech_step, compare):
    compare("librispeech_conformer", speech_step("librispeech_conformer"), (0.25, 0))


def test_deepspeech_starts_with_the_published_loss(speech_step, compare):
    # Its gradient on four clips is nearly all noise. At batch size 256 the noise is an eighth of
    # that, and the rest is unknown, so the published norm can only be bracketed.
    loss, norm = speech_step("librispeech_deepspeech")
    low, high = compare("librispeech_deepspeech", np.array([loss, norm]), (0.25, np.inf))
    assert norm / 8 < low[1] < high[1] < norm


def test_wmt_starts_as_published_for_its_framework(first_step, compare, real_texts, framework):
    figures = first_step(workload="wmt", data_dir=real_texts, global_batch_size=2)
    if framework == "jax":
        compare("wmt", figures, (0.02, 0.2))
        return
    # PyTorch initialises attention differently. Its only published figure is the first validation
    # loss of Distributed Shampoo.
    with tarfile.open(real_data.real_sample("leaderboard-logs") / "v05-external.tar.xz") as logs:
        losses = [
            float(next(csv.DictReader(io.TextIOWrapper(logs.extractfile(log))))["validation/loss"])
            for log in logs
            if fnmatch.fnmatch(log.name, "*/shampoo_submission/study_?/wmt_pytorch/trial_?/eval*")
        ]
    print(f"\nwmt pytorch step 0: {figures}, published loss {min(losses)} to {max(losses)}")
    assert 0.98 * min(losses) < figures[0] < 1.02 * max(losses)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """Returns 128 rows of the Criteo sample, of which 4 are clicks, as in the benchmark's data."""
    rows = (real_data.real_sample("criteo-sample") / "sample.tsv").read_text().splitlines(True)
    rows.sort(key=lambda row: row[0])
    folder = tmp_path_factory.mktemp("clicks")
    for day in (0, 23):
        support.write(folder / f"day_{day}", "".join(rows[:124] + rows[-4:]))
    return raw_tables.prepare("criteo1tb", folder, folder)


def test_criteo_starts_as_published(first_step, compare, clicks):
    figures = first_step(workload="criteo1tb", data_dir=clicks, global_batch_size=128)
    compare("criteo1tb", figures, (0, 0))
