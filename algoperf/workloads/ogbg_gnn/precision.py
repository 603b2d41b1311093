"""Computes the mean average precision, as scikit-learn's `average_precision_score` defines it.

In the names of arrays, G is the graphs and T the tasks.
"""

import math

import numpy as np

from algoperf.data.datasets.ogbg import MISSING


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the mean precision, with each positive's score taken in turn as the threshold."""
    all_scores, thresholds = np.sort(scores), np.sort(scores[is_positive])
    true_positives = len(thresholds) - np.searchsorted(thresholds, thresholds)
    predicted_positives = len(all_scores) - np.searchsorted(all_scores, thresholds)
    return float(np.mean(true_positives / predicted_positives))


def mean_average_precision(scores_GT: np.ndarray, labels_GT: np.ndarray) -> float:
    """Returns the mean of the average precisions of the tasks that have a positive label.

    The result is NaN if there is no such task, or if the score of a known label is NaN.
    """
    known_GT = labels_GT != MISSING
    tasks = np.flatnonzero((labels_GT == 1).any(axis=0))
    if not len(tasks) or np.isnan(scores_GT[known_GT]).any():
        return math.nan
    columns = ((scores_GT[known_GT[:, t], t], labels_GT[known_GT[:, t], t] == 1) for t in tasks)
    return float(np.mean([average_precision(*column) for column in columns]))
