"""From raw text to the prepared form, and what is said of bad files."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from algoperf.data.datasets.finewebedu import END_OF_TEXT, TRAIN_BLOCKS
from algoperf.data.formats import tfds, tfrecord, tokenizer
from algoperf.data.prepare import finewebedu, wmt
from algoperf.errors import UsageError
from tests import support
from tests.data import raw_text
from tests.data.raw_tables import batches
from tests.fixtures.text import prepare_both
from tests.storage import servers
from tests.support import command, contents, examples, opened

SPLITS = ("train", "validation", "test")
WHOLE = {"wmt": {"max_length": 256, "vocab_size": 32_000}}
WHOLE["finewebedu_lm"] = {"seq_len": 1024, "vocab_size": 50_257}
EUROPARL = "training/europarl-v7.de-en"


@pytest.fixture
def prepare(tmp_path, capsys):
    """Prepares raw files, which it puts in the data set's own folder as the reference does."""

    def run(name, files, *more, expect=0):
        raw_text.write_files(tmp_path / name, files)
        flags = f"--{name}", f"--data_dir={tmp_path}", "--skip_download"
        flags += ("--num_decompression_threads=1",)
        return command(capsys, "data", "prepare", *flags, *more, expect=expect).err

    return run


@pytest.fixture
def with_tokenizer(raw_text_dir):
    return f"--finewebedu_tokenizer_url={raw_text_dir / 'tokenizer.json'}"


def is_same(name, folder, other):
    actual, expected = (contents(root / name / "prepared") for root in (folder, other))
    for files in (actual, expected):
        files["index.json"] = json.loads(files["index.json"])["splits"]
    return actual == expected


def stored_pairs(folder, split):
    source = opened("wmt", folder, **WHOLE["wmt"]).whole[split]
    sides = examples(source).values()
    text = source.vocabulary.decode
    return [
        tuple(text(ids[: ids.index(2)]) for ids in pair) for pair in np.stack([*sides], 1).tolist()
    ]


def stored_tokens(folder, split):
    arrays = examples(opened("finewebedu_lm", folder, **WHOLE["finewebedu_lm"]).whole[split])
    np.testing.assert_equal(arrays["inputs"][:, 1:], arrays["targets"][:, :-1])
    return np.hstack([arrays["inputs"][:, :1], arrays["targets"]]).ravel()


def shards_of(split):
    """Returns a split's pairs in the shards that tensorflow-datasets would write."""
    names = {"validation": ["newstest2013"], "test": ["newstest2014"]}
    keyed = sorted(
        (int(hashlib.md5(f"{split}{name}/0/{line}".encode()).hexdigest(), 16), pair)
        for name in names.get(split, list(raw_text.subsets())[:4])
        for line, pair in enumerate(raw_text.subsets()[name])
    )
    count = 16 if split == "train" else 1
    edges = [round(len(keyed) * n / count) for n in range(count + 1)]
    return [[pair for _, pair in keyed[edges[n] : edges[n + 1]]] for n in range(count)]


def records():
    files = {}
    for name, splits in (("wmt17_translate", ["train"]), ("wmt14_translate", SPLITS[1:])):
        info = {"name": name, "splits": []}
        for split, shards in zip(splits, map(shards_of, splits), strict=True):
            info["splits"].append({"name": split, "shardLengths": list(map(len, shards))})
            names = tfds.shard_names(tfds.TEMPLATE, name, split, len(shards))
            for file, shard in zip(names, shards, strict=True):
                encoded = (tfrecord.encode({"de": d.encode(), "en": e.encode()}) for d, e in shard)
                files[f"{name}/de-en/1.0.0/{file}"] = b"".join(encoded)
        files[f"{name}/de-en/1.0.0/dataset_info.json"] = json.dumps(info).encode()
    return files


def arrow_files(rows):
    files = {}
    for number, half in enumerate((rows[:50], rows[50:])):
        table, sink = pyarrow.table({"input_ids": half}), pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=20)
        name = f"fwedu_10B_tokenized/data-{number:05}-of-00002.arrow"
        files[name] = sink.getvalue().to_pybytes()
    return files


@pytest.mark.parametrize("split", SPLITS)
def test_pairs_are_in_the_order_in_which_tensorflow_datasets_reads_them(split, texts):
    shards = shards_of(split)
    expected = [pair for at in (0, 16) for shard in shards for pair in shard[at : at + 16]]
    assert stored_pairs(texts, split) == expected


@pytest.mark.parametrize(
    "files",
    [
        raw_text.archives,
        records,
        lambda: {
            k: b"\xef\xbb\xbf" + v.replace(b"\n", b"\r\n") for k, v in raw_text.members().items()
        },
        lambda: {
            k: v + b"\n\n" if "de" in k[-6:] else v[:-1] for k, v in raw_text.members().items()
        },
    ],
    ids=["archives", "records", "from Windows", "other last lines"],
)
def test_each_form_of_the_pairs_gives_the_same(files, prepare, texts, tmp_path):
    assert "Runs will be unofficial" in prepare("wmt", files())
    assert is_same("wmt", tmp_path, texts)


def test_only_a_newline_ends_a_sentence_and_a_pair_needs_both_sides(prepare, tmp_path):
    pairs = [("a\rb", "c d"), ("", "e"), ("f", ""), ("g\u2028h", "i")]
    raw_text.write_pairs(tmp_path / "wmt", **dict.fromkeys(SPLITS, pairs))
    prepare("wmt", {})
    assert sorted(stored_pairs(tmp_path, "test")) == [("a b", "c d"), ("g h", "i")]


def test_the_references_tokenizer_is_used_if_it_is_there(prepare, tmp_path):
    reference = tokenizer.train(["null zero one"], 100)
    prepare("wmt", raw_text.members() | {wmt.TOKENIZER_FILE: reference.model})
    dataset = opened("wmt", tmp_path, **WHOLE["wmt"])
    assert dataset.sources["test"].vocabulary.model == reference.model
    assert f"the tokenizer has {len(reference)} pieces, not 32,000" in dataset.unofficial
    assert any("⁇" in english for _, english in stored_pairs(tmp_path, "test"))


def test_the_tokenizer_learns_from_the_first_pairs_alone(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(wmt, "_TOKENIZER_TEXT_BYTES", 1)
    prepare("wmt", raw_text.members())
    known = set("".join(shards_of("train")[0][0]))
    assert set("".join(sum(stored_pairs(tmp_path, "train"), ()))) == known | {"⁇"}


def changed(files, name, change):
    return {k: v for k, v in (files | {name: change(files.get(name))}).items() if v is not None}


@pytest.mark.parametrize(
    ("files", "name", "change", "words"),
    [
        (raw_text.members, f"{EUROPARL}.en", lambda b: b"more\n" + b, "has 150 sentences, but"),
        (
            raw_text.members,
            f"{EUROPARL}.de",
            lambda b: b"\n\n\xfc" + b,
            "de, line 3: it is not UTF-8",
        ),
        (raw_text.members, "dev/newstest2013.en", lambda b: b"\n" * 11, "hold no pair"),
        (raw_text.members, "dev/newstest2013.en", lambda b: b" \n" * 11, "hold no pair"),
        (raw_text.members, "dev/newstest2013.de", lambda b: b"", "has 0 sentences"),
        (raw_text.members, "rapid2016.de-en.en", lambda b: None, "lacks rapid2016.de-en.en"),
        (raw_text.members, wmt.TOKENIZER_FILE, lambda b: b"text", "is no SentencePiece model"),
        (raw_text.archives, "dev.tgz", lambda b: b[:-9], "dev.tgz is cut off or damaged"),
        (raw_text.archives, "dev.tgz", lambda b: b"<html>", "dev.tgz is cut off or damaged"),
        (
            raw_text.archives,
            "dev.tgz",
            lambda b: raw_text.archives()["rapid2016.tgz"],
            "lacks dev/news",
        ),
        (
            records,
            "wmt14_translate/de-en/1.0.0/wmt14_translate-test.tfrecord-00000-of-00001",
            lambda b: b[:-6] + b"?" + b[-5:],
            "00001, record 8: its checksum is wrong",
        ),
    ],
)
def test_a_bad_file_of_pairs_is_named(files, name, change, words, prepare, tmp_path):
    assert words in prepare("wmt", changed(files(), name, change), expect=2)
    with pytest.raises(UsageError, match="holds no prepared wmt"):
        opened("wmt", tmp_path)


def test_documents_are_shuffled_whole_and_none_is_in_both_splits(texts):
    documents = {ids[0]: [*ids, END_OF_TEXT] for ids in raw_text.documents()}
    firsts = {}
    for split in ("train", "validation"):
        tokens = stored_tokens(texts, split)
        firsts[split] = tokens[np.roll(np.append(tokens[:-1], END_OF_TEXT), 1) == END_OF_TEXT]
        joined = [token for first in firsts[split] for token in documents[first]]
        assert tokens.tolist() == joined[: len(tokens)]
        assert firsts[split].tolist() != sorted(firsts[split])
    assert not set(firsts["train"]) & set(firsts["validation"])
    # Nine tenths of 140, less what the last part of a block held.
    assert (121 <= len(firsts["train"]) <= 126, 9 <= len(firsts["validation"]) <= 14) == (
        True,
        True,
    )


def test_parts_follow_on_from_one_another(prepare, with_tokenizer, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(finewebedu, "BLOCKS_PER_PART", 3)
    monkeypatch.setattr("algoperf.data.prepare.finewebedu_documents._TOKENS_PER_PART", 900)
    monkeypatch.setattr("algoperf.data.prepare.finewebedu_documents._DOCUMENTS_AT_ONCE", 2)
    prepare("finewebedu", raw_text.parquet_files(), with_tokenizer)
    assert len(list(tmp_path.rglob("validation-*.bin"))) == 2
    for split in ("train", "validation"):
        np.testing.assert_equal(stored_tokens(tmp_path, split), stored_tokens(texts, split))


def test_the_whole_data_set_gives_the_published_number_of_blocks():
    def counts(tokens):
        ends = np.linspace(0, tokens, 100_001).astype(np.int64)[1:]
        train, validation = finewebedu.split_ranges(ends).values()
        assert validation.start in ends
        assert train[-1] + finewebedu.BLOCK <= validation.start
        return len(train)

    assert counts(9.954e9) == TRAIN_BLOCKS
    assert counts(9.8e9) == 0.9 * 9.8e9 // finewebedu.BLOCK


def test_only_the_first_held_out_blocks_are_the_validation_split(texts):
    dataset = opened("finewebedu_lm", texts, num_validation_examples=2, **WHOLE["finewebedu_lm"])
    assert not any("validation" in remark for remark in dataset.unofficial)
    first = examples(dataset.sources["validation"])["inputs"]
    np.testing.assert_equal(first, stored_tokens(texts, "validation").reshape(-1, 1025)[:2, :-1])


def test_the_references_tokenised_documents_give_the_same_with_no_tokenizer(
    prepare, texts, tmp_path
):
    rows = [[*ids, END_OF_TEXT][: len(ids) + ids[0] % 2] for ids in raw_text.documents()]
    raw_text.write_files(tmp_path / "fineweb_edu_10B", arrow_files([[], *rows]))
    prepare("finewebedu", {})
    assert is_same("finewebedu", tmp_path, texts)


def test_a_document_on_each_line_gives_the_same(prepare, with_tokenizer, texts, tmp_path):
    lines = "\r\n\r\n".join(map(raw_text.as_text, raw_text.documents())).encode("utf-8-sig")
    prepare("finewebedu", {"documents.txt": lines}, with_tokenizer)
    assert is_same("finewebedu", tmp_path, texts)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"documents.txt": b"1 2\n3\n"}, "2 documents of 5 tokens"),
        ({"documents.txt": b"\n\n"}, "documents.txt holds no text"),
        ({"documents.txt": b"1\n\xff\n"}, "documents.txt, line 2: it is not UTF-8"),
        ({"000_00000.parquet": raw_text.as_parquet(text=["1"])[:-5]}, "parquet cannot be read"),
        (
            {"000_00000.parquet": raw_text.as_parquet(body=["1"])},
            "no column 'text' of strings, but body",
        ),
        (
            arrow_files([[1]] * 70 + [[60_000]]),
            "00002.arrow cannot be read after document 20: an id",
        ),
        (dict([*arrow_files([[1]] * 51).items()][1:]), "lacks data-00000-of-00002.arrow"),
    ],
)
def test_a_bad_file_of_documents_is_named(files, words, prepare, with_tokenizer):
    assert words in prepare("finewebedu", files, with_tokenizer, expect=2)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("documents.parquet", "the text in documents.parquet is not FineWeb-Edu's"),
        ("000_00000.parquet", "the text lacks 001_00000.parquet, 002_00000.parquet"),
    ],
)
def test_other_text_or_another_tokenizer_makes_runs_unofficial(
    name, reason, prepare, with_tokenizer, tmp_path
):
    files = {name: raw_text.as_parquet(text=list(map(raw_text.as_text, raw_text.documents())))}
    assert reason in prepare("finewebedu", files, with_tokenizer)
    reasons = "; ".join(opened("finewebedu_lm", tmp_path).unofficial)
    assert reason in reasons
    assert "the tokenizer is not GPT-2's" in reasons


def test_archives_that_are_there_already_are_checked_too(prepare, tmp_path):
    sums = support.write(tmp_path / "sums", f"{'0' * 64}  dev.tgz\n")
    printed = prepare("wmt", raw_text.archives(), f"--checksums={sums}", expect=2)
    assert "dev.tgz has the checksum" in printed


def test_a_run_refuses_a_changed_length_of_a_sentence(texts, tmp_path):
    part = Path(shutil.copytree(texts / "wmt", tmp_path / "wmt"), "prepared/validation-pairs.bin")
    part.write_bytes(bytes([part.read_bytes()[0] - 1]) + part.read_bytes()[1:])
    with pytest.raises(UsageError, match=r"validation-pairs\.bin has changed"):
        opened("wmt", tmp_path)


def test_a_missing_or_wrong_tokenizer_is_named(prepare, tmp_path):
    assert "tokenizer.json is needed" in prepare("finewebedu", {"documents.txt": b"1"}, expect=2)
    other = json.loads(raw_text.tokenizer()) | {"added_tokens": []}
    other["model"]["vocab"] = {"0": 0}
    for content, words in (("<html>", "is no tokenizer"), (json.dumps(other), "another model's")):
        support.write(tmp_path / "downloads" / "tokenizer.json", content)
        assert words in prepare("finewebedu", {}, expect=2)


def test_a_second_try_tokenises_only_what_is_left(prepare, with_tokenizer, texts, tmp_path):
    files = raw_text.parquet_files()
    prepare("finewebedu", files | {"013_00000.parquet": b""}, with_tokenizer, expect=2)
    # A file that was finished is not read again, so it may as well be garbage of that size and age.
    first = tmp_path / "finewebedu" / "000_00000.parquet"
    shutil.copystat(
        first, garbage := support.write(tmp_path / "garbage", "x" * first.stat().st_size)
    )
    garbage.replace(first)
    prepare("finewebedu", {"013_00000.parquet": files["013_00000.parquet"]}, with_tokenizer)
    assert is_same("finewebedu", tmp_path, texts)


@pytest.mark.slow
def test_gpt2s_own_tokenizer_is_the_published_file_and_gives_its_ids(prepare, gpt2, tmp_path):
    files = {"documents.txt": b"Hello, world!\n" * 3000}
    printed = prepare("finewebedu", files, f"--finewebedu_tokenizer_url={gpt2}")
    assert "not the published file" not in printed
    assert "the tokenizer is not" not in printed
    assert stored_tokens(tmp_path, "train")[:6].tolist() == [15496, 11, 995, 0, END_OF_TEXT, 15496]


@pytest.mark.parametrize("name", raw_text.NAMES)
def test_verify_finds_a_changed_byte_and_bench_input_measures_it(name, texts, tmp_path, capsys):
    flags = f"--workload={name}", f"--data_dir={shutil.copytree(texts, tmp_path / 'copy')}"
    speed = json.loads(command(capsys, "bench", "input", *flags, "--seconds=0", "--json").out)
    assert (speed["layout"], speed["images"]) == ("prepared tables", 3 * 128)
    assert "found no problem" in command(capsys, "data", "verify", *flags).out
    (part,) = tmp_path.glob(f"copy/{raw_text.NAMES[name]}/prepared/validation-*")
    part.write_bytes(part.read_bytes()[:-1] + b"\x7f")
    assert f"{part} has changed" in command(capsys, "data", "verify", *flags, expect=1).out


def test_a_run_refuses_a_changed_tokenizer(texts, tmp_path):
    part = Path(shutil.copytree(texts / "wmt", tmp_path / "wmt"), "prepared/tokenizer-model.bin")
    part.write_bytes(part.read_bytes().replace(b"eins", b"ains"))
    with pytest.raises(UsageError, match=r"tokenizer-model\.bin has changed"):
        opened("wmt", tmp_path)


def test_the_first_format_still_reads_as_its_raw_files_do(tmp_path):
    stored = support.ROOT / "tests" / "formats" / "tables_1"
    prepare_both(raw_text.write_miniatures(tmp_path), tmp_path, tmp_path / "tokenizer.json")
    for split in SPLITS:
        assert stored_pairs(stored, split) == stored_pairs(tmp_path, split)
    for split in SPLITS[:2]:
        np.testing.assert_equal(stored_tokens(stored, split), stored_tokens(tmp_path, split))


@pytest.mark.slow
def test_a_bucket_gives_the_batches_and_the_tokenizer_of_a_disk(texts, tmp_path, monkeypatch):
    def first_batches(dataset):
        return batches(dataset.task.train_stream(dataset.sources["train"], 16, 1), 3)

    with servers.store("gs", tmp_path) as (port, client):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        for key, content in contents(texts).items():
            client.pipe_file(f"data/sets/{key}", content)
        for name in reversed(raw_text.NAMES):
            local, remote = opened(name, texts), opened(name, "gs://data/sets")
            assert remote.identity() == local.identity()
            np.testing.assert_equal(first_batches(remote), first_batches(local))
    assert remote.whole["test"].vocabulary.model == local.whole["test"].vocabulary.model
