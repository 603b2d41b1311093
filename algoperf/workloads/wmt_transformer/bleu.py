"""Computes corpus BLEU (Papineni et al., 2002), as sacreBLEU 1.3.1 does by default."""

import math
from collections.abc import Sequence

import numpy as np

from algoperf.errors import import_optional


def corpus_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """Returns the BLEU score of the translations, from 0 to 100.

    The installed sacreBLEU only counts the n-grams. Its own score is not used, because newer
    versions return 0 when no word matches, where version 1.3.1 smooths the counts.
    """
    counter = import_optional("BLEU", "sacrebleu").BLEU(tokenize="13a", force=True)
    statistics = counter.corpus_score(hypotheses, [references])
    matches, totals = np.array(statistics.counts), np.array(statistics.totals)
    if not totals.all():
        return 0.0
    precisions = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0)) / totals
    brevity = min(0, 1 - statistics.ref_len / statistics.sys_len)
    return 100 * math.exp(brevity + np.log(precisions).mean())
