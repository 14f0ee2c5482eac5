"""The predictive distribution in an environment that was not seen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy import stats
from scipy.special import expit

_DRAWS = 4000
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Predictive:
    """Each draw is one possible new environment.

    Attributes
    ----------
    mean, departures : the coefficients, and each draw's departure from them (draw x coefficient)
    noise : each draw's noise scale; zero for a binary target
    errors, normals : stratified draws of the standardised noise, and of a standard normal
    """

    mean: np.ndarray
    departures: np.ndarray
    noise: np.ndarray
    errors: np.ndarray
    normals: np.ndarray

    @classmethod
    def of(
        cls,
        mean: np.ndarray,
        posterior: xr.DataTree,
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
        return cls(mean, departures, noise, rng.permutation(errors), rng.permutation(normals))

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
        values = (self.mean + self.departures[:count]) @ design.T
        values += unknown * rng.normal(size=values.shape)
        return values + self.noise[:count, None] * standard_noise(degrees, values.shape, rng)


def standard_noise(degrees: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Student-t draws, or normal ones if ``degrees`` is infinite."""
    return rng.normal(size=shape) if np.isinf(degrees) else rng.standard_t(degrees, shape)
