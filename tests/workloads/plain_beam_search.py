"""Beam search as the benchmark defines it: one sentence, K finished hypotheses, and no cache."""

import numpy as np


def beam_search(log_probs_after, max_length, end=2, beams=4):
    """`log_probs_after` gets prefixes that start with id 0. It returns ids and their score."""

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
