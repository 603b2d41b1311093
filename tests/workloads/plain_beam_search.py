"""Implements beam search plainly, as the benchmark defines it, to test the fast one against.

It translates one sentence at a time, keeps K finished hypotheses, and has no cache.
"""

import numpy as np


def beam_search(log_probs_after, max_length, end=2, beams=4):
    """Returns the best ids and their score. `log_probs_after` gets prefixes that start with 0."""

    def penalty(tokens):
        return ((5 + tokens) / 6) ** 0.6

    live, finished = [(0.0, [0])], []
    for tokens in range(1, max_length):
        rows = log_probs_after(np.array([prefix for _, prefix in live]))
        extended = [
            (score + float(log_prob), [*prefix, token])
            for (score, prefix), row in zip(live, rows, strict=True)
            for token, log_prob in enumerate(row)
        ]
        best = sorted(extended, key=lambda hypothesis: -hypothesis[0])[: 2 * beams]
        finished += [(score / penalty(tokens), ids) for score, ids in best if ids[-1] == end]
        finished = sorted(finished, reverse=True)[:beams]
        live = [(score, ids) for score, ids in best if ids[-1] != end][:beams]
        if len(finished) == beams and finished[-1][0] > live[0][0] / penalty(max_length):
            break
    score, ids = (finished or live)[0]
    return ids[1:], score
