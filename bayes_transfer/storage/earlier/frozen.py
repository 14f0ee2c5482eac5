"""A predictive distribution that is held as data, as the fits of formats 1 and 2 have."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.model.families.base import Local


@dataclass(frozen=True)
class Training:
    """Training rows as a design ``x``, and their sites' ``coefficients`` (site x all x draw)."""

    x: np.ndarray
    site: np.ndarray
    target: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True)
class Frozen:
    """A row's target, or log odds, is its centre plus the error of one draw::

        terms @ departures[site, draw] + errors[draw] + deviation * z

    Attributes
    ----------
    mean : site (or 1) x column, the coefficients of the centre
    anchor, reach : the centre falls back on these coefficients where it is far beyond ``reach``
    departures : site (or 1) x draw x column
    rest : site (or 1) x draw x the family's other coefficients, of which the first is the log noise
    errors, normals : for each draw. Without ``normals``, z is integrated over and the deviation
        includes the noise; with them it is that of the row's missing values alone.
    constants : those of the PyMC model, which `models` builds
    weights : of the candidates that its centre was blended from
    own, own_error : site x column, each site's fit to its own rows and the standard errors
    """

    mean: np.ndarray
    anchor: np.ndarray
    reach: float
    departures: np.ndarray
    rest: np.ndarray
    errors: np.ndarray
    constants: dict[str, np.ndarray]
    normals: np.ndarray | None = None
    training: Training | None = None
    weights: dict[str, np.ndarray] | None = None
    own: np.ndarray | None = None
    own_error: np.ndarray | None = None

    def coefficients(self, count: int, sites: int) -> np.ndarray:
        """Site x coefficient x draw, in pairs about the mean."""
        chosen, signs = np.arange(count) // 2 % self.rest.shape[1], (-1) ** np.arange(count)
        linear = self.mean[:, None] + signs[:, None] * self.departures[:, chosen]
        return np.dstack([linear, self.rest[:, chosen]]).mT[np.arange(sites) % len(linear)]

    def centre(self, batch: Batch) -> np.ndarray:
        anchored = self._times(batch, self.anchor)
        correction = self._times(batch, self.mean) - anchored
        return anchored + correction / (1 + (correction / self.reach) ** 4)

    def adjusted(self, local: Local, batch: Batch) -> Local:
        """Draws about the centre."""
        shift = self.centre(batch) - self._times(batch, self.mean)
        return local._replace(linear=[local.linear[0] + shift[:, None]])

    def interval(self, batch: Batch, prob: float, binary: bool) -> np.ndarray:
        """The mean and the ends, as three rows."""
        centre, sites = self.centre(batch), batch.gaps.pattern_site.max() + 1
        errors = self._times(batch, self.departures.mT) + self.errors
        slopes = self.mean[..., None] + (self.departures.mT if self.normals is None else 0)
        slopes = np.broadcast_to(slopes, (max(sites, len(slopes)), *slopes.shape[1:]))
        variance = batch.gaps.drawn_variance(slopes)
        if self.normals is None:
            deviation = np.sqrt(variance + np.exp(2 * self.rest[batch.rows.site, :, 0]))
            ends = (_quantile(errors, deviation, tail) for tail in ((1 - prob) / 2, (1 + prob) / 2))
            return centre + np.array([0 * centre, *ends])
        errors += np.sqrt(variance) * self.normals
        half = np.sort(np.abs(errors), axis=1)[:, int(prob * len(self.normals))]
        if not binary:
            return centre + np.outer([0, -1, 1], half)
        mean = special.expit(centre[:, None] + np.c_[errors, -errors]).mean(axis=1)
        lower, upper = special.expit([centre - half, centre + half])
        return np.array([mean, np.minimum(lower, mean), np.maximum(upper, mean)])

    def _times(self, batch: Batch, by_site: np.ndarray) -> np.ndarray:
        return batch.x @ by_site[0] if len(by_site) == 1 else batch.times(by_site)


def _quantile(mean: np.ndarray, deviation: np.ndarray, level: float) -> np.ndarray:
    """Find a quantile of each row's equal mixture of normals, by bisection."""
    ends = mean + special.ndtri(level) * deviation
    low, high = ends.min(axis=1), ends.max(axis=1)
    for _ in range(30):
        middle = (low + high) / 2
        below = special.ndtr((middle[:, None] - mean) / deviation).mean(axis=1) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2
