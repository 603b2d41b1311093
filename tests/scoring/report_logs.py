"""Writes the logs that the tests of the report's page and figures share."""

import math

from tests.scoring.logs import trial

NAME = "=<img src=x onerror=alert(1)>$\\oops$ & 50%{x}_|*b*"
ODD_KEY = "</table><script>%{y}"
RATES = (0.0012345678901234, 0.01, 0.1)


def three_entries(root):
    """Writes three studies of three trials of `fast`, `NAME` and `lost` on ogbg.

    In each study of the first two, trial 2 reaches the target of 0.28098 at step 200, after
    100 + 10 * study or 200 + 10 * study seconds. Trial 3 always diverges. `lost` stays far below.
    """
    for name, pace in (("fast", 1), (NAME, 2), ("lost", 3)):
        for study, number in ((s, n) for s in range(3) for n in (1, 2, 3)):
            early = 0.2 + 0.01 * study**2 - 0.04 * pace
            values = {1: (early - 0.02, 0.25), 2: (early, 0.29), 3: (0.15, math.nan)}[number]
            if name == "lost":
                values = (0.002, 0.003) if number < 3 else (0.001, math.nan)
            folder = trial(
                root / name / f"study_{study}/ogbg_jax/trial_{number}",
                zip((50 * pace, 100 * pace + 10 * study), values, strict=True),
                hparams={"learning_rate": RATES[number - 1], ODD_KEY: f"<b>{number % 2}"},
                summary={"seconds": {"update": 3, "eval": 1}, "unofficial": ["<i>odd</i>"]},
            )
            log = folder / "eval_measurements.csv"
            header, first, second = log.read_text().splitlines()
            rows = (f"{header},train/loss", f"100{first[1:]},0.5", f"200{second[3:]},0.25")
            log.write_text("\n".join(rows) + "\n")
            losses = (2.0, 1.0, math.inf if number == 3 else 0.5)
            (folder / "measurements.csv").write_text(
                "global_step,loss,grad_norm,learning_rate\n"
                + "".join(f"{100 * i},{loss},{i + 1},0.1\n" for i, loss in enumerate(losses))
            )
    return root
