"""The report's figures and tables for a paper, and the size of its page."""

import itertools
import json
import math
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from PIL import Image
from skimage.color import deltaE_cie76, rgb2lab

from algoperf import scoring
from algoperf.errors import UsageError
from algoperf.scoring.report import metrics, page_data, styles
from algoperf.scoring.report.charts import Axis
from tests.scoring.logs import BASE, field, timed, trial
from tests.scoring.report_logs import NAME, three_entries
from tests.support import command, write


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return three_entries(tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def board(logs):
    return scoring.score(logs, workloads="ogbg")


@pytest.fixture(scope="module")
def report(board, tmp_path_factory):
    return scoring.write_report(board, tmp_path_factory.mktemp("report"), figures=False)


def colours_in(figure):
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.get_lines(), strict=True)
    return {text.get_text(): line.get_color() for text, line in pairs}


def assert_fits_a_page_with_no_collision(figure):
    assert figure.get_figheight() < 11.5
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw(renderer)
    labels = [
        label
        for axes in figure.axes
        for label in (*axes.get_xticklabels(), *axes.get_yticklabels(), axes.title)
        if label.get_text()
    ]
    boxes = [(label.get_text(), label.get_window_extent(renderer)) for label in labels]
    pairs = itertools.combinations(boxes, 2)
    assert [(a, b) for (a, first), (b, second) in pairs if first.overlaps(second)] == []
    assert [text for text, box in boxes if box.x0 < 0 or box.x1 > figure.bbox.x1] == []


@pytest.mark.full
def test_each_figure_is_a_pdf_and_a_png_that_is_not_blank(logs, capsys):
    printed = command(capsys, "report", logs, "--output_dir=out", f"--display_names=lost={NAME}2")
    pictures = sorted(Path("out/figures").glob("*.png"))
    assert {path.stem for path in pictures} >= {
        *("leaderboard", "performance_profile", "time_to_target", "where_the_time_went"),
        *("curves_by_time", "curves_by_steps", "workload_ogbg", "training_ogbg"),
        *("scores_by_target", "scores_by_tuning_budget", "best_of_k_trials"),
        *("hyperparameters_fast", "hyperparameters_lost"),
    }
    assert f"Drawing the figures: 0 of {len(pictures)} figures" in printed.err
    for path in pictures:
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert len(Image.open(path).getcolors(1 << 24)) > 100


@pytest.mark.full
def test_the_profile_under_the_references_name_has_the_chosen_colours(tmp_path, capsys):
    field(tmp_path, {"a": {"ogbg": [1]}})
    command(capsys, "report", tmp_path, "--colors=a=#ff0033")
    pdf = Path("scoring_results/performance_profile_by_score.pdf").read_bytes()
    drawing = zlib.decompressobj().decompress(pdf.partition(b"stream\n")[2])
    assert b"1 0 0.2 RG" in drawing.replace(b"\n", b" ")


def test_a_figure_takes_names_colours_a_metric_and_ranges(board):
    figure = scoring.make_figures(
        board,
        display_names={"fast": "Ours", NAME: "Theirs"},
        colors="fast=#123456",
        metric="train/loss",
        curves="median",
        x_range="ogbg=10:300",
        y_range=(0.1, 0.6),
        log_axes="x",
    )["workload_ogbg"]
    (axes,) = figure.axes
    assert list(colours_in(figure)) == ["Ours", "Theirs", "lost"]
    assert (axes.get_xlim(), axes.get_ylim()) == ((10, 300), (0.1, 0.6))
    assert (axes.get_xscale(), axes.get_ylabel()) == ("log", "train/loss")
    (line,) = (line for line in axes.lines if line.get_color() == "#123456")
    assert line.get_xydata().tolist() == [[50, 0.5], [110, 0.25]]


def test_a_figure_prints_the_target_and_marks_what_diverged_or_is_off_the_axis(board):
    figure = scoring.make_figures(board, curves="all")["workload_ogbg"]
    assert figure.axes[0].get_title() == "ogbg, target 0.28098"
    # Nine trials diverged, six reached the target, and the nine of `lost` are below the axis.
    assert [len(dots.get_offsets()) for dots in figure.axes[0].collections] == [9, 6, 9]
    assert "a cross for diverging" in figure.get_suptitle()


def test_curves_by_steps_warn_once_of_outlying_steps_and_explain_a_variants_mark(tmp_path):
    steps = {"a": 9000, "b": 9500, "c": 9900, "lawa": 30, "lawa2": 40}
    for (name, step), workload in itertools.product(steps.items(), ("ogbg", "ogbg_model_size")):
        seconds = math.inf if (name, workload) == ("lawa2", "ogbg") else 9
        log = timed(tmp_path / name / "study_0", workload, seconds) / "eval_measurements.csv"
        log.write_text(log.read_text().replace("\n100,", f"\n{step},"))
    figure = scoring.make_figures(scoring.score(tmp_path, rules="0.5"))["curves_by_steps"]
    caption = " ".join(figure.get_suptitle().split())
    assert re.findall("A step of (.*?) may be", caption) == ["lawa, lawa2"]
    assert "† for a held-out variant" in caption


def test_a_divergence_is_not_drawn_at_a_value_from_long_before_it(tmp_path):
    folder = timed(tmp_path / "a/study_0", "ogbg", math.inf)
    rows = ("global_step,loss,grad_norm", "0,2,5", "25,1,6", "48,4,", "49,3,", "50,nan,")
    write(folder / "measurements.csv", "\n".join(rows) + "\n")
    loss, norm = scoring.make_figures(scoring.score(tmp_path))["training_ogbg"].axes
    assert loss.collections[0].get_offsets().tolist() == [[50, 3]]
    ((step, height),) = norm.collections[0].get_offsets()
    assert step == 50
    assert 6 < height < norm.get_ylim()[1]


def test_a_search_is_drawn_on_its_own_scale_between_its_bounds(tmp_path):
    meta_data = {"search_ranges": {"rate": {"min": 1e-4, "max": 1, "scaling": "log"}}}
    for number, seconds in enumerate((30, 20, math.inf), 1):
        files = {"hparams": {"rate": number / 10}, "meta_data_0": meta_data}
        timed(tmp_path / "a/study_0", "ogbg", seconds, number, **files)
    (axes,) = scoring.make_figures(scoring.score(tmp_path))["hyperparameters_a"].axes
    assert (axes.get_xscale(), axes.get_ylabel()) == ("log", "seconds to target")
    assert [line.get_xdata()[0] for line in axes.lines] == [1e-4, 1]
    miss, hits = (dots.get_offsets().tolist() for dots in axes.collections)
    assert sorted(hits) == [[0.1, 30], [0.2, 20]]
    assert 30 < miss[0][1] < axes.get_ylim()[1]


@pytest.mark.parametrize("status", ["target_reached", "budget_spent"])
def test_the_best_of_k_says_if_trials_that_stopped_at_the_target_hold_it_down(tmp_path, status):
    for number in (1, 2):
        timed(tmp_path / "a/study_0", "ogbg", 5, number, summary={"status": status})
    caption = scoring.make_figures(scoring.score(tmp_path))["best_of_k_trials"].get_suptitle()
    assert ("These values are understated" in caption) == (status == "target_reached")


def test_caveats_and_the_verdict_use_the_display_names(tmp_path, capsys):
    timed(tmp_path / "a/study_0", "ogbg", 5, summary={"unofficial": ["the data is fake"]})
    timed(tmp_path / "b/study_0", "ogbg", 9)
    printed = command(capsys, "report", tmp_path, "--nofigures", "--display_names=a=Ours")
    assert "Scoring, and writing the page" in printed.err
    text = Path("scoring_results/leaderboard.md").read_text()
    assert "| 1 | Ours | " in text
    assert "The lead of Ours over b" in text
    assert "Unofficial (Ours): " in text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--display_names=fats=A", "no submission 'fats'. Did you mean"),
        ("--display_names=fast=lost", "two submissions as 'lost'"),
        ("--display_names=fast", "NAME=VALUE"),
        ("--display_names=fast=", "no name"),
        ("--colors=fast=red;x", "Write a colour as #0072b2"),
        ("--metric=los", "no trial has values of 'los'. Did you mean"),
        ("--y_range=2:1", "LOW below HIGH"),
        ("--y_range=0:nan", "LOW below HIGH"),
        ("--x_range=wmt=0:1", "no workload 'wmt'"),
        ("--x_range=0:1 --log_axes=xy", "starts above 0"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(logs, capsys, flag, message):
    assert message in command(capsys, "report", logs, "--replicates=0", *flag.split(), expect=2).err
    assert not Path("scoring_results").exists()


def test_the_page_notes_files_left_from_an_earlier_scoring(logs, capsys):
    write(Path("scoring_results/gone_summary.csv"), "")
    command(capsys, "report", logs, "--replicates=0", "--nofigures", "--display_names=fast=Ours")
    assert "gone_summary.csv" in Path("scoring_results/report.html").read_text()


def test_an_entry_keeps_its_colour_when_its_rank_and_its_rivals_change(tmp_path):
    boards = [
        scoring.score(field(tmp_path / str(n), {e: {"ogbg": [t]} for e, t in times.items()}))
        for n, times in enumerate([{"mine": 1, "adamw": 2}, {"soap": 1, "adamw": 2, "mine": 3}])
    ]
    before, after = (colours_in(scoring.make_figures(b)["performance_profile"]) for b in boards)
    assert before.items() < after.items()


def test_a_newcomer_that_wants_the_same_colour_does_not_take_it_in_that_folder(tmp_path):
    alone = {name: styles.styles_of([name], {}, {})[name].light for name in "abcdefghijklm"}
    newcomer, first = next(
        (a, b) for a, b in itertools.combinations(alone, 2) if alone[a] == alone[b]
    )
    for name in (first, newcomer):
        field(tmp_path, {name: {"ogbg": [1]}})
        scoring.write_report(scoring.score(tmp_path), "out", figures=False)
    colours = json.loads(Path("out/colors.json").read_text())["colors"]
    assert colours[first] == alone[first] != colours[newcomer]
    write(Path("out/colors.json"), '{"format_version": 1, "colors": {"a": "url(x)"}}')
    with pytest.raises(UsageError, match="delete it"):
        scoring.write_report(scoring.score(tmp_path), "out", figures=False)


# Machado, Oliveira and Fernandes (2009) model colour blindness otherwise than the palette's code.
@pytest.mark.parametrize(
    "vision",
    [
        np.eye(3),
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    ],
    ids=["normal", "protanopia", "deuteranopia"],
)
@pytest.mark.parametrize("count", [12, 24])
def test_entries_with_the_same_dashes_have_colours_that_can_be_told_apart(vision, count):
    def seen(style):
        return rgb2lab(np.clip(vision @ np.array(to_rgb(style.light)) ** 2.2, 0, 1) ** (1 / 2.2))

    chosen = styles.styles_of([f"entry {n}" for n in range(count)], {}, {}).values()
    assert len({style.light for style in chosen}) == 12
    pairs = [(a, b) for a, b in itertools.combinations(chosen, 2) if a.dashes == b.dashes]
    assert min(deltaE_cie76(seen(a), seen(b)) for a, b in pairs) > 15


def test_light_blue_is_not_taken_for_the_faint_lines_of_dark_blue():
    colours = {"dark": "#0072b2", "light": "#56b4e9", "orange": "#d55e00"}
    dark, light, orange = styles.styles_of(colours, {}, colours).values()
    assert dark.dashes == orange.dashes != light.dashes


def crowded(root, entries, workloads):
    """Writes entries with long names, whose searches have ranges that need long tick labels."""
    for entry, workload, n in itertools.product(range(entries), workloads, (1, 2, 3)):
        point = {
            "eps": 1.2345e-9 + n * 1e-13,
            "beta": 1 - n * 1e-5,
            "lr": 30.0**-n,
            "kind": "W" * n * 6,
        }
        study = root / f"an_optimizer_with_a_very_long_name_{entry}" / "study_0"
        timed(study, workload, 1e5 * n + entry, n, hparams=point)
    return scoring.score(root, rules="0.6")


@pytest.mark.slow
def test_tick_labels_do_not_collide_and_a_long_figure_goes_on_in_another(tmp_path):
    figures = scoring.make_figures(crowded(tmp_path, 1, BASE[:5]))
    first, second = (name for name in figures if name.startswith("hyperparameters"))
    assert second == f"{first}.2"
    assert len(figures[second].axes) == 5 * 4 - 15
    assert_fits_a_page_with_no_collision(figures[second])


@pytest.mark.full
@pytest.mark.parametrize("source", ["published", "crowded"])
def test_every_figure_fits_a_page_with_no_collision(request, tmp_path, source):
    if source == "published":
        board = scoring.score(request.getfixturevalue("archive"), rules="0.5", by="steps")
    else:
        board = crowded(tmp_path, 40, BASE)
    figures = scoring.make_figures(board)
    for name in figures:
        if not name.startswith("hyperparameters") or "name_0" in name:
            assert_fits_a_page_with_no_collision(figures[name])


def test_the_tables_for_a_paper_keep_names_as_text_and_have_labels_and_short_captions(report):
    html = MarkdownIt("js-default").render(report.with_name("leaderboard.md").read_text())
    assert "<td>=&lt;img src=x onerror=alert(1)&gt;$\\oops$ &amp; 50%{x}_|*b*</td>" in html
    latex = report.with_name("leaderboard.tex").read_text()
    assert r"\$\textbackslash{}oops\$ \& 50\%\{x\}\_\textbar{}{*}b{*} & 0.7020" in latex
    assert r"\caption[Leaderboard]{Leaderboard. The lead of fast" in latex
    assert r"\label{tab:leaderboard}" in latex


@pytest.mark.full
def test_the_latex_compiles(logs):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex, which is in Debian's texlive-latex-recommended")
    board = scoring.score(logs, workloads="ogbg", target_relaxations="all=0.1")
    names = {"fast": "[β-Λion] ~^#--é"}
    scoring.write_report(board, ".", figures=False, display_names=names)
    stems = [path.stem for path in Path().glob("*.tex")]
    body = "".join(rf"\input{{{s}}}\ref{{tab:{s.replace('_', '-')}}}\clearpage" for s in stems)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(
        rf"{preamble}\begin{{document}}\listoftables{body}\end{{document}}"
    )
    for _ in range(2):
        arguments = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stdout
    assert not re.search("undefined|multiply defined|too large|Overfull", result.stdout)
    assert Path("paper.lot").read_text().count(r"\contentsline") == len(stems) == 8


@pytest.mark.slow
def test_logs_with_next_to_nothing_in_them_still_get_a_report(tmp_path, capsys):
    field(tmp_path, {"a": {"criteo1tb": [0.0]}})
    trial(tmp_path / "a/study_0/ogbg_jax/trial_1", [])
    trial(tmp_path / "b/study_0/wmt_jax/trial_1", [(0, math.nan)], "bleu", hparams={"x": 1})
    trial(tmp_path / "b/study_0/criteo1tb_jax/trial_1", [(1, 1e308), (2, math.inf)], "loss")
    timed(tmp_path / "b/study_0", "fastmri", 1, hparams={"x": [1, {}], "y": 10**400})
    (tmp_path / "c/study_0/ogbg_jax/trial_1").mkdir(parents=True)
    command(capsys, "report", tmp_path, "--output_dir=out", "--nofigures")
    page = Path("out/report.html").read_text()
    assert "nan%" not in page
    assert "3 entries, 5 trials" in page
    figures = scoring.make_figures(scoring.score(tmp_path), log_axes="xy", curves="band")
    assert_fits_a_page_with_no_collision(figures["curves_by_time"])


def test_a_workload_with_no_target_gets_a_report_by_best_value(tmp_path):
    summary = {"target_metric_name": "accuracy", "higher_is_better": True}
    for name, number in itertools.product("ab", (1, 2)):
        folder = tmp_path / name / f"study_0/toy_jax/trial_{number}"
        trial(
            folder, [(1, 0.1), (2, number / 4)], "accuracy", hparams={"x": number}, summary=summary
        )
    board = scoring.score(tmp_path, by="best")
    scoring.write_report(board, "out", figures=False)
    assert "| a | 0.5 |" in Path("out/best_values.md").read_text()
    (axes,) = scoring.make_figures(board)["hyperparameters_a"].axes
    assert (axes.get_title(), axes.get_ylim()) == ("a on toy", pytest.approx((0.235, 0.515)))


def test_thinning_keeps_a_spike_a_gap_the_hit_and_the_last_steps():
    y = np.linspace(1, 0, 10_000)
    y[[1234, 5678]] = 99, math.nan
    x, y = metrics.thinned(metrics.Values({"steps": np.arange(10_000)}, y), 100, 4321)
    assert len(y) <= 104
    assert {0, 1234, 4321, 5678, *range(9990, 10_000)} <= set(x["steps"])


@pytest.mark.slow
def test_longer_logs_do_not_grow_the_page_past_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(page_data, "_MAX_NUMBERS", 1000)
    generator, sizes = np.random.default_rng(0), []
    for evals in (100, 4000):
        for number in range(1, 11):
            rows = np.sort(generator.random((evals, 2)) / 4, axis=0).tolist()
            trial(tmp_path / f"a/study_0/ogbg_jax/trial_{number}", rows)
        page = scoring.write_report(scoring.score(tmp_path), "out", figures=False)
        sizes.append(page.stat().st_size)
    assert sizes[1] - sizes[0] < 1000


@pytest.mark.parametrize(
    ("axis", "characters", "labels"),
    [
        (Axis("", 0, 64_000), 99, "0 20k 40k 60k"),
        (Axis("", 0.1236, 0.1239), 99, "0.1236 0.12365 0.1237 0.12375 0.1238 0.12385 0.1239"),
        (Axis("", 0.1236, 0.1239), 24, "0.1236 0.1237 0.1238 0.1239"),
        (Axis("", 2e-4, 2e-2, log=True), 99, "0.0003 0.001 0.003 0.01"),
        (Axis("", 1e-9, 2, log=True), 99, "1e-09 1e-06 0.001 1"),
        (Axis("", 0.91, 0.99, log=True), 99, "0.92 0.94 0.96 0.98"),
        (Axis("", 0.9, 2.1, is_count=True), 99, "1 2"),
    ],
)
def test_ticks_are_round_numbers(axis, characters, labels):
    assert [label for _, label in axis.ticks(characters)] == labels.split()
