"""Finds the built-in algorithms: in a checkout's algorithms/, or in the wheel's copy of it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.errors import UsageError

_PACKAGED = Path(__file__).with_name("_algorithms")
ROOT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1] / "algorithms"

# Makes this module a package, so that one algorithm can import another wherever it is copied to.
__path__ = [str(ROOT)]

SPACE, _TARGET_SETTING = "tuning_search_space.json", "target_setting_algorithms"
_LINEAR_DECAY_KEY = "decay_steps_factor"


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Describes a built-in algorithm, and says where its files are."""

    description: str
    submission: str  # This path is relative to ROOT, with {ruleset} and {framework} to fill in.
    search_space: str
    self_tunes: bool = False
    # A target-setting algorithm uses a workload's own point only if that point has this key.
    required_key: str | None = None

    def submission_path(self, ruleset: str, framework: str) -> Path:
        if ruleset == "self" and not self.self_tunes:
            names = ", ".join(name for name, algorithm in BUILT_IN.items() if algorithm.self_tunes)
            raise UsageError(
                "This algorithm has no self-tuning form. Drop --tuning_ruleset=self, or use one of "
                f"{names}."
            )
        return ROOT / self.submission.format(ruleset=ruleset, framework=framework)

    @property
    def search_space_path(self) -> Path:
        return ROOT / self.search_space

    def search_space_for(self, workload: str) -> Path:
        """Returns the workload's target-setting point if that suits, or else the usual space."""
        path = ROOT / _TARGET_SETTING / workload / SPACE
        if self.required_key and workload.isidentifier() and path.is_file():
            keys = json.loads(path.read_bytes())
            if self.required_key in keys and (
                self.required_key == _LINEAR_DECAY_KEY or _LINEAR_DECAY_KEY not in keys
            ):
                return path
        return self.search_space_path


def _in_folder(folder: str, description: str, *, self_tunes: bool = False) -> Algorithm:
    """Describes an algorithm whose folder has a search space and a subfolder for each framework."""
    return Algorithm(
        description=description,
        submission=f"{folder}/{{framework}}/submission.py",
        search_space=f"{folder}/{SPACE}",
        self_tunes=self_tunes,
    )


def _for_development(workload: str, description: str) -> Algorithm:
    folder = f"development_algorithms/{workload}"
    submission = f"{folder}/{workload}_{{framework}}/submission.py"
    return replace(_in_folder(folder, description), submission=submission)


def _for_targets(name: str, workload: str) -> Algorithm:
    """Describes a target-setting algorithm, which falls back on the point of `workload`."""
    return Algorithm(
        description=f"{name} with the workload's target-setting point, or else that of {workload}",
        submission=f"{_TARGET_SETTING}/{{framework}}_{name}.py",
        search_space=f"{_TARGET_SETTING}/{workload}/{SPACE}",
        required_key="beta2" if "adam" in name else _LINEAR_DECAY_KEY,
    )


_FROM_THE_PAPER = {
    "adamw": "AdamW with a warm-up and a cosine decay",
    "momentum": "Heavy-ball momentum with a warm-up and a linear decay",
    "nesterov": "Nesterov momentum with a warm-up and a linear decay",
    "lamb": "LAMB: AdamW's update, scaled to each tensor's norm",
    "adafactor": "Adafactor: second moments by rows and columns",
    "sam": "Sharpness-aware minimisation around AdamW",
}
_LEADERS = {
    "schedule_free": "Schedule-Free AdamW: an average of the iterates in place of a decay",
    "shampoo": "Distributed Shampoo, which won the first external-tuning competition",
    "muon": "Muon: orthogonalised momentum for matrices",
    "ademamix": "AdEMAMix: AdamW with a second, slow momentum",
}
_TARGET_SETTERS = {
    "adamw": "librispeech_conformer",
    "nadamw": "librispeech_deepspeech",
    "momentum": "imagenet_resnet",
    "nesterov": "fastmri",
}

BUILT_IN = {
    "nadamw": Algorithm(
        description="The benchmark's baseline: NAdamW with a warm-up and a cosine decay",
        submission="baselines/{ruleset}_tuning/{framework}_nadamw_full_budget.py",
        search_space=f"baselines/external_tuning/{SPACE}",
        self_tunes=True,
    ),
    **{n: _in_folder(f"archived_paper_baselines/{n}", d) for n, d in _FROM_THE_PAPER.items()},
    **{n: _in_folder(f"leaders/{n}", d, self_tunes=True) for n, d in _LEADERS.items()},
    **{f"target_setting_{n}": _for_targets(n, workload) for n, workload in _TARGET_SETTERS.items()},
    "mnist_adam": _for_development("mnist", "For development: plain Adam at batch size 1024"),
    "cifar_sgd": _for_development("cifar", "For development: SGD with a schedule in epochs"),
}
