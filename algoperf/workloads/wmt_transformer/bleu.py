"""Corpus BLEU (Papineni et al., 2002) as sacreBLEU 1.3.1 has it by default."""

import math
from collections.abc import Sequence

import numpy as np

from algoperf.errors import import_optional


def corpus_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """sacreBLEU counts. Its score would differ: it is now 0 where no word matches."""
    counter = import_optional("BLEU", "sacrebleu").BLEU(tokenize="13a", force=True)
    statistics = counter.corpus_score(hypotheses, [references])
    matches, totals = np.array(statistics.counts), np.array(statistics.totals)
    if not totals.all():
        return 0.0
    precisions = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0)) / totals
    brevity = min(0, 1 - statistics.ref_len / statistics.sys_len)
    return 100 * math.exp(brevity + np.log(precisions).mean())
