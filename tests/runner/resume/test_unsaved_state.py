"""State that a submission keeps in its globals is named, and makes a resumed trial unofficial."""

from tests import support
from tests.runner.resume.common import as_if_killed

GLOBALS = """
    import random, numpy as np, torch
    class Counter:
        def __init__(self):
            self.count = 0
    A, B, C, D = random.Random(0), np.random.default_rng(0), torch.Generator(), Counter()
    E, UNUSED = None, np.random.RandomState(0)
"""
INIT = "global E\nE = torch.optim.Adam(params.parameters())"
UPDATE = """
    A.random(), B.random(), torch.rand(1, generator=C)
    D.count += 1
    sum(p.sum() for p in current_param_container.parameters()).backward()
    E.step()
"""


def test_global_generators_objects_and_optimizers_are_named(run, tmp_path):
    path = support.submission(tmp_path / "s.py", GLOBALS, init=INIT, update=UPDATE)
    flags = {"submission_path": path, "hparams": "{}"}
    names = ", ".join(f"its global {name}" for name in "ABCDE")
    result = run(**flags)
    assert f"changes {names}, which checkpoints do not hold" in result.err
    as_if_killed(result, 1)
    reasons = run(resume_last_run=True, **flags).json()["unofficial"]
    assert reasons == [f"it was resumed at step 1, and the checkpoint did not hold {names}"]
