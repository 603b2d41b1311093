"""`algoperf doctor`."""

from dataclasses import dataclass

from algoperf.cli import console
from algoperf.diagnose.doctor import examine
from algoperf.errors import DONE, FAILED
from algoperf.fields import flag
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings:
    json: bool = flag(False, "Print JSON in place of a table.")


def main(settings: Settings) -> int:
    findings = list(examine())
    if settings.json:
        print(to_json(findings))
    else:
        rows = (
            [f.topic, f.state, f"{f.detail}. {f.advice}" if f.advice else f.detail]
            for f in findings
        )
        console.print_table("This machine", ["What", "State", "Detail"], rows, ["Detail"])
    return FAILED if any(finding.state == "problem" for finding in findings) else DONE
