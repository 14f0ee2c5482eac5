"""The normal family, and others in which scaled noise is added to the linear predictor."""

from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    LOG_ROOT,
    NUMPY,
    Family,
    Information,
    Local,
    Namespace,
    Shape,
    Tensor,
    namespace,
    normal_quantiles,
    standard_normal,
)

# Of the target's deviation. It keeps the density of an exact fit finite.
LEAST_NOISE = 1e-5
_GRID = np.linspace(-5, 5, 401)
type Size = tuple[int, ...]
# The normal scores at which the shape's quantiles are given.
SCORES = np.linspace(-4, 4, 33)
# In standard deviations. Noise keeps some spread even where the mean is at its bound.
_NEAREST = 0.05


class Additive(Family):
    """``y = location + scale * z``. A subclass gives the law of ``z``, which has mean zero.

    A target that is never negative is censored at 0, and one within [0, 1] at 1 too.
    """

    link = "identity"
    support = "any number, with no row exactly at 0 or 1 if that is the target's bound"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return ~np.isin(y, bounds(y))

    @classmethod
    def of(cls, y: np.ndarray, exposure: np.ndarray, classes: int = 0) -> Self:
        family = super().of(y, exposure)
        if cls.link != "identity":
            return family
        lower, upper = bounds(y)
        censored = bool(np.isin(y, [lower, upper]).any())
        return replace(family, lower=lower, upper=upper, censored=censored)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) if self.link == "identity" else self.accepts(y)

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        raise NotImplementedError

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        raise NotImplementedError

    def noise_draw(self, rng: np.random.Generator, size: Size, *shapes: Tensor) -> Tensor:
        raise NotImplementedError

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        """The mean of ``max(bound - z, 0)``."""
        raise NotImplementedError

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        """The PyMC distribution before censoring."""
        raise NotImplementedError

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp, least = local.xp, (LEAST_NOISE * self.scale) ** 2
        variance = xp.exp(2 * local.log_noise) + (local.variance[0] + least)
        return local.linear[0], xp.log(variance) / 2, *local.shapes

    def mean(self, local: Local) -> Tensor:
        if self.lower == -np.inf:
            return local.linear[0]
        (location, log_scale, *shapes), xp = self.parameters(local), local.xp
        scale = xp.exp(log_scale)
        mean = location + scale * self.shortfall(xp, (self.lower - location) / scale, *shapes)
        if self.upper < np.inf:
            above = (self.upper - location) / scale
            mean = mean - scale * (self.shortfall(xp, above, *shapes) - above)
        return xp.clip(mean, self.lower, self.upper)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, log_scale, *shapes = parameters
        z = (y - location) * namespace(location).exp(-log_scale)
        return self.noise_log_density(z, *shapes) - log_scale

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        """Integrate over the standardised noise once, since all rows share its shape."""
        point = np.array([0, 0, *(np.ravel(shape)[0] for shape in parameters[2:])], float)
        z, step = np.sinh(_GRID), 1e-6
        logs = Additive.log_density(self, z, *point)
        moved = [Additive.log_density(self, z, *x) for x in point + step * np.eye(len(point))]
        scores = (np.array(moved) - logs) / step
        matrix = scores * (np.exp(logs) * np.gradient(z)) @ scores.T
        units = [np.exp(-parameters[1]), *[1] * (len(point) - 1)]
        pairs = combinations_with_replacement(range(len(point)), 2)
        return {(a, b): matrix[a, b] * units[a] * units[b] for a, b in pairs}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, log_scale, *shapes = parameters
        return self.noise_cdf((y - location) * np.exp(-log_scale), *shapes)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        location, log_scale, *shapes = parameters
        drawn = location + np.exp(log_scale) * self.noise_draw(rng, location.shape, *shapes)
        return drawn if self.lower == -np.inf else drawn.clip(self.lower, self.upper)

    def simulated(self, *parameters: Tensor) -> Tensor:
        drawn = self.unbounded(*parameters)
        return drawn if self.lower == -np.inf else pt.clip(drawn, self.lower, self.upper)


def bounds(y: np.ndarray) -> tuple[float, float]:
    """The limits that a target's values suggest."""
    if y.min() < 0:
        return -np.inf, np.inf
    return 0.0, 1.0 if y.max() <= 1 else np.inf


def normal_shortfall(xp: Namespace, bound: Tensor) -> Tensor:
    """The mean of ``max(bound - z, 0)`` for a standard normal."""
    return bound * xp.erfc(-bound * 0.5**0.5) / 2 + xp.exp(-(bound**2) / 2) * (2 * np.pi) ** -0.5


class Tobit(Additive):
    """Normal noise that is censored at the target's bounds."""

    name, title, support = "normal", "normal, censored at its bounds", "any number"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return -(z**2) / 2 - LOG_ROOT

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return special.ndtr(z)

    def noise_draw(self, rng: np.random.Generator, size: Size, *shapes: Tensor) -> Tensor:
        return standard_normal(rng, size)

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        return normal_shortfall(xp, bound)

    def log_noise_mean(self, xp: Namespace, scale: Tensor, *shapes: Tensor) -> Tensor:
        """The logarithm of the mean of ``exp(scale * z)``."""
        return scale**2 / 2

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        return pm.Normal.dist(location, pt.exp(log_scale))

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        inside, xp = super().log_density(y, *parameters), namespace(*parameters)
        if not self.censored:
            return inside
        side = (y <= self.lower) * 1.0 - (y >= self.upper)
        z = side * (y - parameters[0]) * xp.exp(-parameters[1])
        near = xp.maximum(z, -30)  # Further out the probability would underflow.
        beyond = xp.log(xp.erfc(-near * 0.5**0.5) / 2) - (z**2 - near**2) / 2
        return xp.where(xp.eq(side, 0), inside, beyond)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        location, inverse = parameters[0], np.exp(-parameters[1])
        level, cross, spread = 1.0, 0.0, 2.0
        for side, bound in ((1, self.lower), (-1, self.upper)):
            if self.censored and np.isfinite(bound):
                a = np.clip(side * (bound - location) * inverse, -30, 6)
                density, mass = np.exp(self.noise_log_density(a)), special.ndtr(a)
                shared = density * (a + density / mass)
                level = level + shared - mass
                cross = cross + side * (a * shared + density)
                spread = spread + a * (a * shared + density) - 2 * mass
        return {(0, 0): level * inverse**2, (0, 1): cross * inverse, (1, 1): spread}


class Student(Additive):
    """There are ``1 + extra_degrees`` degrees of freedom, so that the mean exists."""

    name, title = "student", "Student-t, for its heavy tails"
    shapes = (Shape("extra_degrees", "log", np.log(6), 0.9),)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Winsorise, so that outliers set neither the priors' scales nor the start."""
        low, high = np.quantile(y, [0.1, 0.9])
        return (y.clip(2 * low - high, 2 * high - low) if low < high else y)[:, None]

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return _log_density(xp := namespace(z), z, 1 + xp.exp(shapes[0]))

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return special.stdtr(1 + np.exp(shapes[0]), z)

    def noise_draw(self, rng: np.random.Generator, size: Size, *shapes: Tensor) -> Tensor:
        degrees = 1 + np.exp(shapes[0])
        return standard_normal(rng, size) * np.sqrt(degrees / rng.chisquare(degrees, size))

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        """It uses Wallace's approximation to the distribution function, which is quick."""
        degrees = 1 + xp.exp(shapes[0])
        score = (8 * degrees + 1) / (8 * degrees + 3)
        score = score * xp.sqrt(degrees * xp.log1p(bound**2 / degrees) + 1e-12)
        density = xp.exp(_log_density(xp, bound, degrees))
        tail = (degrees + bound**2) / (degrees - 1) * density
        tail = tail - xp.abs(bound) * xp.erfc(score * 0.5**0.5) / 2
        return xp.maximum(bound, 0) + xp.maximum(tail, 0)

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        return pm.StudentT.dist(1 + pt.exp(shapes[0]), mu=location, sigma=pt.exp(log_scale))


def _log_density(xp: Namespace, z: Tensor, degrees: Tensor) -> Tensor:
    constant = xp.gammaln((degrees + 1) / 2) - xp.gammaln(degrees / 2) - xp.log(np.pi * degrees) / 2
    return constant - (degrees + 1) / 2 * xp.log1p(z**2 / degrees)


class Skewed(Additive):
    """A share of the rows have their noise shifted and widened, which keeps a skewed mean."""

    name, title = "skewed", "a mixture of two normals, for its skew"
    shapes = (
        Shape("tail_share", "logit", -1.2, 0.8),
        Shape("tail_shift", "identity", 0.0, 1.5),
        Shape("tail_width", "log", 0.6, 0.5),
    )

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        xp = namespace(z)
        parts = [xp.log(w / s) - ((z - m) / s) ** 2 / 2 for w, m, s in _components(xp, *shapes)]
        return xp.logaddexp(*parts) - LOG_ROOT

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return sum(w * special.ndtr((z - m) / s) for w, m, s in _components(NUMPY, *shapes))

    def noise_draw(self, rng: np.random.Generator, size: Size, *shapes: Tensor) -> Tensor:
        (weight, *body), (_, *tail) = _components(NUMPY, *shapes)
        mean, deviation = np.where(rng.random(size) < weight, body, tail)
        return mean + deviation * standard_normal(rng, size)

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        parts = _components(xp, *shapes)
        return sum(w * s * normal_shortfall(xp, (bound - m) / s) for w, m, s in parts)

    def log_noise_mean(self, xp: Namespace, scale: Tensor, *shapes: Tensor) -> Tensor:
        """The logarithm of the mean of ``exp(scale * z)``."""
        parts = _components(xp, *shapes)
        return xp.logaddexp(*(xp.log(w) + scale * m + (scale * s) ** 2 / 2 for w, m, s in parts))

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        parts = zip(*_components(pt, *shapes), strict=True)
        weights, means, deviations = (pt.stack(part, axis=-1) for part in parts)
        scale = pt.exp(log_scale)[..., None]
        centres = location[..., None] + scale * means
        return pm.NormalMixture.dist(weights, centres, sigma=scale * deviations)


def _components(xp: Namespace, *shapes: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The weight, mean and standard deviation of each."""
    share, shift, width = xp.sigmoid(shapes[0]), shapes[1], xp.exp(shapes[2])
    unit = (1 - share + share * width**2 + share * (1 - share) * shift**2) ** -0.5
    return [
        (1 - share, -share * shift * unit, unit),
        (share, (1 - share) * shift * unit, width * unit),
    ]


class Normal(Family):
    """The normal likelihood, which estimates a mean rightly whatever the shape of the noise.

    The noise that it predicts has the residuals' ``shape``, and stays within the bounds. Neither
    moves the mean. The parameters are the mean, the log of the standard deviation that weighs the
    row in the likelihood, and the log of the one that its noise is drawn with.
    """

    name, title, support, link = "normal", "normal", "any number", "identity"
    quasi = True

    @classmethod
    def of(cls, y: np.ndarray, exposure: np.ndarray, classes: int = 0) -> Self:
        lower, upper = bounds(y)
        whole = bool(0 <= y.min() <= 1 and (y == np.round(y)).all())
        return replace(super().of(y, exposure), lower=lower, upper=upper, whole=whole)

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp, added = local.xp, local.variance[0] + (LEAST_NOISE * self.scale) ** 2
        log_scale = log_drawn = xp.log(xp.exp(2 * local.log_noise) + added) / 2
        if local.log_relative is not None:
            log_drawn = xp.log(xp.exp(2 * (local.log_noise + local.log_relative)) + added) / 2
        return local.linear[0], log_scale, log_drawn

    def mean(self, local: Local) -> Tensor:
        if self.lower == -np.inf:
            return local.linear[0]
        return local.xp.clip(local.linear[0], self.lower, self.upper)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        mean, log_scale, _ = parameters
        return -(((y - mean) * namespace(mean).exp(-log_scale)) ** 2) / 2 - log_scale - LOG_ROOT

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        return {(0, 0): np.exp(-2 * parameters[1]), (1, 1): 2.0}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return np.where(y >= self.upper, 1, self._cdf(y + self.whole / 2, *parameters))

    def below(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return np.where(y > self.lower, self._cdf(y - self.whole / 2, *parameters), 0)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return self._outcome(NUMPY, standard_normal(rng, parameters[0].shape), *parameters)

    def simulated(self, *parameters: Tensor) -> Tensor:
        return self._outcome(pt, pm.Normal.dist(pt.zeros_like(parameters[0])), *parameters)

    def confined(self, mean: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the draws that stand, within the bounds, for Gaussian ones (draw first)."""
        scale = np.sqrt(np.mean((draws - mean) ** 2, axis=0))
        inside = mean.clip(self.lower + _NEAREST * scale, self.upper - _NEAREST * scale)
        return inside, self._outcome(NUMPY, (draws - mean) / scale, mean, None, np.log(scale))

    def _cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, scale = self._placed(NUMPY, *parameters)
        z = (y - location) / scale
        return special.ndtr(np.interp(z, self._quantiles, SCORES) if self.shape else z)

    def _outcome(self, xp: Namespace, z: Tensor, *parameters: Tensor) -> Tensor:
        location, scale = self._placed(xp, *parameters)
        y = location + scale * (xp.interp(z, SCORES, self._quantiles) if self.shape else z)
        y = y if self.lower == -np.inf else xp.clip(y, self.lower, self.upper)
        return xp.floor(y + 0.5) if self.whole else y

    def _placed(
        self, xp: Namespace, mean: Tensor, _: Tensor, log_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The location and scale at which noise, once cut off at the bounds, has this mean."""
        location, scale = mean, xp.exp(log_scale)
        for side, bound in ((1, self.lower), (-1, self.upper)):
            if np.isfinite(bound):
                room = side * (mean - bound) / scale
                shift = xp.interp(room, *self._shifts[side]) + xp.maximum(_NEAREST - room, 0)
                location = location + side * scale * shift
        return location, scale

    @cached_property
    def _quantiles(self) -> np.ndarray:
        """Strictly increasing, and with a mean of zero."""
        quantiles = np.array(self.shape or SCORES) + 1e-6 * SCORES
        return quantiles - np.interp(normal_quantiles(20_000), SCORES, quantiles).mean()

    @cached_property
    def _shifts(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each side, distances of the mean from the bound, and the shift that each needs."""
        tables = {}
        for side in (1, -1):
            noise = side * np.interp(normal_quantiles(2000), SCORES, self._quantiles)
            places = -side * self._quantiles[::-side]
            rooms = np.maximum(places[:, None] + noise, 0).mean(axis=1)
            used = np.r_[_NEAREST, rooms[rooms > _NEAREST]]
            tables[side] = used, np.minimum(np.interp(used, rooms, places - rooms), 0)
        return tables
