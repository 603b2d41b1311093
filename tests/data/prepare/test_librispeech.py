"""From each raw form of LibriSpeech to the prepared one, and what is said of bad files."""

import itertools
import json
import shutil

import numpy as np
import pytest

from algoperf.data.formats import tokenizer
from algoperf.data.prepare import librispeech
from algoperf.errors import UsageError
from tests import support
from tests.data import raw_speech
from tests.data.raw_tables import batches
from tests.storage import servers
from tests.support import command, examples, opened

NAME = "librispeech_conformer"
TRANSCRIPT, CLIP = (
    f"LibriSpeech/dev-clean/12/98/12-98{end}" for end in (".trans.txt", "-0001.flac")
)


@pytest.fixture
def prepare(tmp_path, capsys):
    def run(expect=0):
        flags = "--librispeech", f"--data_dir={tmp_path}", "--skip_download"
        return command(capsys, "data", "prepare", *flags, expect=expect).err

    return run


@pytest.fixture
def folders(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "librispeech")


@pytest.fixture
def reference_layout(spoken, tmp_path):
    return raw_speech.write_references_layout(tmp_path / "librispeech", tokenizer_in(spoken))


def tokenizer_in(folder):
    return opened(NAME, folder).whole["test"].vocabulary


def everything(folder, **inputs):
    dataset = opened(NAME, folder, inputs=inputs, **raw_speech.WHOLE)
    stream = dataset.task.train_stream(dataset.sources["train"], 4, 0)
    return [*batches(stream, 6), *map(examples, dataset.sources.values())]


def test_each_utterance_has_its_samples_and_its_text(spoken):
    for split, source in opened(NAME, spoken, **raw_speech.WHOLE).whole.items():
        subsets = (
            name for name, subset_split in librispeech.SUBSETS.items() if subset_split == split
        )
        expected, arrays = (
            {k: v for s in subsets for k, v in raw_speech.texts(s).items()},
            examples(source),
        )
        assert len(source) == len(expected)
        for row, (name, text) in enumerate(expected.items()):
            samples, tokens = arrays["counts"][row]
            np.testing.assert_equal(arrays["samples"][row, :samples], raw_speech.samples_of(name))
            assert not arrays["samples"][row, samples:].any()
            assert source.vocabulary.decode(arrays["ids"][row, :tokens]) == text
            assert arrays["ids"][row, tokens - 1 :].tolist() == [tokenizer.END] + [0] * (
                16 - tokens
            )


def test_an_epoch_is_a_new_permutation_without_its_remainder(spoken):
    dataset = opened(NAME, spoken, **raw_speech.WHOLE)
    two_epochs = batches(dataset.task.train_stream(dataset.sources["train"], 4, 0), 10)
    first, second = np.reshape([batch["counts"][:, 0] for batch in two_epochs], (2, 20)).tolist()
    assert len(set(first)) == len(set(second)) == 20
    assert first != second


def test_archives_give_the_batches_of_folders(corpus, spoken, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(librispeech, "_UTTERANCES_PER_PART", 3)
    for name, content in raw_speech.archives(corpus).items():
        (tmp_path / name).write_bytes(content)
    assert "has 21 rows, not the published 263,840" in prepare()
    np.testing.assert_equal(everything(tmp_path), everything(spoken))


def test_the_references_layout_gives_them_too(reference_layout, spoken, prepare, tmp_path):
    id_list = reference_layout / "dev-clean.csv"
    id_list.write_bytes(
        (id_list.read_text().upper() + ",").replace("\n", ",\r\n").encode("utf-8-sig")
    )
    prepare()
    np.testing.assert_equal(everything(tmp_path), everything(spoken))


def test_a_transcript_may_be_saved_by_any_editor(folders, spoken, prepare, tmp_path):
    text = (folders / TRANSCRIPT).read_text().replace("\n", " \r\n\r\n").replace(" ", "\t", 1)
    (folders / TRANSCRIPT).write_bytes(text.rstrip().encode("utf-8-sig"))
    (folders / CLIP).with_name("._12-98-0001.flac").touch()
    prepare()
    np.testing.assert_equal(everything(tmp_path), everything(spoken))


def test_what_is_too_long_is_dropped(folders, prepare, tmp_path):
    cases = [(320_000, 1), (320_001, 1), (200_000, 256), (200_001, 257)]
    for number, (samples, letters) in enumerate(cases):
        text = ("CAT" * 90)[:letters]
        raw_speech.add(folders, "test-clean", f"1-1-{number}", text, np.ones(samples, np.int16))
    prepare()
    lengths = opened(NAME, tmp_path, max_samples=320_000).whole["test"].lengths()
    assert (lengths[:2].tolist(), len(lengths)) == ([320_000, 200_000], 9)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (TRANSCRIPT, lambda old: old + b"12-98-0009 Lower\n", "trans.txt, line 5: '12-98-0009 L"),
        (TRANSCRIPT, lambda old: old + b"12-98-0009\n", "trans.txt, line 5"),
        (TRANSCRIPT, lambda old: old + old, "line 5: 12-98-0000 is there twice"),
        (TRANSCRIPT, lambda old: old + b"12-98-0009 A\n", "12-98-0009.flac, which is missing"),
        (TRANSCRIPT, lambda old: b"", "12-98-0000.flac has no line"),
        (CLIP, lambda old: old[: len(old) // 2], "0001.flac cannot be read as audio"),
        (CLIP, lambda old: old[:5000] + bytes(9) + old[5009:], "0001.flac cannot be read as audio"),
        (CLIP, lambda old: b"", "0001.flac cannot be read as audio"),
        (
            CLIP,
            lambda old: raw_speech.flac(np.ones(9, np.int16), 8000),
            "0001.flac is PCM_16 at 8000 Hz",
        ),
        (
            CLIP,
            lambda old: raw_speech.flac(np.ones(640, np.int16)),
            "12-98-0001 has 640 samples, too few",
        ),
    ],
)
def test_a_wrong_file_is_named_and_nothing_is_taken_for_whole(
    file, change, words, folders, prepare
):
    (folders / file).write_bytes(change((folders / file).read_bytes()))
    assert words in prepare(expect=2)
    assert not (folders / "prepared" / "index.json").exists()


def test_a_missing_split_and_a_cut_off_archive_are_named(corpus, folders, prepare):
    shutil.rmtree(folders / "LibriSpeech" / "test-clean")
    assert "nothing for the test split. Put test-clean there" in prepare(expect=2)
    (folders / "test-clean.tar.gz").write_bytes(
        raw_speech.archives(corpus)["test-clean.tar.gz"][:-9000]
    )
    assert "test-clean.tar.gz is cut off or damaged after 14-" in prepare(expect=2)


def test_a_second_try_keeps_no_ids_of_another_tokenizer(folders, prepare, tmp_path):
    good = (clip := folders / "LibriSpeech/test-clean/14/98/14-98-0000.flac").read_bytes()
    clip.write_bytes(b"")
    prepare(expect=2)
    clip.write_bytes(good)
    (folders / "spm_model.vocab").write_bytes(
        tokenizer.train(["ZOO", *raw_speech.WORDS[::-1]], 40).model
    )
    prepare()
    source = opened(NAME, tmp_path, **raw_speech.WHOLE).whole["train"]
    texts = [source.vocabulary.decode(ids[ids > 0]) for ids in examples(source)["ids"][:7]]
    assert texts == list(raw_speech.texts("train-clean-100").values())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("kind", "array", "words"),
    [
        ("audio", lambda trap: np.array([trap]), "audio.npy is no array of numbers"),
        ("audio", lambda _: np.array([0.5]), "audio.npy has float64"),
        ("audio", lambda _: np.array([40_000]), "from -32,768 to 32,767"),
        ("targets", lambda _: np.array([999]), "targets.npy has int64"),
    ],
)
def test_a_wrong_array_is_named_and_never_run(
    kind, array, words, reference_layout, prepare, tmp_path
):
    np.save(
        reference_layout / "dev-clean" / f"12-98-0001_{kind}.npy", array(Trap(tmp_path / "ran"))
    )
    assert words in prepare(expect=2)
    assert not (tmp_path / "ran").exists()


def test_the_references_layout_needs_the_tokenizer_that_made_it(reference_layout, prepare):
    (path := reference_layout / "spm_model.vocab").unlink()
    assert "spm_model.vocab does not exist" in prepare(expect=2)
    words = ["QUICK", "BROWN", "FOXES", "JUMP", "OVER", "LAZY", "DOGS"]
    path.write_bytes(tokenizer.train(map(" ".join, itertools.permutations(words, 3)), 99).model)
    assert "spm_model.vocab did not make the ids" in prepare(expect=2)


def test_a_run_takes_the_tokenizer_flag_only_for_the_prepared_one(run, spoken, tmp_path):
    flags = {"workload": NAME, "workload_config": "tiny", "data_dir": spoken, "skip_evals": True}
    flags |= {
        "librispeech_tokenizer_vocab_path": (path := tmp_path / "spm"),
        "global_batch_size": 2,
    }
    assert "spm does not exist" in run(expect=2, **flags).err
    path.write_bytes(tokenizer.train(["OTHER WORDS"], 99).model)
    assert "is not the tokenizer that made the ids" in run(expect=2, **flags).err
    path.write_bytes(tokenizer_in(spoken).model)
    assert any(why.startswith("the tokenizer has") for why in run(**flags).json()["unofficial"])


def test_bench_input_measures_it(spoken, capsys):
    flags = f"--workload={NAME}", f"--data_dir={spoken}", "--seconds=0", "--global_batch_size=4"
    speed = json.loads(command(capsys, "bench", "input", *flags, "--json").out)
    assert (speed["layout"], speed["images"]) == ("prepared tables", 3 * 4)


def test_verify_finds_a_changed_sample_and_a_run_changed_counts(spoken, tmp_path, capsys):
    folder = shutil.copytree(spoken / "librispeech" / "prepared", tmp_path / "prepared")
    flags = "data", "verify", f"--workload={NAME}", f"--data_dir={folder}"
    assert "21 train, 14 validation, 7 test examples, and found no" in command(capsys, *flags).out
    splits = json.loads((folder / "index.json").read_text())["splits"]
    for split, array in (("train", "samples"), ("test", "counts")):
        content = bytearray((path := folder / splits[split][0]["file"]).read_bytes())
        content[splits[split][0]["arrays"][array]["offset"]] ^= 1
        path.write_bytes(content)
    assert command(capsys, *flags, expect=1).out.count("has changed since it was prepared") == 2
    with pytest.raises(UsageError, match=f"{path.name} has changed"):
        opened(NAME, folder)


@pytest.mark.parametrize(
    "scheme",
    [pytest.param("gs", marks=pytest.mark.slow), pytest.param("s3", marks=pytest.mark.full)],
)
def test_a_bucket_gives_the_batches_of_a_disk_by_ranges(scheme, spoken, tmp_path, monkeypatch):
    with servers.store(scheme, tmp_path) as (port, client), servers.Proxy(port) as proxy:
        for path, content in support.contents(spoken).items():
            client.pipe_file(f"data/{path}", content)
        for name in ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        cache = {"cache_dir": tmp_path / "cache", "disk_cache_bytes": 1 << 30}
        for inputs in ({}, cache):
            np.testing.assert_equal(everything(f"{scheme}://data", **inputs), everything(spoken))
        fetched = {path.stat().st_size for path in (tmp_path / "cache").glob("objects/??/*")}
        assert raw_speech.samples_of("9-98-0000").nbytes in fetched
        assert fetched.isdisjoint(path.stat().st_size for path in spoken.rglob("train-*.bin"))
        proxy.reads.clear()
        np.testing.assert_equal(everything(f"{scheme}://data", **cache), everything(spoken))
        assert proxy.reads == []
