"""Which rows to audit."""

import numpy as np

# This share of a stratified audit is spread evenly, in case the model is wrong about some stratum.
_EVEN = 0.2


def stratified(
    strata: np.ndarray, probabilities: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """A sample of rows that are in random order. The first column of their ``strata`` is the group.

    The sampling rates follow Neyman: they make the sum of the standard deviations of the groups'
    counts least, if the classes have these ``probabilities`` (row x class).
    """
    stratum, group = np.unique(strata, axis=0, return_inverse=True)[1], strata[:, 0]
    variance = probabilities * (1 - probabilities)
    totals = np.full((group.max() + 1, variance.shape[1]), 1e-9)
    np.add.at(totals, group, variance)
    need = np.bincount(stratum, (variance / np.sqrt(totals[group])).sum(axis=1))
    rate = np.sqrt(need / np.bincount(stratum))[stratum] + 1e-9
    chance = size * ((1 - _EVEN) * rate / rate.sum() + _EVEN / len(rate))
    while chance.max() > 1:
        full = chance >= 1
        chance = np.where(full, 1, chance * (size - full.sum()) / chance[~full].sum())
    # A systematic sample gives each stratum its due number, to within one row.
    order = np.argsort(stratum, kind="stable")
    places = np.searchsorted(np.cumsum(chance[order]), rng.random() + np.arange(size))
    return order[places.clip(max=len(order) - 1)]
