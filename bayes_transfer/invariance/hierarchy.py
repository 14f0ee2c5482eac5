"""The varying-coefficient model's likelihood, with each environment's coefficients integrated out.

Along the eigenvectors of an environment's centred cross-products, its least-squares slopes are
independent measurements of the common slopes, with variance ``slope_spread^2 + noise^2 /
eigenvalue``. Its mean of the target is one more measurement. So the cost of the likelihood does
not depend on the number of rows, and it needs no factorisation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayes_transfer.data.tables.moments import RANK_TOLERANCE, Moments

# The median and the log's standard deviation of each log-normal prior. The first three are in units
# of the noise within environments, or in logits.
PRIORS = {
    "intercept_spread": (0.25, 1.2),
    "slope_spread": (0.07, 1.0),
    "noise": (1.0, 1.0),
    "noise_spread": (0.15, 0.8),
}
# The normal prior of each common coefficient, in standard deviations of the target, or in logits.
COEFFICIENT_SCALE = 2.5


class Spectrum(NamedTuple):
    """Arrays over environment (e), direction (i) and term (j), in NumPy or PyTensor.

    Attributes
    ----------
    directions, information, slopes : eigenvectors (e, i, j), eigenvalues, and slopes along them
    position : the environment's mean terms along them (e, i)
    weight, level : its sum of row weights, and its mean target
    squares, spare, used : its residual sum of squares, their degrees of freedom, and its rank
    """

    directions: Any
    information: Any
    slopes: Any
    position: Any
    weight: Any
    level: Any
    squares: Any
    spare: Any
    used: Any

    @classmethod
    def of(cls, moments: Moments, unit: float = 1.0, degrees: float = np.inf) -> Spectrum:
        """The spectrum of a target measured in ``unit``.

        Moments weighted for Student-t noise are discounted to its Fisher information.
        """
        centred = moments.centred().gram
        values, vectors = np.linalg.eigh(centred[:, :-1, :-1])
        real = values > RANK_TOLERANCE * moments.count[:, None]
        directions, weight = vectors.mT, moments.gram[:, 0, 0]
        slopes = real * np.matvec(directions, centred[:, :-1, -1]) / np.where(real, values, 1)
        squares = np.maximum(centred[:, -1, -1] - (values * slopes**2).sum(axis=1), 0)
        means, used = moments.gram[:, 0, 1:] / weight[:, None], real.sum(axis=1)
        spare = np.maximum(moments.count - 1 - used, 0)
        for_slopes, for_noise = 1 - 2 / (degrees + 3), 1 - 3 / (degrees + 3)
        return cls(
            directions,
            for_slopes * real * values,
            slopes / unit,
            np.matvec(directions, means[:, :-1]),
            for_slopes * weight,
            means[:, -1] / unit,
            for_noise * (spare > 0) * squares / unit**2,
            for_noise * spare,
            used.astype(float),
        )

    def padded(self, groups: int, terms: int) -> Spectrum:
        """With environments and terms added that the data say nothing about."""
        more = np.subtract((groups, terms), self.slopes.shape)
        widths = [(0, more[0]), (0, more[1]), (0, more[1])]
        padded = Spectrum(*(np.pad(values, widths[: values.ndim]) for values in self))
        # A level of no weight still divides the density by the noise, which a rank of -1 undoes.
        added = np.arange(groups) >= len(self.level)
        return padded._replace(weight=padded.weight + 1e-20 * added, used=padded.used - added)

    def measurements(self, intercept_spread: Any, slope_spread: Any, noise: Any) -> Measurements:
        """What the environments say about the common coefficients, given the scales."""
        precision = self.information / (noise[:, None] ** 2 + self.information * slope_spread**2)
        own = slope_spread**2 * precision
        leverage = self.position * (1 - own)
        variance = (
            intercept_spread**2
            + noise**2 / self.weight
            + slope_spread**2 * (self.position * leverage).sum(axis=1)
        )
        level = self.level - (self.position * own * self.slopes).sum(axis=1)
        inflation = 1 + self.information * (slope_spread / noise[:, None]) ** 2
        return Measurements(precision, level, leverage, variance, inflation)


class Measurements(NamedTuple):
    """With ``b = directions @ common slopes``: ``slopes ~ Normal(b, 1 / precision)``, and
    ``level ~ Normal(common intercept + leverage . b, variance)``.

    ``inflation`` is how many times the spread raises a slope's variance.
    """

    precision: Any
    level: Any
    leverage: Any
    variance: Any
    inflation: Any


@dataclass(frozen=True)
class Conditional:
    """Each environment's share of the normal equations of the common coefficients."""

    precisions: np.ndarray
    shifts: np.ndarray
    prior: np.ndarray
    constant: float

    @classmethod
    def of(
        cls, spectrum: Spectrum, spreads: np.ndarray, noise: np.ndarray, scale: float
    ) -> Conditional:
        """Given the intercept's and slopes' ``spreads``, and the prior's ``scale``."""
        seen = spectrum.measurements(spreads[0], spreads[1], noise)
        groups, terms = spectrum.slopes.shape
        rows = np.zeros((groups, terms + 1, terms + 1))
        rows[:, 0, 0], rows[:, 1:, 1:] = 1, spectrum.directions
        rows[:, 0, 1:] = np.vecmat(seen.leverage, spectrum.directions)
        roots = np.sqrt(np.c_[1 / seen.variance, seen.precision])
        rows *= roots[..., None]
        values = roots * np.c_[seen.level, spectrum.slopes]
        logs = np.log(seen.inflation).sum() + np.log(seen.variance).sum()
        constant = -((values**2).sum() + logs) / 2
        return cls(rows.mT @ rows, np.vecmat(values, rows), np.eye(terms + 1) / scale**2, constant)

    @property
    def precision(self) -> np.ndarray:
        return self.precisions.sum(axis=0) + self.prior

    @property
    def mean(self) -> np.ndarray:
        return np.linalg.solve(self.precision, self.shifts.sum(axis=0))

    def log_evidence(self) -> float:
        """Up to a constant that does not depend on the spreads."""
        fit = self.mean @ self.shifts.sum(axis=0)
        return self.constant + (fit - np.linalg.slogdet(self.precision)[1]) / 2

    def fits(self) -> np.ndarray:
        """The posterior mean without each environment in turn, and then with all."""
        shifts = (self.shifts.sum(axis=0) - self.shifts)[..., None]
        return np.vstack(
            [np.linalg.solve(self.precision - self.precisions, shifts)[..., 0], self.mean]
        )


def integrate(spectrum: Spectrum, noise: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The posterior means of the two log spreads, and of `Conditional.fits`, by quadrature."""
    medians, widths = np.array([PRIORS["intercept_spread"], PRIORS["slope_spread"]]).T
    unit_grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 7)] * 2), axis=-1).reshape(-1, 2)

    def at(point: np.ndarray) -> Conditional:
        return Conditional.of(spectrum, medians * np.exp(widths * point), noise, scale)

    centre, reach = np.ones(2), np.full(2, 6.0)
    for _ in range(2):  # A wide grid finds the posterior, and a narrower one resolves it.
        grid = centre + reach * unit_grid
        heights = np.array([at(point).log_evidence() - point @ point / 2 for point in grid])
        weights = np.exp(heights - logsumexp(heights))
        centre = weights @ grid
        reach = np.maximum(2.5 * np.sqrt(weights @ (grid - centre) ** 2), 1.2)
    likely = weights > 1e-3
    fits = [at(point).fits() for point in grid[likely]]
    return np.log(medians) + widths * centre, np.average(fits, axis=0, weights=weights[likely])


def draw_environments(
    spectrum: Spectrum, draws: dict[str, np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each environment's intercept and slopes, drawn exactly given each draw of all else."""
    count, (groups, terms) = len(draws["intercept"]), spectrum.slopes.shape
    intercepts, slopes = np.empty((count, groups)), np.empty((count, groups, terms), np.float32)
    between = draws["intercept_spread"] ** 2
    for e in range(groups):
        one = Spectrum(*(values[e] for values in spectrum))
        noise = draws["environment_noise"][:, e] ** 2
        prior, data = draws["slope_spread"][:, None] ** -2, one.information / noise[:, None]
        variance = 1 / (prior + data)
        own = variance * (prior * (draws["slope"] @ one.directions.T) + data * one.slopes)
        own += np.sqrt(variance) * rng.normal(size=own.shape)
        level = draws["intercept"] + np.sqrt(between) * rng.normal(size=count)
        # These draws ignore the environment's mean. Matheron's rule conditions them on it.
        error = np.sqrt(noise / one.weight) * rng.normal(size=count)
        miss = one.level - level - own @ one.position - error
        miss /= between + noise / one.weight + variance @ one.position**2
        intercepts[:, e] = level + between * miss
        slopes[:, e] = (own + variance * one.position * miss[:, None]) @ one.directions
    return intercepts, slopes
