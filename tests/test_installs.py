"""Each way to install, in a fresh environment outside the checkout, runs its main job."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import support
from tests.support import ROOT

pytestmark = pytest.mark.full

# Any two of the four choices occur together.
CASES = [
    ("wheel", "pytorch", "3.11", "compiler"),
    ("wheel", "jax", "3.12", "no compiler"),
    ("wheel", "", "3.12", "compiler"),
    ("sdist", "pytorch", "3.12", "no compiler"),
    ("sdist", "jax", "3.11", "compiler"),
    ("sdist", "", "3.11", "no compiler"),
    ("git", "pytorch", "3.11", "no compiler"),
    ("git", "jax", "3.12", "compiler"),
    ("git", "", "3.11", "compiler"),
]
SUITE = """
    submissions = ["nadamw", "muon"]
    workloads = ["digits"]
    trials = 1
    flags.max_global_steps = 60
    expect.accuracy = 0.2
"""


class Environment:
    def __init__(self, folder, version, compiler):
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.variables |= {"PYENV_VERSION": version}
        if compiler == "no compiler":
            self.variables["CC"] = "no-such-compiler"
        python = shutil.which(f"python{version}")
        support.need(python, f"python{version} on the PATH")
        self.call(python, "-m", "venv", folder / "venv")

    def call(self, program, *arguments, expect=0):
        command = [self.folder / "venv" / "bin" / program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == expect, done.stderr
        return done

    def install(self, origin, extra):
        self.call(shutil.which("git"), "clone", ROOT, "clone")
        url = f"git+file://localhost{self.folder / 'clone'}"  # Older pips insist on a host.
        if origin != "git":
            self.call(sys.executable, "-m", "build", "--sdist", "--no-isolation", "clone")
            (path,) = self.folder.glob("clone/dist/*.tar.gz")
            if origin == "wheel":
                self.call("pip", "wheel", "--no-deps", path)
                (path,) = self.folder.glob("*.whl")
            url = path.as_uri()
        requirement = f"algoperf{extra and f'[{extra}]'} @ {url}"
        self.call("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
        shutil.rmtree(self.folder / "clone")

    def packages(self):
        return {
            package["name"]
            for package in json.loads(self.call("pip", "list", "--format=json").stdout)
        }


@pytest.mark.parametrize(("origin", "framework", "version", "compiler"), CASES)
def test_an_install_runs_its_main_job(tmp_path, imagenet, origin, framework, version, compiler):
    env = Environment(tmp_path, version, compiler)
    env.install(origin, framework)
    frameworks = {"pytorch": {"torch"}, "jax": {"jax"}, "": set()}[framework]
    assert env.packages() & {"torch", "jax", "tensorflow"} == frameworks

    env.call("algoperf", "report", ROOT / "tests/formats/experiment_1", "--by=steps")
    assert "nadamw" in (tmp_path / "scoring_results/report.html").read_text()
    plan = env.call("algoperf", "suite", "run", "official", "--experiment_dir=o", "--dry_run")
    assert "135 of 135 jobs" in plan.stdout

    run = ["run", "--workload=imagenet_vit", "--workload_config=tiny", f"--data_dir={imagenet}"]
    run += ["--submission_path=nadamw", "--global_batch_size=4", "--max_global_steps=2"]
    run += [f"--framework={framework or 'jax'}", "--experiment_dir=e", "--experiment_name=n"]
    if not framework:
        assert "--framework=jax needs jax" in env.call("algoperf", *run, expect=2).stderr
        return
    env.call("algoperf", *run)
    (meta_data,) = tmp_path.glob("e/**/meta_data_0.json")
    decoder = json.loads(meta_data.read_text())["input.decoder"]
    assert decoder == {"compiler": "kernel", "no compiler": "pillow"}[compiler]

    support.write(tmp_path / "suite.toml", SUITE)
    env.call(
        "algoperf", "suite", "run", "suite.toml", "--experiment_dir=s", f"--frameworks={framework}"
    )
    assert len(list(tmp_path.glob(f"s/*/study_0/digits_{framework}/trial_1/summary.json"))) == 2
    assert (tmp_path / "s/_suite/report/report.html").exists()
