"""The predictive distribution in an environment that was not seen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from scipy import stats
from scipy.special import expit

from bayes_transfer.data.tables.grouped import Rows

_DRAWS = 4000
_ROWS_AT_ONCE = 256
# In root mean squares of the training rows' corrections.
_REACH = 3.0


@dataclass(frozen=True)
class Predictive:
    """Each draw is one possible new environment.

    Attributes
    ----------
    mean, departures : the coefficients, and each draw's departure from them (draw x coefficient)
    noise : each draw's noise scale; zero for a binary target
    errors, normals : stratified draws of the standardised noise, and of a standard normal
    anchor, reach : see `anchored`
    """

    mean: np.ndarray
    departures: np.ndarray
    noise: np.ndarray
    errors: np.ndarray
    normals: np.ndarray
    anchor: np.ndarray
    reach: float

    @classmethod
    def of(
        cls,
        mean: np.ndarray,
        posterior: xr.Dataset,
        modelled: np.ndarray,
        degrees: float,
        alternatives: tuple[np.ndarray, np.ndarray],
        rng: np.random.Generator,
    ) -> Predictive:
        """Put the varying-coefficient model's uncertainty around ``mean``.

        ``modelled`` masks that model's terms. ``alternatives`` are the departures that uncertainty
        about the set adds, and their probabilities.
        """
        total = posterior.sizes["chain"] * posterior.sizes["draw"]
        count = max(total, _DRAWS)

        def draws(name: str) -> np.ndarray:
            values = posterior[name].to_numpy()
            return values.reshape(total, *values.shape[2:])[np.arange(count) % total]

        common = np.c_[draws("intercept"), draws("slope")]
        spreads = np.c_[draws("intercept_spread"), draws("slope_spread")]
        spreads = np.repeat(spreads, [1, modelled.sum()], axis=1)
        departures = rng.choice(alternatives[0], count, p=alternatives[1])
        departures[:, np.r_[True, modelled]] += rng.normal(common - common.mean(axis=0), spreads)
        noise = np.zeros(count)
        if "noise" in posterior:
            noise = draws("noise") * np.exp(rng.normal(0, draws("noise_spread")))
        levels = (np.arange(count) + 0.5) / count
        errors, normals = stats.t.ppf(levels, degrees), stats.norm.ppf(levels)
        return cls(
            mean, departures, noise, rng.permutation(errors), rng.permutation(normals), mean, np.inf
        )

    def anchored(self, anchor: np.ndarray, design: np.ndarray) -> Predictive:
        """Fall back on ``anchor`` for rows where the mean leaves it by far more than in ``design``.

        In such a row the unstable predictors have moved, and nothing learnt from them applies.
        """
        typical = np.sqrt(np.mean((design @ (self.mean - anchor)) ** 2))
        return replace(self, anchor=anchor, reach=float(_REACH * typical) or np.inf)

    def expected(self, design: np.ndarray) -> np.ndarray:
        """Each row's mean target, or logit."""
        correction = design @ (self.mean - self.anchor)
        return design @ self.anchor + correction / (1 + (correction / self.reach) ** 4)

    def calibrated(self, rows: Rows, held_out: np.ndarray) -> Predictive:
        """Stretched towards covering each environment when it is predicted by ``held_out``.

        The model describes the errors of its own mean, and a blend's may be larger or smaller.
        Few environments can say little about that, so they move the width only part of the way.
        """
        count, weights = len(held_out), 1 / (np.bincount(rows.group) + 10)[rows.group]
        errors = np.abs(rows.target - np.einsum("ij,ij->i", rows.values, held_out[rows.group]))
        # As in conformal prediction, a new environment may be worse than all that were seen.
        level, trust = 0.9 + 0.1 / (count + 1), 1 - 2 / count
        options = []
        # Collinear predictors have unsteady slopes whose changes cancel, which the model overlooks.
        for share in np.unique(np.array([1, 0.4, 0.15]) ** trust):
            slopes = np.r_[1, np.full(len(self.mean) - 1, share)]
            tamed = replace(self, departures=slopes * self.departures)
            half = tamed.half_width(rows.values, np.zeros(len(errors)), 0.9)
            needed = np.quantile(errors / half, level, weights=weights, method="inverted_cdf")
            stretch = float(np.clip(needed, 0.1, 10) ** trust)
            score = weights @ (stretch * half + 10 * np.maximum(errors - stretch * half, 0))
            options.append((score, stretch, tamed.departures))
        _, stretch, departures = min(options, key=lambda option: option[0])
        return replace(self, departures=stretch * departures, noise=stretch * self.noise)

    def covering(self, rows: Rows) -> Predictive:
        """Widened, if need be, until the 90% intervals cover as much of the training rows.

        Skewed noise leaves the mean away from the peak that a Student-t measures its scale about.
        """
        errors = np.abs(rows.target - self.expected(rows.values))
        half = self.half_width(rows.values, np.zeros(len(errors)), 0.9)
        stretch = max(float(np.quantile(errors / half, 0.9)), 1.0)
        return replace(self, departures=stretch * self.departures, noise=stretch * self.noise)

    def scatter(
        self, design: np.ndarray, unknown: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """In batches of rows, draws (row x draw) about the mean of the target, or of its logit.

        ``unknown`` is the standard deviation that each row's gaps add.
        """
        loadings = np.c_[self.departures, self.normals].T
        for start in range(0, len(design), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield rows, np.c_[design[rows], unknown[rows]] @ loadings + self.noise * self.errors

    def half_width(self, design: np.ndarray, unknown: np.ndarray, prob: float) -> np.ndarray:
        """Of the interval about the mean that holds a numeric target with probability ``prob``."""
        widths = np.empty(len(design))
        place = int(prob * len(self.noise))
        for rows, draws in self.scatter(design, unknown):
            widths[rows] = np.partition(np.abs(draws), place, axis=1)[:, place]
        return widths

    def chances(self, logits: np.ndarray, design: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """The probability of the second class, given the mean ``logits``."""
        chances = np.empty(len(design))
        for rows, draws in self.scatter(design, unknown):
            centre = logits[rows, None]
            chances[rows] = (expit(centre + draws) + expit(centre - draws)).mean(axis=1) / 2
        return chances

    def simulate(
        self,
        design: np.ndarray,
        unknown: np.ndarray,
        count: int,
        degrees: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Targets or logits (draw x row). The rows of a draw share one new environment."""
        values = self.expected(design) + self.departures[:count] @ design.T
        values += unknown * rng.normal(size=values.shape)
        return values + self.noise[:count, None] * standard_noise(degrees, values.shape, rng)


def standard_noise(degrees: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Student-t draws, or normal ones if ``degrees`` is infinite."""
    return rng.normal(size=shape) if np.isinf(degrees) else rng.standard_t(degrees, shape)
