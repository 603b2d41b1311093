"""The report's page, in a real browser. The tests share one page, which is slow to open."""

import contextlib
import csv
import shutil
from pathlib import Path
from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from algoperf import scoring
from tests import support
from tests.scoring.logs import field, read_csv, timed
from tests.scoring.report_logs import NAME, ODD_KEY, RATES, three_entries

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DESKTOP = {"viewport": {"width": 1100, "height": 500}}
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
CURVES = "curves/ogbg/validation/time"
METRIC = "validation/mean_average_precision"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    support.need(program, "Chromium")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@contextlib.contextmanager
def opened(browser, path, **device):
    """Fails on any error, dialog, or request for another file."""
    with browser.new_context(offline=True, **device) as context:
        page, trouble, address = context.new_page(), [], path.absolute().as_uri()
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, trouble.append)
        page.goto(address)
        page.wait_for_selector("body[aria-busy=false]")
        yield page
        trouble = [str(getattr(item, "url", item)) for item in trouble]
        assert [item for item in trouble if not item.startswith((address, "blob:"))] == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    logs = three_entries(tmp_path_factory.mktemp("logs"))
    board = scoring.score(logs, workloads="ogbg", target_relaxations="all=0.2")
    return scoring.write_report(board, tmp_path_factory.mktemp("report"), figures=False)


@pytest.fixture(scope="module")
def desktop(browser, report):
    with opened(browser, report, **DESKTOP) as page:
        yield page


@pytest.fixture
def page(desktop):
    go(desktop)
    return desktop


def go(page, **choices):
    """Follows a link to a view, as if it were pasted into the address bar."""
    page.evaluate("hash => { location.hash = hash }", urlencode(choices, doseq=True))


class Chart:
    """One chart on the page, read as Plotly has drawn it."""

    def __init__(self, page, key):
        self.page, self.figure = page, page.locator(f"figure[data-chart='{key}']")
        self.plot = self.figure.locator(".plot")
        self.readout = self.figure.locator(".readout")
        self.plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        self.settle()

    def settle(self):
        self.page.evaluate(
            "new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))"
        )
        self.plot.locator(".main-svg").first.wait_for()

    def press(self, label):
        self.figure.get_by_role("button", name=label, exact=True).click()
        self.settle()

    def axis(self, name):
        return self.plot.evaluate(f"plot => plot.layout.{name}axis")

    def traces(self, mode="lines"):
        return [t for t in self.plot.evaluate("plot => plot.data") if t["mode"] == mode]

    def labels(self):
        """Returns the labels of the lines that are not dimmed."""
        lines = [*self.traces(), *self.traces("lines+markers")]
        readouts = (trace["meta"]["readouts"][0] for trace in lines if "meta" in trace)
        return sorted(readout.partition(": ")[0] for readout in readouts)

    def pixel(self, x, y):
        area = self.plot.locator(".nsewdrag").bounding_box()
        (left, right), (bottom, top) = self.axis("x")["range"], self.axis("y")["range"]
        return (
            area["x"] + area["width"] * (x - left) / (right - left),
            area["y"] + area["height"] * (top - y) / (top - bottom),
        )


def download(scope, label):
    with scope.page.expect_download() as started:
        scope.get_by_role("button", name=label, exact=True).first.click()
    started.value.save_as(started.value.suggested_filename)
    return Path(started.value.suggested_filename)


def test_the_page_explains_its_scores_and_shows_each_part(page):
    assert page.locator("#leaderboard tbody th").all_inner_texts() == ["fast", NAME, "lost"]
    # 210 s against 110 s gives (4 - 21 / 11) / 3 = 0.697, and the trapezoid rule adds 1 / 198.
    assert page.locator("#leaderboard b").all_inner_texts() == ["1.0000", "0.7020", "0.0000"]
    text = page.locator("#leaderboard").inner_text()
    for phrase in ("The lead of fast over", "mean height", "not the probability", "3/9"):
        assert phrase in text
    assert "the average height of its line" in page.locator("#profiles").inner_text()
    assert page.locator("#times h2").inner_text() == "Seconds to target"
    assert page.locator("#times td").first.inner_text().split() == ["110", "3/3"]
    assert page.locator("#best td").first.inner_text().split() == ["0.29", "±", "0"]
    assert "ogbg from 0.28098 to 0.224784" in page.locator("#targets").inner_text()
    assert page.locator("#spent .bar").first.inner_text().split() == ["75%", "25%"]
    assert "<i>odd</i>" in page.locator("#notes").inner_text()


def test_choosing_a_second_entry_keeps_the_first(page):
    go(page, show="median")
    chart = Chart(page, CURVES)
    for name in ("fast", "lost"):
        page.locator("#legend").get_by_role("button", name=name).click()
    assert chart.labels() == ["fast, study_1, trial 2", "lost, study_1, trial 1"]
    page.get_by_role("button", name="All entries").click()
    assert len(chart.labels()) == 3


@pytest.mark.full
def test_a_chart_is_enlarged_zoomed_and_put_on_a_log_axis_and_a_reload_keeps_it(page):
    go(page, entry=NAME)
    chart = Chart(page, CURVES)
    chart.press("Enlarge")
    assert chart.figure.bounding_box() == {"x": 0, "y": 0, **DESKTOP["viewport"]}
    page.mouse.move(*chart.pixel(100, 0.28))
    page.mouse.down()
    page.mouse.move(*chart.pixel(200, 0.2), steps=2)
    page.mouse.up()
    page.wait_for_url(lambda address: "time.y=" in address)
    chart.press("Log x")
    page.reload()
    chart.settle()
    assert chart.axis("x")["type"] == "log"
    assert chart.axis("x")["range"] == pytest.approx([2, 2.301], abs=0.01)
    assert chart.axis("y")["range"] == pytest.approx([0.2, 0.28], abs=0.002)
    assert {label.rsplit(", ", 2)[0] for label in chart.labels()} == {NAME}
    chart.press("Undo zoom")
    assert 10 ** chart.axis("x")["range"][1] > 220
    page.keyboard.press("Escape")
    assert chart.figure.bounding_box()["x"] > 0


def test_a_curve_off_the_axis_is_marked_and_the_target_is_printed(page):
    go(page, show="median")
    chart = Chart(page, CURVES)
    assert "target 0.28098" in chart.figure.locator("figcaption").inner_text()
    assert chart.figure.locator(".strays").inner_text().endswith(": lost")
    (mark,) = (t for t in chart.traces("markers") if t["marker"]["symbol"] == ["triangle-down"])
    page.mouse.move(*chart.pixel(mark["x"][0], mark["y"][0]))
    expect(chart.readout).to_contain_text("is off the axis, and comes closest at 0.003")
    chart.press("Fit all")
    assert chart.axis("y")["range"][0] < 0.002
    assert chart.figure.locator(".strays").inner_text() == ""


def test_a_dimmed_mark_does_not_take_the_pointer_and_a_tooltip_keeps_a_name_as_text(page):
    go(page, show="median", entry=NAME)
    chart = Chart(page, CURVES)
    page.mouse.move(*chart.pixel(110, 0.29))  # Here `fast` reaches the target.
    chart.settle()
    assert chart.readout.inner_text() == ""
    page.mouse.move(*chart.pixel(100, 0.13))
    expect(chart.readout).to_have_text(
        f"{NAME}, study_1, trial 2: {METRIC} 0.13 at submission time (s) 100"
    )
    assert " ".join(chart.plot.locator(".hovertext tspan.line").all_text_contents()).startswith(
        NAME
    )
    assert page.locator("img").count() == 0


def test_the_keyboard_reads_the_points(page):
    go(page, show="median", x="steps")
    chart = Chart(page, "curves/ogbg/validation/steps")
    chart.figure.get_by_role("button", name="CSV").focus()
    readouts = []
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
        readouts.append(chart.readout.inner_text())
    assert "arrow keys" in readouts[0]
    assert readouts[1:] == [
        f"fast, study_1, trial 2: {METRIC} 0.17 at steps 100",
        f"fast, study_1, trial 2: {METRIC} 0.29 at steps 200",
        f"{NAME}, study_1, trial 2: {METRIC} 0.29 at steps 200",
    ]


@pytest.mark.full
def test_there_are_views_of_all_trials_of_a_band_and_of_training(page):
    go(page, entry="fast", x="steps")
    chart = Chart(page, "curves/ogbg/validation/steps")
    page.select_option("[name=show]", "all")
    assert chart.labels() == [f"fast, study_{s}, trial {n}" for s in range(3) for n in (1, 2, 3)]
    page.select_option("[name=show]", "band")
    low, high, *_, median = chart.traces()
    assert [trace["y"][0] for trace in (low, median, high)] == [0.16, 0.17, 0.2]
    for metric, values in (
        ("loss", [2, 1, 0.5]),
        ("grad_norm", [1, 2, 3]),
        ("learning_rate", [0.1] * 3),
    ):
        page.select_option("[name=metric]", metric)
        assert Chart(page, f"curves/ogbg/{metric}/steps").traces()[-1]["y"] == values


def test_a_miss_leads_to_its_trials_and_its_reason_and_back_returns(page):
    page.locator("#times").get_by_role("link", name="miss").click()
    expect(page.locator("#reason")).to_be_in_viewport()
    reason = page.locator("#reason").inner_text()
    assert "lost has no time to the target of ogbg" in reason
    assert "3 diverged" in reason
    assert page.locator("#trial-table").get_by_text("diverged at step 200").count() == 3
    chart = Chart(page, f"trials/{CURVES}")
    assert chart.axis("y")["range"][0] < 0.001
    assert chart.traces("markers")[0]["marker"]["symbol"] == ["x"] * 3
    page.get_by_role("button", name="study_2, trial 1").click()
    assert Chart(page, f"trials/{CURVES}").labels() == ["lost, study_2, trial 1"]
    page.go_back()
    expect(page.locator("#reason")).to_contain_text("fast reached")


def test_the_trial_table_sorts_marks_the_scoring_trial_and_has_every_digit(page):
    table = page.locator("#trial-table")
    assert table.locator("tr:has-text('sets the score') th").inner_text() == "study_1, trial 2"
    assert table.get_by_text("0.0012345678901234").count() == 3
    orders = []
    for _ in range(2):
        table.get_by_role("button", name="Time to target (s)").click()
        orders.append(table.locator("tbody td:nth-child(5)").all_inner_texts()[:4])
    assert orders == [["100", "110", "120", "miss"], ["120", "110", "100", "miss"]]
    rows = read_csv(download(table, "CSV"))
    assert {float(row["learning_rate"]) for row in rows} == set(RATES)
    assert (rows[0][ODD_KEY], rows[0]["caveats"].split(", ")[0]) == ("<b>0", "unofficial")


@pytest.mark.full
def test_results_are_drawn_against_each_hyperparameter_on_its_scale(page):
    rate = Chart(page, "tuning/fast/ogbg/best/learning_rate")
    assert rate.axis("x")["type"] == "log"
    assert rate.traces("markers")[0]["y"][:3] == [0.25, 0.29, 0.15]
    choice = Chart(page, f"tuning/fast/ogbg/best/{ODD_KEY}")
    assert choice.plot.locator(".xtitle").text_content() == ODD_KEY
    assert choice.plot.locator(".xtick").all_text_contents() == ["<b>0", "<b>1"]
    assert "3 points" in page.locator("#importance").inner_text()
    page.select_option("[name=k]", "hit")
    chances = Chart(page, "best_of_k/ogbg/hit").traces("lines+markers")[-1]["y"]
    assert chances == pytest.approx([1 / 3, 2 / 3, 1])
    by_target = Chart(page, "scores_by_target").traces("lines+markers")
    assert [trace["y"][trace["x"].index(0)] for trace in by_target] == [0, 0.7020202, 1]


def test_figures_and_tables_are_taken_from_the_page_with_their_caveats(page, report):
    go(page, show="median")
    figure = Chart(page, CURVES).figure
    text = " ".join(ElementTree.parse(download(figure, "SVG")).getroot().itertext())
    for phrase in ("Unofficial: the results depart", "<i>odd</i>", "target 0.28098", NAME):
        assert phrase in text
    assert len(Image.open(download(figure, "PNG")).getcolors(1 << 24)) > 100
    rows = list(csv.reader(download(figure, "CSV").read_text().splitlines()))
    assert rows[1][:4] == ["fast", "fast, study_1, trial 2", "50", "0.17"]
    assert {row[0] for row in rows[1:]} == {"fast", f"'{NAME}", "lost"}
    assert all(row[-1].startswith("unofficial") for row in rows[1:])
    leaderboard = page.locator("#leaderboard")
    second = read_csv(download(leaderboard, "CSV"))[1]
    assert (second["Submission"], float(second["Score"])) == (f"'{NAME}", 139 / 198)
    assert second["caveats"].startswith("unofficial")
    latex = download(leaderboard, "LaTeX").read_text()
    assert latex == report.with_name("leaderboard.tex").read_text()


@pytest.mark.full
def test_a_mangled_link_shows_the_default_view(page):
    go(page, of="<img>", on="constructor", metric="__proto__", **{f"{CURVES}.y": "2_x"})
    assert "fast reached" in page.locator("#reason").inner_text()
    assert 0.29 < Chart(page, CURVES).axis("y")["range"][1] < 0.31


def test_on_a_phone_in_the_dark_it_fits_and_a_tap_reads_a_point(browser, report):
    with opened(browser, report, color_scheme="dark", **PHONE) as page:
        chart = Chart(page, CURVES)
        page.touchscreen.tap(*chart.pixel(100, 0.13))
        expect(chart.readout).to_contain_text(f"{NAME}, study_1, trial 2: {METRIC} 0.13 at")
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        colour = "element => getComputedStyle(element).backgroundColor"
        for scheme, paper in (("dark", "rgb(20, 24, 29)"), ("light", "rgb(255, 255, 255)")):
            page.emulate_media(color_scheme=scheme)
            chart.settle()
            assert page.locator("body").evaluate(colour) == paper
            assert chart.plot.locator(".main-svg").first.evaluate(colour) == paper


def assert_it_prints_whole(page):
    """Prints the page, and checks what is on the paper while that happens."""
    page.evaluate("""addEventListener("beforeprint", () => {
      const margin = document.body.getBoundingClientRect().left;
      const right = (node) => node.getBoundingClientRect().right - margin;
      window.printed = {
        width: Math.max(...[...document.querySelectorAll("table, .main-svg")].map(right)),
        undrawn: document.querySelectorAll(".plot:empty").length,
        bars: getComputedStyle(document.querySelector(".bar i")).printColorAdjust,
      };
    })""")
    page.pdf(path="page.pdf", format="A4")
    printed = page.evaluate("printed")
    assert printed.pop("width") <= (210 - 2 * 12) / 25.4 * 96
    assert printed == {"undrawn": 0, "bars": "exact"}


@pytest.mark.full
def test_printing_keeps_every_column_chart_and_bar(page):
    assert page.locator("#trial-table table").bounding_box()["width"] > 800
    assert_it_prints_whole(page)


@pytest.mark.full
def test_a_deep_models_norms_wait_in_a_menu_and_crowd_out_no_total(browser, tmp_path):
    groups = ["", *(f"/<b>{number}" for number in range(31))]
    names = [
        norm + group for norm in ("grad_norm", "param_norm", "update_norm") for group in groups
    ]
    rows = (["global_step", *names], [0, *[1e-6] * len(names)], [9, *[1e4] * len(names)])
    log = timed(tmp_path / "a/study_0", "ogbg", 9) / "measurements.csv"
    log.write_text("".join(f"{','.join(map(str, row))}\n" for row in rows))
    report = scoring.write_report(scoring.score(tmp_path), "out", figures=False)
    with opened(browser, report, **DESKTOP) as page:
        titles = page.locator("#trial-curves figcaption").all_inner_texts()
        assert titles[-3:] == [f"{norm}_norm on ogbg" for norm in ("grad", "param", "update")]
        assert page.locator("#trial-layers figure").count() == 0
        page.select_option("[name=norm]", "grad_norm")
        titles = page.locator("#trial-layers figcaption").all_inner_texts()
        assert titles == [f"grad_norm{group} on ogbg" for group in groups[1:]]
        assert "no room for 33 more metrics" in page.locator("#curves").inner_text()
        ticks = Chart(page, "trials/curves/ogbg/grad_norm/steps").plot.locator(".ytick")
        assert ticks.first.text_content() == "1e\N{MINUS SIGN}6"


@pytest.mark.full
def test_steps_that_are_far_too_few_are_flagged(browser, tmp_path):
    for name, step in (("a", 9000), ("b", 10000), ("lawa", 30)):
        log = timed(tmp_path / name / "study_0", "ogbg", 9) / "eval_measurements.csv"
        log.write_text(log.read_text().replace("\n100,", f"\n{step},"))
    report = scoring.write_report(scoring.score(tmp_path, by="steps"), "out", figures=False)
    with opened(browser, report, **DESKTOP) as page:
        assert page.locator("#times td").first.inner_text().split() == ["30*", "1/1"]
        assert "Outlying steps (lawa)" in page.locator("#caveats").inner_text()
        assert "A step of lawa may be many updates" in page.locator("#curves").inner_text()


@pytest.mark.full
@pytest.mark.parametrize("options", [{"by": "best"}, {"against": "published"}, {}])
def test_each_kind_of_board_opens_and_prints(browser, tmp_path, options):
    field(tmp_path, {"a": {"ogbg": 5, "wmt": [float("inf")]}})
    (tmp_path / "a/study_0/wmt_jax/trial_2").mkdir()
    timed(tmp_path / "a/study_0", "ogbg", 7, 2, summary={"seconds": {"update": 1}})
    report = scoring.write_report(scoring.score(tmp_path, **options), "out", figures=False)
    with opened(browser, report, **DESKTOP) as page:
        page.locator("#times tr:has(th:text-is('a')) a[href$='on=wmt']").click()
        assert "failed, with no evals" in page.locator("#trial-table tr").last.inner_text()
        assert "the target of wmt" in page.locator("#reason").inner_text()
        assert_it_prints_whole(page)


@pytest.mark.full
def test_the_published_entries_fit_a_phone_and_paper_and_no_curve_is_lost(browser, archive):
    report = scoring.write_report(scoring.score(archive, rules="0.5"), "out", figures=False)
    assert report.stat().st_size < 10e6
    with opened(browser, report, **PHONE) as page:
        assert page.locator("#leaderboard tbody tr").count() == 11
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        chart = Chart(page, "curves/criteo1tb/validation/time")
        assert chart.figure.locator(".strays").inner_text().endswith(": amos")
        assert_it_prints_whole(page)
