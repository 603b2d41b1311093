"""The report, in a real browser, and its files for a paper."""

import contextlib
import math
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import sync_playwright

from algoperf import scoring
from algoperf.scoring.report.charts import Axis
from tests import support
from tests.scoring.logs import field, timed, trial
from tests.support import command

NAME = "<img src=x onerror=alert(1)>$\\oops$ & 50%_|*b*"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    support.need(program, "Chromium")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@contextlib.contextmanager
def opened(browser, path, **device):
    """Fails on any error, dialog, or request for another file."""
    with browser.new_context(offline=True, **device) as context:
        page, trouble = context.new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, trouble.append)
        page.goto(path.absolute().as_uri())
        yield page
        assert [getattr(item, "url", item) for item in trouble] == [page.url]


@pytest.fixture(scope="module")
def two_entries(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    for name, pace in (("fast", 1), (NAME, 2)):
        for study, number in ((s, n) for s in range(3) for n in (1, 2)):
            rows = [
                (1, 0.0),
                (100 * pace + study, 0.29 if number == 1 else 0.2),
                (400, 0.25 / number),
            ]
            trial(
                root / name / f"study_{study}/ogbg_jax/trial_{number}",
                rows,
                hparams={"learning_rate": 0.1**number, "</table><script>": "<b>"},
                summary={"seconds": {"update": 3, "eval": 1}, "unofficial": ["<i>odd</i>"]},
            )
    return root


@pytest.fixture(scope="module")
def report(two_entries, tmp_path_factory):
    board = scoring.score(two_entries, workloads="ogbg")
    return scoring.write_report(board, tmp_path_factory.mktemp("report"), figures=False)


@pytest.mark.slow
def test_the_page_shows_each_part_and_names_stay_text(browser, report):
    with opened(browser, report) as page:
        assert page.locator("#leaderboard tbody th").all_inner_texts() == ["1 fast", f"2 {NAME}"]
        assert page.locator("#leaderboard b").all_inner_texts() == ["1.0000", "0.6717"]
        assert page.locator(".heat td").first.inner_text().split() == ["101", "3/3"]
        assert page.locator("#profiles .lines path").count() == 2
        assert page.locator("#trials figure:visible circle:not(.open)").count() == 3
        assert "</table><script>" in page.locator("#trials thead").first.inner_text()
        assert page.locator("#spent .bar").first.inner_text().split() == ["75%", "25%"]
        assert "<i>odd</i>" in page.locator("#notes").inner_text()
        assert page.locator("img").count() == 0


@pytest.mark.slow
def test_the_switch_moves_the_hits_from_seconds_to_steps(browser, report):
    def hits():
        dots = page.locator("#curves circle:visible").all()
        line = page.locator("#curves .charts:visible .target").bounding_box()
        assert all(dot.bounding_box()["y"] < line["y"] for dot in dots)
        return [float(dot.get_attribute("cx").rstrip("%")) for dot in dots]

    with opened(browser, report) as page:
        assert hits() == pytest.approx([100 * 201 / 408, 100 * 101 / 408], abs=0.01)
        page.click("label:text-is('Steps')")
        assert hits() == pytest.approx([100 * 100 / 204] * 2, abs=0.01)
        page.click("#curves button:has-text('fast')")
        assert page.locator("#profiles path.dim").get_attribute("data-entry") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("entries", [2, 11])
def test_it_fits_a_phone_in_light_and_in_dark(browser, report, request, entries):
    if entries == 11:
        board = scoring.score(request.getfixturevalue("archive"), rules="0.5")
        report = scoring.write_report(board, "out", figures=False)
    backgrounds = []
    for scheme in ("light", "dark"):
        phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": scheme}
        with opened(browser, report, **phone) as page:
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert page.locator("#leaderboard tbody tr").count() == entries
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(20, 24, 29)"]


@pytest.mark.slow
def test_each_figure_is_a_pdf_and_a_png_that_is_not_blank(two_entries, capsys):
    command(capsys, "report", two_entries, "--output_dir=out")
    pictures = sorted(Path("out/figures").glob("*.png"))
    assert len(pictures) == 8
    for path in pictures:
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert len(Image.open(path).getcolors(1 << 24)) > 100


def test_the_tables_for_a_paper_keep_names_as_text(report):
    html = MarkdownIt("js-default").render(report.with_name("leaderboard.md").read_text())
    assert "<td>&lt;img src=x onerror=alert(1)&gt;$\\oops$ &amp; 50%_|*b*</td>" in html
    latex = report.with_name("leaderboard.tex").read_text()
    assert r"\$\textbackslash{}oops\$ \& 50\%\_\textbar{}{*}b{*} & 0.6717" in latex


@pytest.mark.slow
def test_logs_with_next_to_nothing_in_them_still_get_a_report(tmp_path, capsys):
    field(tmp_path, {"a": {"criteo1tb": [0.0]}})
    trial(tmp_path / "a/study_0/ogbg_jax/trial_1", [])
    trial(tmp_path / "b/study_0/wmt_jax/trial_1", [(0, math.nan)], "bleu", hparams={"x": 1})
    trial(tmp_path / "b/study_0/criteo1tb_jax/trial_1", [(1, 1e308), (2, math.inf)], "loss")
    timed(tmp_path / "b/study_0", "fastmri", 1, hparams={"x": [1, {}], "y": 10**400})
    (tmp_path / "c/study_0/ogbg_jax/trial_1").mkdir(parents=True)
    command(capsys, "report", tmp_path, "--output_dir=out")
    page = Path("out/report.html").read_text()
    assert "nan%" not in page
    assert "3 entries, 5 trials" in page


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (Axis("", 0, 64_000), "0 20k 40k 60k"),
        (Axis("", 0.1236, 0.1239), "0.1236 0.12365 0.1237 0.12375 0.1238 0.12385 0.1239"),
        (Axis("", 2e-4, 2e-2, log=True), "0.0003 0.001 0.003 0.01"),
        (Axis("", 1e-9, 2, log=True), "1e-09 1e-06 0.001 1"),
    ],
)
def test_ticks_are_round_numbers(axis, labels):
    assert [label for _, label in axis.ticks()] == labels.split()
