"""The location-scale noise model: `pair_model` states it in PyMC, and `find_mode` fits it.

The fit is in NumPy, and gives the posterior mode and the evidence by Laplace's method.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import special

from bayes_transfer.inference.deferred import pm, pt

# The prior standard deviation of intercepts and of the slope, on standardised variables.
WIDE_PRIOR = 2.0
# The harmonics that tilt the noise's logistic density.
FREQUENCIES = np.pi * np.arange(1, 17)
# Midpoints of the unit interval, on which the noise's density is normalised.
COSINES = np.cos(np.outer((np.arange(128) + 0.5) / 128, FREQUENCIES))
_DEGREES = {"location": 12, "scale": 6}
# The range within which empirical Bayes may set a prior's amplitude.
_AMPLITUDES = (0.02, 10.0)
# The most scoring steps, and how many of them also update the amplitudes.
_STEPS = 30
_TUNING_STEPS = 16


def curves(cause: np.ndarray, degree: int) -> np.ndarray:
    """A basis of Chebyshev polynomials in arcsinh of the cause, shrinking with their degree."""
    low, middle, high = np.quantile(cause, [0.1, 0.5, 0.9])
    warped = np.arcsinh((cause - middle) / max((high - low) / 2, 1e-3))
    polynomials = chebvander(2 * (warped - warped.min()) / np.ptp(warped) - 1, degree)[:, 1:]
    return (polynomials - polynomials.mean(axis=0)) / np.arange(1, degree + 1) ** 1.5


@dataclass(frozen=True)
class Design:
    """The terms of a variable's location and log scale.

    The coefficients are those of ``location``, of ``scale`` and of the noise's harmonics, in that
    order. ``block`` says which amplitude scales each one's prior, or is -1 for `WIDE_PRIOR`.
    """

    location: np.ndarray
    scale: np.ndarray
    block: np.ndarray

    @classmethod
    def of(cls, rows: int, cause: np.ndarray | None = None, additive: bool = False) -> Design:
        """The design of a variable alone or given its ``cause``. ``additive`` fixes the scale."""
        location = scale = np.ones((rows, 1))
        if cause is not None:
            location = np.c_[location, cause, curves(cause, _DEGREES["location"])]
            scale = scale if additive else np.c_[scale, curves(cause, _DEGREES["scale"])]
        plain = min(location.shape[1], 2)
        sizes = [plain, location.shape[1] - plain, 1, scale.shape[1] - 1, len(FREQUENCIES)]
        return cls(location, scale, np.repeat([-1, 0, -1, 1, 2], sizes))

    def split(self, coefficients: np.ndarray) -> list[np.ndarray]:
        return np.split(coefficients, np.cumsum([self.location.shape[1], self.scale.shape[1]]))

    def deviations(self, amplitudes: np.ndarray) -> np.ndarray:
        """The standard deviation of each coefficient's normal prior."""
        deviations = np.append(amplitudes, WIDE_PRIOR)[self.block]
        deviations[self.block == 2] *= np.pi / FREQUENCIES
        return deviations


@dataclass(frozen=True)
class Mode:
    """A posterior mode, with the priors' ``deviations`` and the standardised ``residuals``."""

    design: Design
    coefficients: np.ndarray
    deviations: np.ndarray
    residuals: np.ndarray
    log_density: float
    log_evidence: float


def smooth(cause: np.ndarray, effect: np.ndarray) -> np.ndarray:
    """The residuals of a nonparametric regression."""
    terms = Design.of(len(cause), cause, additive=True).location
    return effect - terms @ _ridge(terms, effect)[0]


def find_mode(values: np.ndarray, design: Design) -> Mode:
    """The posterior mode by Fisher scoring, with the priors' amplitudes set by empirical Bayes."""
    slopes, amplitude = _ridge(design.location, values)
    coefficients = np.pad(slopes, (0, len(design.block) - len(slopes)))
    spread = np.abs(values - design.location @ slopes).mean() / np.log(4)
    coefficients[len(slopes)] = np.log(spread + 1e-6)
    amplitudes = np.clip([amplitude, 0.5, 0.5], *_AMPLITUDES)
    here, length = _Point(values, design, coefficients), 1.0
    for count in range(_STEPS):
        precision, scores = design.deviations(amplitudes) ** -2, here.scores()
        covariance = np.linalg.inv(scores.T @ scores + np.diag(precision))
        gradient = scores.sum(axis=0) - precision * here.coefficients
        step = covariance @ gradient
        if gradient @ step < 0.02 and count > 4:
            break
        here, length = _line_search(here, step, precision, min(2 * length, 1))
        if count < _TUNING_STEPS:  # MacKay's fixed-point update of the priors' scales.
            used, sizes = 1 - precision * covariance.diagonal(), precision * here.coefficients**2
            ratio = [(sizes[b].sum() + 0.1) / (used[b].sum() + 0.1) for b in _blocks(design)]
            amplitudes = np.clip(amplitudes * np.array(ratio) ** 0.5, *_AMPLITUDES)
    density = here.log_posterior(precision) + np.log(precision / (2 * np.pi)).sum() / 2
    evidence = density + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    return Mode(design, here.coefficients, precision**-0.5, here.residuals, density, evidence)


def linear_gaussian_evidence(pair: np.ndarray) -> float:
    """The log evidence of a linear Gaussian model, which is the same in both directions."""
    rows, left = pair.shape[1], max(1 - np.mean(pair[0] * pair[1]) ** 2, 1e-12)
    fit = -rows * (np.log(2 * np.pi) + 1 + np.log(left) / 2)
    return float(fit - 5 * np.log(WIDE_PRIOR) - np.log(4 * rows**5.0 / left**2) / 2)


class _Point:
    """The log likelihood at some coefficients, and each row's gradient of it."""

    def __init__(self, values: np.ndarray, design: Design, coefficients: np.ndarray) -> None:
        self.values, self.design, self.coefficients = values, design, coefficients
        location, scale, self.shape = design.split(coefficients)
        self.log_scale = np.clip(design.scale @ scale, -30, 30)
        self.residuals = (values - design.location @ location) * np.exp(-self.log_scale)
        self.level = special.expit(self.residuals)
        self.harmonics = np.empty((len(FREQUENCIES), len(values)), complex)
        self.harmonics[0] = np.exp(1j * np.pi * self.level)
        for known in (1, 2, 4, 8):
            self.harmonics[known : 2 * known] = self.harmonics[:known] * self.harmonics[known - 1]
        heights = COSINES @ self.shape
        self.masses = np.exp(heights - heights.max())
        size = np.abs(self.residuals)
        self.log_likelihood = float(
            self.shape @ self.harmonics.real.sum(axis=1)
            - (size + 2 * np.log1p(np.exp(-size)) + self.log_scale).sum()
            - len(values) * (heights.max() + np.log(self.masses.mean()))
        )

    def log_posterior(self, precision: np.ndarray) -> float:
        return self.log_likelihood - float(precision @ self.coefficients**2) / 2

    def scores(self) -> np.ndarray:
        level, design = self.level, self.design
        slope = (
            1 - 2 * level - level * (1 - level) * ((self.shape * FREQUENCIES) @ self.harmonics).imag
        )
        return np.hstack(
            [
                design.location * (-slope * np.exp(-self.log_scale))[:, None],
                design.scale * (-slope * self.residuals - 1)[:, None],
                self.harmonics.real.T - self.masses @ COSINES / self.masses.sum(),
            ]
        )


def _line_search(
    here: _Point, step: np.ndarray, precision: np.ndarray, length: float
) -> tuple[_Point, float]:
    """Halve the step until the posterior rises. Returns the new point and the step's length."""
    for share in length / 2.0 ** np.arange(10):
        there = _Point(here.values, here.design, here.coefficients + share * step)
        if there.log_posterior(precision) > here.log_posterior(precision):
            return there, share
    return here, length


def _blocks(design: Design) -> np.ndarray:
    return design.block == np.arange(3)[:, None]


def _ridge(terms: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """Ridge regression at the penalty of highest evidence, and the implied prior amplitude."""
    gram, moment, rows = terms.T @ terms, values @ terms, len(values)
    penalties = np.geomspace(1e-6, 1e4, 21)
    ridges = np.where(np.arange(len(gram)) < 2, 1e-6, penalties[:, None])
    systems = gram + ridges[:, None] * np.eye(len(gram))
    slopes = np.linalg.solve(systems, moment)
    variance = np.maximum(values @ values - slopes @ moment, 1e-9) / rows
    cost = rows * np.log(variance) + np.linalg.slogdet(systems)[1] - np.log(ridges).sum(axis=1)
    best = cost.argmin()
    return slopes[best], float(np.sqrt(variance[best] / penalties[best]))


def pair_model(cause: np.ndarray, effect: np.ndarray, modes: tuple[Mode, Mode]) -> pm.Model:
    """One direction, for standardised variables::

        cause  = m + exp(s) * noise_1
        effect = f(cause) + exp(g(cause)) * noise_2

        density of a noise at z = logistic(z) * exp(sum_k shape_k cos(k pi u)) / normaliser

    Here ``u`` is the logistic distribution function at ``z``, so a noise can be skewed, flat or
    have several modes. ``f`` is a line plus polynomials, and ``g`` a constant plus polynomials. All
    coefficients have normal priors that shrink with their order. The terms and the priors'
    amplitudes are those of ``modes``, the fits of the cause and of the effect, and the sampler
    starts there.
    """
    with pm.Model(coords={"row": np.arange(len(cause))}) as model:
        for name, values, mode in zip(("cause", "effect"), (cause, effect), modes, strict=True):
            design = mode.design
            parts = zip(design.split(mode.deviations), design.split(mode.coefficients), strict=True)
            location, scale, shape = (
                pm.Normal(f"{name}_{part}", 0, deviation, initval=start)
                for part, (deviation, start) in zip(
                    ("location", "scale", "shape"), parts, strict=True
                )
            )
            centre, width = design.location @ location, pt.exp(design.scale @ scale)
            pm.Logistic(name, centre, width, observed=values, dims="row")
            level = pt.sigmoid((values - centre) / width)
            normaliser = pt.logsumexp(COSINES @ shape) - np.log(len(COSINES))
            tilt = pt.cos(level[:, None] * FREQUENCIES) @ shape - normaliser
            pm.Potential(f"{name}_tilt", tilt.sum())
    return model
