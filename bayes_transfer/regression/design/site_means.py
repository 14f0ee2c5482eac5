"""Each site's means of the terms, as terms of their own (Mundlak, 1978).

They take up whatever differs between sites along with a predictor, so that the predictor's own
slope is the one within sites.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.disclosure import rounded, rounded_distance

# Differences between sites can bias a slope by at most half the root of the number of sites times
# the ratio of its information between and within them, in standard errors. This much is tolerated.
_BIAS = 0.15


@dataclass(frozen=True)
class SiteMeans:
    """Which terms have a slope for their sites' means, and what a new site gets instead.

    Attributes
    ----------
    columns : the main columns of the design whose means are terms
    error, spread : for each, the standard error of its slope within sites if the noise is one, and
        the standard deviation of its means
    weights : the regression of a site's means on one row's main columns. It stands in for the
        means of a new site, which the other rows that are predicted must not inform.
    """

    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    error: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: np.ndarray = field(default_factory=lambda: np.zeros(0))
    weights: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def learn(cls, x: np.ndarray, site: np.ndarray, among: np.ndarray) -> SiteMeans:
        """Choose among the main columns ``x`` that the mask ``among`` allows. They have no gaps."""
        sites, centred, identity = len(np.unique(site)), within(x, site), np.eye(x.shape[1])
        between = (means := x - centred).var(axis=0) * len(x)
        variance = np.linalg.inv(centred.T @ centred + 1e-6 * identity).diagonal()
        columns = np.flatnonzero(among & (np.sqrt(sites * between * variance) / 2 > _BIAS))
        weights = np.linalg.solve(x.T @ x + identity, x.T @ means[:, columns])
        error, spread = rounded_distance(np.sqrt([variance, between / len(x)])[:, columns])
        # Rounded, so that no small site's total can be solved for.
        return cls(columns, error, spread, rounded(weights, max(1 / 64, 1 / len(x))))

    def values(self, x: np.ndarray, site: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The means for rows with the main columns ``x``. The last ``moments`` mark a new site."""
        means = moments[:, 0]
        new = (means == means[-1]).all(axis=1)
        return np.where(new[site, None], x @ self.weights, means[:, self.columns][site])
