"""Decodes CTC outputs greedily, and computes the word error rate."""

from collections.abc import Callable, Sequence

import numpy as np

BLANK = 0


def collapsed(best_T: np.ndarray) -> list[int]:
    """Turns each frame's likeliest id into tokens, by merging repeats and then dropping blanks."""
    is_new_T = np.diff(best_T, prepend=BLANK) != 0
    return best_T[is_new_T & (best_T != BLANK)].tolist()


def benchmark_words(text: str) -> list[str]:
    """Splits a text into words as the benchmark does, with the quirk that its targets assume.

    The benchmark splits the printed form of a TensorFlow string. So two extra words always match,
    and the first and the last word carry a quotation mark.
    """
    return f"tf.Tensor({text.encode()!r}, shape=(), dtype=string)".split()


def error_rate(
    hypotheses: Sequence[str], references: Sequence[str], split: Callable[[str], list[str]]
) -> float:
    """Returns the total number of word edits, divided by the total words of the references."""
    pairs = [(split(h), split(r)) for h, r in zip(hypotheses, references, strict=True)]
    return sum(edit_distance(*pair) for pair in pairs) / max(1, sum(len(r) for _, r in pairs))


def edit_distance(hypothesis: Sequence[str], reference: Sequence[str]) -> int:
    """Returns the Levenshtein distance between two sequences of words.

    It uses Myers' bit-vector method, which takes a tenth of the time that filling the usual table
    takes in Python. A column of that table is held as two sets of bits: the rows where its value
    rises by 1, and those where it falls by 1.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    rises = everywhere = (1 << len(reference)) - 1
    falls = 0
    for word in hypothesis:
        matches = places.get(word, 0) | falls
        unchanged = ((matches & rises) + rises) ^ rises | matches  # Along the diagonal.
        grows, shrinks = (falls | ~(unchanged | rises)) << 1 | 1, (rises & unchanged) << 1
        rises, falls = (shrinks | ~(unchanged | grows)) & everywhere, grows & unchanged & everywhere
    return len(hypothesis) + rises.bit_count() - falls.bit_count()
