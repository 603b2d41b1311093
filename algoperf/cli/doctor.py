"""Implements `algoperf doctor`, which checks the installation."""

from dataclasses import dataclass

from algoperf.cli import console
from algoperf.diagnose.doctor import examine
from algoperf.errors import DONE, FAILED
from algoperf.fields import flag
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf doctor`."""

    json: bool = flag(False, "Print the results as JSON, in place of a table.")


def main(settings: Settings) -> int:
    diagnoses = list(examine())
    if settings.json:
        print(to_json(diagnoses))
    else:
        rows = (
            [d.topic, d.state, f"{d.detail}. {d.advice}" if d.advice else d.detail]
            for d in diagnoses
        )
        console.print_table("This machine", ["Component", "State", "Detail"], rows, ["Detail"])
    return FAILED if any(diagnosis.state == "problem" for diagnosis in diagnoses) else DONE
