"""Tests that compare groups through their means and spreads (thesis, 3.1.2.1)."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special, stats

from bayes_transfer.data.pairing import paired
from bayes_transfer.data.samples import read_groups, read_numbers, standardise
from bayes_transfer.diagnostics.kernel_tests import Outcome


def levene_test(values: Any, groups: Any) -> Outcome:
    """Test whether ``values`` have one variance in all ``groups`` (a label per row).

    The statistic is the F ratio of an analysis of variance of the distances to each group's mean.
    It does not see a difference in means, and rejects too often if the values are skewed.
    """
    groups, values = paired(groups, values, "groups"), read_numbers("values", values)
    if values.shape[1] != 1:
        raise ValueError(f"values must be one column; got shape {values.shape}.")
    codes, _ = read_groups("groups", groups, len(values))
    column = standardise(values)[0][:, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        found = stats.levene(*(column[codes == code] for code in np.unique(codes)), center="mean")
    # Without any difference in the distances, there is no evidence against one variance.
    return Outcome(0.0, 1.0) if np.isnan(found.statistic) else Outcome(*map(float, found))


def f_ratio(means: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """One-way F ratios from group ``means`` (variable, group) and each one's sum of squares."""
    n, groups = counts.sum(), len(counts)
    between = np.square(means - (means @ counts / n)[:, None]) @ counts
    # The floor keeps a variable that is constant but for rounding at a ratio near zero.
    within = np.maximum(squares - np.square(means) @ counts, 1e-6 * squares)
    return between * (n - groups) / np.maximum(within * (groups - 1), 1e-200)


def f_pvalue(ratio: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The upper tail probability of `f_ratio` in groups of these sizes."""
    return special.fdtrc(len(counts) - 1, counts.sum() - len(counts), ratio)
