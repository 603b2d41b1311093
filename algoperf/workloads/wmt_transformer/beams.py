"""Implements beam search in NumPy on the host, so that it serves every framework.

The decoder's cache of keys and values is never reordered. Instead, the K tokens of step t go in its
slots tK to tK + K - 1, and a mask lets each beam attend only to its own ancestors' slots.

In the names of arrays, B is the sentences, K the beams, C the candidates for the next token, T the
steps and M the slots of the cache.
"""

from typing import NamedTuple, Protocol

import numpy as np

from algoperf.workloads.wmt_transformer.buckets import Buckets

BEAMS = 4
ALPHA = 0.6  # The exponent of the length penalty.
# Each beam has only one extension that ends it, so at least K of the best 2K extensions go on.
CANDIDATES = 2 * BEAMS


class Decoder(Protocol):
    """Runs the model one token at a time for the search, and keeps its cache."""

    steps: int  # The number of steps for which the cache has slots.

    def step(
        self, tokens_BK: np.ndarray, position: int, visible_BKM: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log-probabilities and the ids of each beam's C likeliest next tokens."""

    def resize(self, rows: np.ndarray, steps: int) -> None:
        """Keeps only the sentences in `rows`, and makes room in the cache for `steps` steps."""


class Translation(NamedTuple):
    """Holds the best translation of one sentence that has been found."""

    ids: list[int]  # They include the end token, if the search reached one.
    score: float  # It is NaN if the model's outputs were NaN.


class _Live(NamedTuple):
    """Holds each sentence's beams that have not ended, with the best first."""

    sentence_B: np.ndarray  # The sentence's row in the original batch.
    searching_B: np.ndarray  # False for a row that is only kept to fill the decoder's arrays.
    ids_BKT: np.ndarray  # The tokens so far, beginning with the start token.
    slots_BKT: np.ndarray  # For each token, which of its step's K slots holds it.
    scores_BK: np.ndarray  # The log-probability of each beam.

    def rows(self, rows: np.ndarray) -> "_Live":
        return _Live(*(array[rows] for array in self))


def length_penalty(tokens: int) -> float:
    return ((5 + tokens) / 6) ** ALPHA


def search(
    decoder: Decoder, is_sentence_B: np.ndarray, max_length: int, end: int, buckets: Buckets
) -> dict[int, Translation]:
    """Returns the translation of each row that `is_sentence_B` marks, by row number.

    That is the best hypothesis that reached the token `end`. If none did, it is the best one of
    `max_length - 1` tokens.
    """
    best = {row: Translation([], -np.inf) for row in np.flatnonzero(is_sentence_B).tolist()}
    live = _start(is_sentence_B)
    for position in range(max_length - 1):
        if not live.searching_B.any():
            break
        live = _fit(decoder, live, position, max_length, buckets)
        visible_BKTK = np.zeros((*live.scores_BK.shape, decoder.steps, BEAMS), bool)
        visible_BKTK[:, :, : position + 1] = live.slots_BKT[..., None] == np.arange(BEAMS)
        visible_BKM = visible_BKTK.reshape(*live.scores_BK.shape, -1)
        log_probs_BKC, next_BKC = decoder.step(live.ids_BKT[..., -1], position, visible_BKM)
        live = _extend(live, log_probs_BKC, next_BKC, end, best)
        for row in np.flatnonzero(live.searching_B).tolist():
            sentence, score = int(live.sentence_B[row]), live.scores_BK[row, 0]
            never_ended = position == max_length - 2 and not best[sentence].ids
            if np.isnan(score) or never_ended:
                best[sentence] = Translation(live.ids_BKT[row, 0, 1:].tolist(), score)
            # A log-probability only falls, so no live beam can end with more than this.
            live.searching_B[row] = score / length_penalty(max_length) >= best[sentence].score
    return best


def _start(is_sentence_B: np.ndarray) -> _Live:
    """Returns the beams before the first step, when each sentence has only one real beam."""
    ids_BK1 = np.zeros((len(is_sentence_B), BEAMS, 1), np.int32)
    scores_BK = np.full((len(is_sentence_B), BEAMS), -np.inf)
    scores_BK[:, 0] = 0
    slots_BK1 = ids_BK1 + np.arange(BEAMS)[:, None]
    return _Live(np.arange(len(is_sentence_B)), is_sentence_B.copy(), ids_BK1, slots_BK1, scores_BK)


def _fit(decoder: Decoder, live: _Live, position: int, max_length: int, buckets: Buckets) -> _Live:
    """Drops the sentences that are done, and lengthens the cache, where the buckets allow it."""
    count = buckets.rows.fit(int(live.searching_B.sum()), len(live.searching_B))
    steps = max(decoder.steps, buckets.lengths.fit(position + 1, max_length))
    if (count, steps) == (len(live.searching_B), decoder.steps):
        return live
    rows = np.sort(np.argsort(~live.searching_B, kind="stable")[:count])
    decoder.resize(rows, steps)
    return live.rows(rows)


def _extend(
    live: _Live,
    log_probs_BKC: np.ndarray,
    next_BKC: np.ndarray,
    end: int,
    best: dict[int, Translation],
) -> _Live:
    """Returns the beams after one more token, and records in `best` those that end.

    Of a sentence's C best extensions, those that end compete for `best`, and the best K of the
    others become its new beams.
    """
    row_B1 = np.arange(len(next_BKC))[:, None]
    totals = (live.scores_BK[..., None] + log_probs_BKC).reshape(len(row_B1), -1)
    top_BC = np.argsort(-totals, axis=1, kind="stable")[:, :CANDIDATES]
    scores_BC, parents_BC = totals[row_B1, top_BC], top_BC // CANDIDATES
    next_BC = next_BKC.reshape(len(row_B1), -1)[row_B1, top_BC]

    penalty = length_penalty(live.ids_BKT.shape[-1])
    for row, n in np.argwhere((next_BC == end) & live.searching_B[:, None]).tolist():
        sentence, score = int(live.sentence_B[row]), scores_BC[row, n] / penalty
        if score > best[sentence].score:
            ids = live.ids_BKT[row, parents_BC[row, n], 1:].tolist()
            best[sentence] = Translation([*ids, end], score)

    survivors = row_B1, np.argsort(next_BC == end, axis=1, kind="stable")[:, :BEAMS]
    parents = row_B1, parents_BC[survivors]
    return live._replace(
        ids_BKT=np.dstack([live.ids_BKT[parents], next_BC[survivors].astype(np.int32)]),
        slots_BKT=np.dstack([live.slots_BKT[parents], np.tile(range(BEAMS), row_B1.shape)]),
        scores_BK=scores_BC[survivors],
    )
