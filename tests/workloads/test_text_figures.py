"""Checks packing, BLEU and beam search against the reference, and the order of training data."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from sacrebleu import BLEU

from algoperf.data.datasets import wmt
from algoperf.data.formats.tables import MemoryPart
from algoperf.data.formats.tokenizer import FakeTokenizer
from algoperf.data.pipeline.packing import greedy_packs, windowed_packs
from algoperf.errors import UsageError
from algoperf.workloads import registry
from algoperf.workloads.wmt_transformer import beams, buckets
from algoperf.workloads.wmt_transformer import task as wmt_task
from algoperf.workloads.wmt_transformer.bleu import corpus_bleu
from tests.data.raw_tables import batches
from tests.support import examples, opened, read_golden, rebuild
from tests.workloads import plain_beam_search

GOLDEN = read_golden("preprocess.wmt")
WMT, LM = registry.TASKS["wmt"], registry.TASKS["finewebedu_lm"]


def source_of(id_pairs, max_length, vocab_size=32_000):
    arrays = wmt.as_arrays([side for pair in id_pairs for side in pair])
    part = MemoryPart(len(id_pairs), arrays)
    return wmt.WmtSource([part], FakeTokenizer(vocab_size), max_length, vocab_size)


@pytest.mark.parametrize("case", GOLDEN["packing"], ids=lambda case: case["note"][:20])
def test_packing_reproduces_the_reference(case, monkeypatch):
    monkeypatch.setattr(wmt_task, "_SHUFFLE_BUFFER_SIZE", 1)  # No shuffle.
    length, rows = case["length"], case["rows"]
    # The stream has no end, so a pair that fills a row closes the case's last one.
    source = source_of([*case["pairs"], [[9] * length] * 2], length)
    (batch,) = batches(replace(WMT, max_length=length).train_stream(source, len(rows), 0), 1)
    weights = batch.pop("weights")
    assert {k: a.tolist() for k, a in batch.items()} == {k: [r[k] for r in rows] for k in rows[0]}
    assert weights.tolist() == (batch["targets"] > 0).tolist()


@pytest.mark.parametrize(("at_once", "first"), [(1, 0), (3, 0), (3, 41), (100, 7)])
def test_packs_from_any_number_on_are_those_of_each_window_alone(at_once, first):
    generator = np.random.default_rng(0)
    sizes, order = generator.integers(1, 7, (50, 2)), generator.integers(0, 50, 1200)
    expected = [
        pack.tolist()
        for window in order.reshape(-1, 12)
        for pack in greedy_packs(window, sizes, (12, 12), 12)
    ]
    packs = itertools.islice(windowed_packs(order, sizes, 12, at_once, first), 60)
    assert [pack.tolist() for pack in packs] == expected[first : first + 60]


def test_training_repeats_all_pairs_that_fit_through_a_buffer_of_1024():
    id_pairs = [[[n, 2], [n] * (9 if n % 10 == 0 else 1) + [2]] for n in range(3, 3003)]
    stream = replace(WMT, max_length=8).train_stream(source_of(id_pairs, 8), 27, seed=1)
    ids = np.concatenate([batch["inputs"].ravel() for batch in batches(stream, 50)])
    fitting = [n for n in range(3, 3003) if n % 10]
    first, second = ids[ids > 2].reshape(2, -1)
    assert sorted(first) == sorted(second) == fitting
    assert first.tolist() != second.tolist()
    assert 950 < (np.searchsorted(fitting, first) - np.arange(len(first))).max() < 1024
    np.testing.assert_equal(batches(replace(stream, start=37), 1), batches(stream, 38)[-1:])


def test_blocks_come_through_a_buffer_of_1000():
    source = replace(LM, seq_len=2, num_train_examples=5000).fake_splits().train
    order = LM.train_stream(source, 100, seed=1).sampler.rows(0, 50).indices.ravel()
    assert sorted(order) == list(range(5000))
    assert 950 < (order - np.arange(5000)).max() < 1000


def test_an_eval_has_whole_pairs_that_fit_by_length():
    id_pairs = [[[5, 0, 7, 2], [8, 2]], [[3] * 5, [2]], [[2], [0, 2]]]
    task = replace(WMT, max_length=4)
    (batch,) = batches(task.eval_stream(task.scored(source_of(id_pairs, 4)), 3), 1)
    assert {name: array.tolist() for name, array in batch.items()} == {
        "inputs": [[2, 0, 0, 0], [5, 0, 7, 2], [0] * 4],
        "targets": [[0, 2, 0, 0], [8, 2, 0, 0], [0] * 4],
        "weights": [[0, 1, 0, 0], [1, 1, 0, 0], [0] * 4],
    }
    with pytest.raises(UsageError, match="to at least 5"):
        task.scored(source_of(id_pairs[1:2], 4))


def test_a_small_model_gets_ids_of_its_own_vocabulary(texts):
    folded = examples(source_of([[[0, 7, 8, 10, 31_999, 2], [2]]], 6, vocab_size=8))["inputs"][0]
    assert folded[[0, 1, 5]].tolist() == [0, 7, 2]
    assert set(folded[2:5]) <= set(range(3, 8))
    whole, small = (
        examples(opened("finewebedu_lm", texts, **sizes).sources["validation"])
        for sizes in ({"seq_len": 1024, "vocab_size": 50_257}, {})
    )
    np.testing.assert_equal(small, {name: a[:, :16] % 256 for name, a in whole.items()})


@pytest.mark.parametrize(("text", "tokens"), GOLDEN["tokenize_13a"])
def test_sacrebleus_tokens_are_the_references(text, tokens):
    assert BLEU(tokenize="13a").tokenizer(text.rstrip()).split() == tokens


@pytest.mark.parametrize("case", GOLDEN["bleu"], ids=lambda case: str(case["bleu"]))
def test_bleu_reproduces_the_reference(case):
    assert corpus_bleu(case["hypotheses"], case["references"]) == pytest.approx(case["bleu"])


def test_a_translation_with_no_end_counts_as_its_first_token():
    def bleu(*translations):
        rows = {"translations": translations, "references": [[3, 4, 5, 6, 2, 0]] * 2}
        source = source_of([[[2], [2]]], 6)
        return WMT.split_metrics({k: np.array(v) for k, v in rows.items()}, source)["bleu"]

    assert bleu([3, 4, 5, 6, 2, 9], [3, 4, 5, 6, 2, 0]) == pytest.approx(100)
    assert bleu([3, 4, 5, 6, 2, 0], [3, 4, 5, 6, 0, 0]) == pytest.approx(100 * math.exp(1 - 8 / 5))


class TableDecoder:
    """Stands in for a model, with a table of log-probabilities by sentence, step and last token."""

    def __init__(self, log_probs):
        self.log_probs, self.steps, self.rows_by_step = log_probs, 1, []

    def step(self, tokens_BK, position, visible_BKM):
        assert position < self.steps == visible_BKM.shape[-1] / beams.BEAMS
        self.rows_by_step.append(len(tokens_BK))
        rows = self.log_probs[np.arange(len(tokens_BK))[:, None], position, tokens_BK]
        ids = np.argsort(-rows)[..., : beams.CANDIDATES]
        return np.take_along_axis(rows, ids, -1), ids

    def resize(self, rows, steps):
        self.log_probs, self.steps = self.log_probs[rows], steps


def table_of(case):
    logits = rebuild(*case["table"])
    logits[..., 2] += case["eos_bias"]
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize("sizes", [buckets.EAGER, buckets.for_compilers(2)], ids=["eager", "few"])
@pytest.mark.parametrize("case", GOLDEN["beam_search"], ids=lambda case: case["table"][0])
def test_beam_search_reproduces_the_reference(case, sizes):
    table, length = table_of(case), case["max_decode_len"]
    translations = beams.search(
        TableDecoder(table), np.ones(len(table), bool), length, 2, sizes
    ).values()
    oracle = [
        plain_beam_search.beam_search(
            lambda ids, log_probs=log_probs: log_probs[ids.shape[1] - 1, ids[:, -1]], length
        )
        for log_probs in table
    ]
    for ids, scores in (zip(*translations, strict=True), zip(*oracle, strict=True)):
        assert list(ids) == case["outputs"]
        assert scores == pytest.approx(case["scores"], abs=1e-5)


def test_a_sentence_leaves_the_search_when_it_is_settled():
    table = np.full((3, 11, 16, 16), -20.0)
    table[..., 5] = 0
    for sentence, step in enumerate((4, 1, 2)):
        table[sentence, step, :, [2, 5]] = [[0], [-20]]
    translations = beams.search(
        decoder := TableDecoder(table), np.ones(3, bool), 12, 2, buckets.EAGER
    )
    assert [translation.ids for translation in translations.values()] == [
        [5, 5, 5, 5, 2],
        [5, 2],
        [5, 5, 2],
    ]
    assert decoder.rows_by_step == [3, 3, 2, 1, 1]


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_compilers_get_few_sizes_which_divide_among_the_devices(devices):
    sizes, batch = buckets.for_compilers(devices), 128 // devices * devices
    assert {sizes.lengths.fit(n, 256) for n in range(1, 257)} == {32, 64, 128, 256}
    rows = {n: sizes.rows.fit(n, batch) for n in range(1, batch + 1)}
    assert all(size >= n and size % devices == 0 for n, size in rows.items())
    assert len(set(rows.values())) == 2


def test_a_perplexity_at_its_target_counts_and_one_that_overflows_does_not():
    assert LM.beats(22.2995, LM.validation_target_value)
    assert LM.from_means({"loss": 1000}) == {"ppl": math.inf}
    assert not LM.beats(LM.from_means({"loss": math.nan})["ppl"], LM.validation_target_value)
