"""Finds the samples of real data, and ends a run by saying what their absence left untested."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("ALGOPERF_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
# For each sample, the claim of the README that only its tests support.
CLAIMS = {
    "imagenet-sample": "ImageNet has run on real photographs, with the reference's pixels",
    "criteo-sample": "Criteo has run on a sample of the real data",
    "ogbg-molbace-sample": "OGBG has run on a sample of the real data",
    "wmt-sample": "WMT has run on a sample of the real data, and FineWeb-Edu on other real text",
    "librispeech-sample": "LibriSpeech has run on a sample of the real data",
    "leaderboard-logs": "Scoring reproduces the 11 published scores to within 1e-9",
    "baseline-curves": "The baseline can be checked against its published runs",
}


def real_sample(name):
    """Returns the folder of a sample, or skips the test if it is absent."""
    assert name in CLAIMS, f"Say in CLAIMS what {name} is evidence for."
    if not (folder := ROOT / name).is_dir():
        pytest.skip(f"the real sample is not at {folder}; see docs/development.md")
    return folder


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # So that this comes after the list of skipped tests.
    absent = [name for name in CLAIMS if not (ROOT / name).is_dir()]
    if absent:
        terminalreporter.section("claims of the README that this run left untested", yellow=True)
        for name in absent:
            terminalreporter.line(f"- {CLAIMS[name]}. This needs {name}/.")
        terminalreporter.line(
            f"These samples are not in {ROOT}. docs/development.md says what they hold, and "
            "ALGOPERF_TEST_DATA can name another folder."
        )
