"""Figures from counts and scores, defined as scikit-learn's are. NaN stands for one that isn't defined."""

import numpy as np


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom != 0)


def mean(values: np.ndarray) -> float:
    """Of those that are defined."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def from_counts(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """For each class. One that occurs but is never predicted has a precision of 0."""
    precision = np.where((predicted == 0) & (true > 0), 0, ratio(hits, predicted))
    return {"precision": precision, "recall": ratio(hits, true), "f1": ratio(2 * hits, true + predicted)}


def average_precision(scores: np.ndarray, is_true: np.ndarray) -> float:
    """The precision at each distinct threshold, weighted by the recall that it adds."""
    if not is_true.any():
        return np.nan
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.append(np.diff(scores[order]) != 0, True).nonzero()[0]
    hits = np.cumsum(is_true[order])[last_of_ties]
    return float((np.diff(hits, prepend=0) * hits / (last_of_ties + 1)).sum() / hits[-1])
