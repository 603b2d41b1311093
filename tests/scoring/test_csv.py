"""eval_measurements.csv after a spreadsheet or a crash."""

import csv
import io

import numpy as np
import pytest

from algoperf import scoring
from algoperf.errors import UsageError
from algoperf.records import evals
from tests.scoring.logs import MISS, notes, timed

HEADER = ["global_step", "score", "validation/num_examples", "validation/wer"]
ROWS = [
    ["1", "20.25", "9", "1.0"],
    ["1500", "1234.5", "9", ""],
    ["3000", "2469.125", "9", "0.085884"],
]
CLEAN = "".join(f"{','.join(row)}\n" for row in [HEADER, *ROWS])


def saved(cell=str, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *([c and cell(c) for c in r] for r in ROWS)])
    return text.getvalue()


def grouped(cell):
    return f"{float(cell):,}".removesuffix(".0")


def read(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / evals.FILE_NAME).write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return evals.read_curve(str(folder), "wer")


FORMS = {
    "excel": saved().encode("utf-8-sig"),
    "no last newline": saved().rstrip(),
    "no last newline, unix": CLEAN.rstrip() + "00",
    "old mac": saved(lineterminator="\r"),
    "unicode text": saved(delimiter="\t").encode("utf-16"),
    "quoted": saved(quoting=csv.QUOTE_ALL),
    "semicolons": "sep=;\n" + saved(delimiter=";"),
    "decimal commas": saved(lambda c: c.replace(".", ","), delimiter=";"),
    "quoted decimal commas": saved(lambda c: c.replace(".", ",")),
    "thousands": saved(grouped),
    "german": saved(lambda c: grouped(c).translate(str.maketrans(".,", ",.")), delimiter=";"),
    "french": saved(lambda c: grouped(c).translate(str.maketrans(".,", ",\u202f")), delimiter=";"),
    "scientific": saved(lambda c: f"{float(c):.9E}"),
    "percent": CLEAN.replace("0.085884", "8.5884%"),
    "error cell": CLEAN.replace("9,\n", "9,#NUM!\n"),
    "title and blank rows": f"My score,,,\n,,,\n{CLEAN},,,\n\n",
    "padding": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "added heading": CLEAN.replace("wer\n", "wer,remark\n"),
    "capitals": saved(header=[name.title() for name in HEADER]),
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "two files joined": CLEAN.replace("3000", f"{','.join(HEADER)}\n3000"),
    "zeros after a power cut": CLEAN + "\0" * 100,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, form):
    curve = read(tmp_path, FORMS[form])
    expected = [[1, 1500, 3000], [20.25, 1234.5, 2469.125], [1, np.nan, 0.085884]]
    np.testing.assert_equal([curve.steps, curve.seconds, curve.validation], expected)
    assert curve.flaws == []


def test_a_file_cut_at_any_byte_never_gives_a_false_hit(tmp_path):
    rows = "1,20.5,9,1.0\n50,99.5,9,0.5312345678901234\n99,180.25,9,0.0953123456789012\n"
    whole = f"{','.join(HEADER)}\n{rows}"
    for length in range(len(whole)):
        curve = read(tmp_path, whole[:length])
        assert curve.seconds.tolist() == [20.5, 99.5, 180.25][: len(curve.seconds)]
        assert len(curve.seconds) >= whole[:length].count("\n") - 1
        assert (curve.validation > 0.0953).all()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN.replace("1234.5", "soon"), "the column score has 'soon'"),
        (CLEAN.replace("/wer", "/loss"), "one column named validation/wer, but has 0"),
        (CLEAN.replace("validation/num_examples", "score"), "named score, but has 2"),
        ("global_step;score;validation/wer\n1.500;2.469;1\n", "point or the comma"),
        (b"\x80\x04\x95\n" * 50, "one column named score"),
        (CLEAN.replace("1500", '"1500'), "never closed"),
        (CLEAN + '"' + "x" * 200_000, "not a CSV file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "binary",
)
def test_a_file_that_cannot_be_trusted_is_refused_by_name(tmp_path, content, complaint):
    with pytest.raises(UsageError, match=f"{evals.FILE_NAME}.*{complaint}"):
        read(tmp_path, content)


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / evals.FILE_NAME).open("wb") as file:
        file.truncate(evals.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 64 MiB"):
        evals.read_curve(str(tmp_path), "wer")


@pytest.mark.parametrize(
    ("content", "seconds", "remark"),
    [
        ("", MISS, "has no eval"),
        (CLEAN.splitlines(keepends=True)[0], MISS, "has no eval"),
        (CLEAN.removesuffix(",0.085884\n"), MISS, "has 1 cut or ragged"),
        (CLEAN.removesuffix("85884\n"), MISS, "may be cut"),
        (CLEAN.rstrip(), 2469.125, "ends in '0.085884' with no newline"),
        (CLEAN.replace("2469.125", ""), MISS, "has 1 row(s) with no time"),
        (CLEAN + "1500,1300.5,9,0.01\n", 2469.125, "repeats steps"),
    ],
)
def test_an_odd_file_is_scored_and_named(tmp_path, content, seconds, remark):
    folder = timed(tmp_path / "a/study_0", "librispeech_conformer", 1)
    read(folder, content)
    board = scoring.score(tmp_path)
    assert board.times == {"a": {"librispeech_conformer": seconds}}
    assert f"{folder.relative_to(tmp_path)} {remark}" in notes(board)
