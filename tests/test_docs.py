"""The manual's examples run as they are printed."""

import json
import re
import shlex
from pathlib import Path

import pytest

from algoperf.cli import flags, reference
from algoperf.cli.main import COMMANDS, main, module_of
from algoperf.errors import UsageError
from tests import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
# `make test` adds these to the commands that take long. The last of a repeated flag wins.
SHORTCUTS = {
    "check": "--workloads=mnist --framework=pytorch",
    "report": "--figures=false",
    "export": "--verify=false",
    "run": "--max_global_steps=20",
    "suite run laptop": "--workloads=fashion_mnist --trials=1 --max_global_steps=20",
    "calibrate": "--submissions=adamw --trials=1 --studies=1",
    "suite run calibration/": "--submissions=muon --trials=1",
}


def commands_in(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line.removeprefix("$ "), comments=True) for line in lines if line.strip()]


def shortcuts(arguments, whole_runs):
    if whole_runs and arguments[0] in ("run", "report", "export"):
        return []
    matches = (more for start, more in SHORTCUTS.items() if " ".join(arguments).startswith(start))
    return next(matches, "").split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.full] if page.stem == "example" else [])
        for page in PAGES
        if "```sh" in page.read_text()
    ],
)
@pytest.mark.parametrize("whole_runs", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_commands_of_a_page_succeed(page, whole_runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, code in support.code_blocks(page):
        if language == "sh":
            for program, *arguments in commands_in(code):
                status = main([*arguments, *shortcuts(arguments, whole_runs)])
                assert (program, status) == ("algoperf", 0), capsys.readouterr().err
        elif not support.save_if_named(code, tmp_path) and language == "python":
            exec(code, {})
    summaries = [json.loads(path.read_text()) for path in Path().rglob("summary.json")]
    assert summaries or "--experiment_dir" not in page.read_text()
    assert not [s for s in summaries if s["unread_hyperparameters"] or s["diverged_at_step"]]


def test_commands_that_need_data_or_a_cluster_have_valid_flags():
    entries = r"algoperf (?=[a-z])|submission_runner\.py |dataset_setup\.py "
    checked = 0
    for _, code in (block for page in PAGES for block in support.code_blocks(page)):
        for line in code.replace("\\\n", " ").splitlines():
            if not (match := re.match(rf"(?!from |import |#|>>> ).*?({entries})(.*)", line)):
                continue
            script = {"submission": "run ", "dataset_se": "data prepare "}.get(match[1][:10], "")
            text = script + re.sub(r"\$\(.*?\)", "output", match[2])
            (name,) = (name for name in COMMANDS if f"{text} ".startswith(f"{name} "))
            arguments = shlex.split(text.removeprefix(name), comments=True)
            try:
                flags.parse(
                    module_of(name).Settings, [a for a in arguments if a not in ("...", "--help")]
                )
            except UsageError as error:
                if {"...", "--help"}.isdisjoint(arguments) or "are required" not in str(error):
                    pytest.fail(f"{line}: {error}")
            checked += 1
    assert checked > 40


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [*PAGES, support.ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_messages_name_exist():
    sources = "".join(path.read_text() for path in (support.ROOT / "algoperf").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", sources))
    assert named
    assert [name for name in named if not (support.ROOT / name).exists()] == []


def test_the_flag_reference_is_current():
    assert (support.ROOT / "docs" / "flags.md").read_text() == reference.markdown()
