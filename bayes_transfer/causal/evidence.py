"""The evidence for each direction under a location-scale noise model, which `pair_model` states.

`find_mode` fits it in NumPy, and gives the posterior mode and the evidence by Laplace's method.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import special, stats

from bayes_transfer.causal.learned import Weights
from bayes_transfer.diagnostics.hypothesis_tests import hsic_test
from bayes_transfer.inference.deferred import pm, pt

# Empirical Bayes overstates the directed models' log evidence by about this much when a simpler
# model is true, so it is subtracted.
_OPTIMISM = 4.0
# Rows beyond these add little to a check of the residuals.
_CHECKED_ROWS = 1000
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


class Design:
    """The terms of a variable's location and log scale.

    The coefficients are those of ``location``, of ``scale`` and of the noise's harmonics, in that
    order. ``block`` says which amplitude scales each one's prior, or is -1 for `WIDE_PRIOR`.
    """

    def __init__(self, rows: int, cause: np.ndarray | None = None, additive: bool = False) -> None:
        """The design of a variable alone or given its ``cause``. ``additive`` fixes the scale."""
        location = scale = np.ones((rows, 1))
        if cause is not None:
            location = np.c_[location, cause, curves(cause, _DEGREES["location"])]
            scale = scale if additive else np.c_[scale, curves(cause, _DEGREES["scale"])]
        plain = min(location.shape[1], 2)
        sizes = [plain, location.shape[1] - plain, 1, scale.shape[1] - 1, len(FREQUENCIES)]
        self.location, self.scale = location, scale
        self.block = np.repeat([-1, 0, -1, 1, 2], sizes)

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
        length = min(2 * length, 1)
        for share in length / 2.0 ** np.arange(10):  # Halve the step until the posterior rises.
            there = _Point(values, design, here.coefficients + share * step)
            if there.log_posterior(precision) > here.log_posterior(precision):
                here, length = there, share
                break
        if count < _TUNING_STEPS:  # MacKay's fixed-point update of the priors' scales.
            used, sizes = 1 - precision * covariance.diagonal(), precision * here.coefficients**2
            blocks = design.block == np.arange(3)[:, None]
            ratio = [(sizes[b].sum() + 0.1) / (used[b].sum() + 0.1) for b in blocks]
            amplitudes = np.clip(amplitudes * np.array(ratio) ** 0.5, *_AMPLITUDES)
    density = here.log_posterior(precision) + np.log(precision / (2 * np.pi)).sum() / 2
    evidence = density + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    return Mode(design, here.coefficients, precision**-0.5, here.residuals, density, evidence)


class _Point:
    """The log likelihood at some coefficients, and each row's gradient of it."""

    def __init__(self, values: np.ndarray, design: Design, coefficients: np.ndarray) -> None:
        self.design, self.coefficients = design, coefficients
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
        tilt = ((self.shape * FREQUENCIES) @ self.harmonics).imag
        slope = 1 - 2 * level - level * (1 - level) * tilt
        return np.hstack(
            [
                design.location * (-slope * np.exp(-self.log_scale))[:, None],
                design.scale * (-slope * self.residuals - 1)[:, None],
                self.harmonics.real.T - self.masses @ COSINES / self.masses.sum(),
            ]
        )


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
            deviations, starts = design.split(mode.deviations), design.split(mode.coefficients)
            location, scale, shape = (
                pm.Normal(f"{name}_{part}", 0, deviations[i], initval=starts[i])
                for i, part in enumerate(("location", "scale", "shape"))
            )
            centre, width = design.location @ location, pt.exp(design.scale @ scale)
            pm.Logistic(name, centre, width, observed=values, dims="row")
            level = pt.sigmoid((values - centre) / width)
            normaliser = pt.logsumexp(COSINES @ shape) - np.log(len(COSINES))
            tilt = pt.cos(level[:, None] * FREQUENCIES) @ shape - normaliser
            pm.Potential(f"{name}_tilt", tilt.sum())
    return model


class Comparison:
    """Fits to two standardised variables. Position 0 is "the first causes the second".

    Attributes
    ----------
    causes, effects, additive : of the cause, of the effect given it, and of that with one scale
    dependence, pvalue : HSIC between the cause and the noise, for ``effects`` and ``additive``
    """

    def __init__(self, pair: np.ndarray) -> None:
        self.pair, rows = pair, pair.shape[1]
        self.causes = [find_mode(values, Design(rows)) for values in pair]
        self.effects, self.additive = (
            [find_mode(y, Design(rows, x, one_scale)) for x, y in (pair, pair[::-1])]
            for one_scale in (False, True)
        )
        checks = [
            hsic_test(pair[way, :_CHECKED_ROWS], modes[way].residuals[:_CHECKED_ROWS])
            for modes in (self.effects, self.additive)
            for way in (0, 1)
        ]
        self.dependence, self.pvalue = np.transpose(checks).reshape(2, 2, 2)

    def log_evidence(self) -> np.ndarray:
        """The log evidence of each direction, of independence and of a linear Gaussian relation."""
        causes = _evidence(self.causes)
        directed = causes + np.maximum(_evidence(self.effects), _evidence(self.additive))
        rows, left = self.pair.shape[1], max(1 - np.mean(self.pair[0] * self.pair[1]) ** 2, 1e-12)
        fit = -rows * (np.log(2 * np.pi) + 1 + np.log(left) / 2)
        linear = fit - 5 * np.log(WIDE_PRIOR) - np.log(4 * rows**5.0 / left**2) / 2
        return np.r_[directed, causes.sum(), linear]

    def identifiable(self) -> float:
        """The probability of a relation that is neither absent nor linear and Gaussian."""
        independent, linear = self.log_evidence()[2:]
        gains = np.maximum(self._uniform() - _evidence(self.causes), 0)
        directed = (self.log_evidence()[:2] + gains).max()
        return float(special.expit(directed - max(independent + gains.sum(), linear) - _OPTIMISM))

    def _uniform(self) -> np.ndarray:
        """Each variable's log evidence as a uniform one.

        A cause that was set by design has sharp edges, which smooth densities fit badly.
        """
        rows = self.pair.shape[1]
        return -rows * np.log(np.ptp(self.pair, axis=1)) - 2 * np.log(rows)

    def related(self) -> float:
        """A soft test that the ranks are dependent. Unlike the models, it is robust to outliers."""
        return float(1 - _passes(hsic_test(*stats.rankdata(self.pair, axis=1)).pvalue))

    def scores(self, weights: Weights) -> np.ndarray:
        """What the calibration weighs, as its recipe names them. Each changes sign with a swap.

        Under misspecification a log Bayes factor grows with the rows, whichever direction is true.
        So each is divided by the square root of the rows, and compressed by arcsinh.
        """
        rows, additive = self.pair.shape[1], _evidence(self.additive)
        effects = np.maximum(_evidence(self.effects), additive)
        uniform = self._uniform()
        causes = np.maximum(_evidence(self.causes), uniform)
        evidence = np.array([causes + effects, causes + additive, effects, uniform + effects])
        factors = np.arcsinh((evidence[:, 0] - evidence[:, 1]) / np.sqrt(rows) * 2)
        fits = _passes(self.pvalue)
        independence = np.array([*map(_less_dependent, self.dependence)])
        adequacy = fits.max(axis=1)
        # Measured causes are often set evenly by design. That they are often on a coarse grid too
        # is not weighed, since an effect that was rounded looks just the same.
        skew = np.arcsinh(np.diff(np.arcsinh(np.abs(stats.skew(self.pair, axis=1)))))
        only = fits[1, 0] - fits[1, 1]
        learnt = np.arcsinh([weights.rcc_score(self.pair), weights.ncc_score(self.pair)])
        return np.r_[factors, independence, adequacy * factors[:2], only, skew, learnt]


def additive_noise_score(pair: np.ndarray) -> float:
    """Positive if the second's residuals are the more independent (Hoyer et al., 2009)."""
    dependence = []
    for x, y in (pair, pair[::-1]):
        terms = Design(len(x), x, additive=True).location
        dependence.append(hsic_test(x, y - terms @ _ridge(terms, y)[0]).statistic)
    return _less_dependent(np.array(dependence))


def _passes(pvalue: np.ndarray | float) -> np.ndarray:
    """A smooth indicator that ``pvalue`` exceeds about 0.02."""
    return special.expit(np.log(pvalue + 1e-300) + 4)


def _less_dependent(dependence: np.ndarray) -> float:
    return float(np.diff(np.log(dependence + 1e-12))[0])


def _evidence(modes: list[Mode]) -> np.ndarray:
    return np.array([mode.log_evidence for mode in modes])
