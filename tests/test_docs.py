"""The manual's examples run as they are printed."""

import json
import re
import shlex
from pathlib import Path

import pytest

from algoperf.cli import reference
from algoperf.cli.main import main
from tests import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if "```sh" in page.read_text()], ids=lambda page: page.stem
)
def test_the_commands_of_a_page_succeed(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, code in support.code_blocks(page):
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("algoperf", 0), capsys.readouterr().err
        elif not support.save_if_named(code, tmp_path) and language == "python":
            exec(code, {})
    summaries = [json.loads(path.read_text()) for path in Path().rglob("summary.json")]
    assert summaries or "--experiment_dir" not in page.read_text()
    assert not [s for s in summaries if s["unread_hyperparameters"] or s["diverged_at_step"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_pages_that_messages_name_exist():
    sources = "".join(path.read_text() for path in (support.ROOT / "algoperf").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", sources))
    assert named
    assert [name for name in named if not (support.ROOT / name).exists()] == []


def test_the_flag_reference_is_current():
    assert (support.ROOT / "docs" / "flags.md").read_text() == reference.markdown()
