"""A suite of three short trials, of which the second dawdles while a file named `hold` exists."""

import json
import shlex
import sys

from algoperf.cli.main import main
from tests import support

SUBMISSION = """
    import os, pathlib, time
    import torch
    from algoperf.training.pytorch import wrap

    submission = wrap(lambda params, h: torch.optim.SGD(params, h.rate, momentum=0.9))

    def update_params(**arguments):
        folder, rate = pathlib.Path(__file__).parent, arguments["hyperparameters"].rate
        if rate == 0.02 and arguments["global_step"] > 20:
            if (folder / "hold").exists():
                (folder / "held").touch()
                time.sleep(0.3)
            if (folder / "crash").exists():
                (folder / "crash").unlink()
                os._exit(9)
        if rate == 0.03 and (folder / "fail").exists():
            raise ValueError("out of luck")
        return submission.update_params(**arguments)
"""

SUITE = """
    submissions = ["sgd/submission.py"]
    workloads = ["digits"]
    trials = 3
    hardware = "cpu"

    [flags]
    max_global_steps = 300
    eval_every_steps = 100
    checkpoint_every_steps = 20
    save_intermediate_checkpoints = false
    stop_at_target = false
    workload_config.max_allowed_runtime_sec = 600
"""
AWKWARD_NAME = "a 'b\" $(touch x) $$ {c} %j é\r\ntouch x\n: #d"
TRIALS = [f"sgd/study_0/digits_pytorch/trial_{number}" for number in (1, 2, 3)]


class Bench:
    """Writes that suite to a folder, and drives `algoperf suite` on it."""

    def __init__(self, folder, capsys):
        self.folder, self.root, self._capsys = folder, folder / "results", capsys
        self.path = support.write(folder / "suite.toml", SUITE)
        self.submission = support.write(folder / "sgd/submission.py", SUBMISSION)
        points = json.dumps([{"rate": rate} for rate in (0.01, 0.02, 0.03)])
        support.write(folder / "sgd/tuning_search_space.json", points)

    def file(self, name):
        return self.submission.with_name(name)

    def arguments(self, *more):
        return ["suite", "run", str(self.path), f"--experiment_dir={self.root}", *more]

    def run(self, *more, expect=0):
        return support.command(self._capsys, *self.arguments(*more), expect=expect)

    def start(self, *more, env=()):
        command = [sys.executable, "-m", "algoperf", *self.arguments(*more)]
        return support.Processes([command], [dict(env)])

    def commands(self, *more):
        return json.loads(self.run("--dry_run", "--json", *more).out)["commands"]

    def flags(self, *more):
        return {name: flags_in(command) for name, command in self.commands(*more).items()}

    def ask(self, verb):
        printed = support.command(self._capsys, "suite", verb, self.root, "--json")
        return json.loads(printed.out)

    def records(self):
        path = self.root / "_suite/suite.json"
        return json.loads(path.read_text())["jobs"] if path.exists() else {}

    def handles(self):
        return [record["handle"] for record in self.records().values() if record["handle"]]

    def program(self, name, body):
        """Writes a shell script to the folder `bin`, and returns its path."""
        path = support.write(self.folder / "bin" / name, f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)
        return path

    def states(self):
        return [job["state"] for job in self.ask("status")["jobs"].values()]

    def run_by_hand(self, *more):
        """Runs the commands of the suite's dry run in this process, without the suite."""
        for flags in self.flags(*more).values():
            assert main(["run", *(f"--{name}={value}" for name, value in flags.items())]) == 0
        self._capsys.readouterr()

    def summary(self, name, root=None):
        return json.loads(((root or self.root) / name / "summary.json").read_text())

    def hashes(self, root=None):
        return [self.summary(name, root)["params_sha256"] for name in TRIALS]

    def unbroken_hashes(self):
        self.run_by_hand(f"--experiment_dir={self.folder / 'unbroken'}")
        hashes = self.hashes(self.folder / "unbroken")
        assert len(set(hashes)) == 3
        return hashes


def flags_in(command):
    words = shlex.split(command)
    return dict(word[2:].split("=", 1) for word in words[words.index("run") + 1 :])
