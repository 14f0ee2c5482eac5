"""Which rows to audit."""

import numpy as np

from bayes_transfer.labels.batch import Batch

# This share of a stratified audit is spread evenly, in case the model is wrong about some stratum.
_EVEN = 1 / 3


def stratified(
    batch: Batch, probabilities: np.ndarray, group: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """A sample of the unaudited rows, by strata of predicted class, confidence and ``group``.

    The strata's sampling rates follow Neyman: they make the sum of the counts' standard deviations
    least, if the classes have these ``probabilities`` (row x class).
    """
    rows = rng.permutation(np.flatnonzero((batch.audit.position < 0) & ~batch.audit.blank))
    if size >= len(rows):
        return np.sort(rows)
    keys = np.c_[group, batch.predictions.guess, batch.confidence.values][rows]
    stratum = np.unique(keys, axis=0, return_inverse=True)[1]
    variance = (probabilities * (1 - probabilities))[rows]
    totals = np.full((group.max() + 1, variance.shape[1]), 1e-9)
    np.add.at(totals, group[rows], variance)
    need = np.bincount(stratum, (variance / np.sqrt(totals[group[rows]])).sum(axis=1))
    rate = np.sqrt(need / np.bincount(stratum))[stratum] + 1e-9
    chance = size * ((1 - _EVEN) * rate / rate.sum() + _EVEN / len(rows))
    while (full := chance >= 1).any() and chance.max() > 1:
        chance = np.where(full, 1, chance * (size - full.sum()) / chance[~full].sum())
    # A systematic sample gives each stratum its due number, to within one row.
    order = np.argsort(stratum, kind="stable")
    places = np.searchsorted(np.cumsum(chance[order]), rng.random() + np.arange(size))
    return np.sort(rows[order[places.clip(max=len(rows) - 1)]])
