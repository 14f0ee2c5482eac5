"""What a family of outcomes provides. Its formulas serve NumPy and PyTensor alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt

_SHARED = """abs clip concatenate exp floor interp log log1p logaddexp maximum minimum sign sqrt
    stack tanh where"""
# The functions that formulas may use, under the names that `pytensor.tensor` gives them.
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in _SHARED.split()},
    eq=np.equal,
    sigmoid=special.expit,
    softplus=lambda x: -special.log_expit(-x),
    erfc=special.erfc,
    gammaln=special.gammaln,
)

LOG_ROOT = np.log(2 * np.pi) / 2

# An array in NumPy, PyTensor or JAX, and the module with the functions for it.
type Tensor = np.ndarray | pt.TensorVariable
type Namespace = SimpleNamespace | ModuleType
# The entries on and above the diagonal of a Fisher information matrix, where they are not zero.
type Information = dict[tuple[int, int], Tensor]


class Local(NamedTuple):
    """All that fixes one row's distribution, as arrays that broadcast together.

    Attributes
    ----------
    linear : each linear predictor
    variance : what the row's missing values, and an unknown group, add to the variance of each
    shapes : the family's `Shape` parameters, on their unconstrained scales
    xp : `NUMPY` or `pytensor.tensor`
    log_relative : what is added to ``log_noise`` in predictions, but not in the likelihood
    """

    linear: list[Tensor]
    variance: list[Tensor]
    log_noise: Tensor
    shapes: list[Tensor]
    exposure: Tensor
    xp: Namespace = NUMPY
    log_relative: Tensor = None


class Shape(NamedTuple):
    """A parameter that all sites share. Its ``link`` has the prior Normal(centre, width)."""

    name: str
    link: str
    centre: float
    width: float


@dataclass(frozen=True)
class Family:
    """A subclass turns a `Local` into its distribution's `parameters`, which the rest take.

    Attributes
    ----------
    centre, scale : of the target on the scale of the link. They set the coefficients' priors.
    lower, upper : the bounds at which an identity link is censored
    censored : whether any training target lies at one of them
    ceiling : the logarithm above which a log link goes on as a straight line
    classes : how many a classifier has, or 0
    shape, whole : the quantiles of the normal family's noise, and whether its outcomes are counts
    """

    centre: float = 0.0
    scale: float = 1.0
    lower: float = -np.inf
    upper: float = np.inf
    censored: bool = False
    ceiling: float = np.inf
    classes: int = 0
    shape: tuple[float, ...] = ()
    whole: bool = False

    name: ClassVar[str]
    title: ClassVar[str]
    support: ClassVar[str]
    link: ClassVar[str]
    # The name of the exponential of a difference on the scale of the link, if it has one.
    ratio: ClassVar[str | None] = None
    noisy: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    trials: ClassVar[bool] = False
    # Whether it estimates a mean rightly under noise of any shape, which it may then not describe.
    quasi: ClassVar[bool] = False

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        """Which targets lie in its support."""
        return np.isfinite(y)

    @classmethod
    def of(cls, y: np.ndarray, exposure: np.ndarray, classes: int = 0) -> Self:
        """The family with the constants that suit a target."""
        family = cls(classes=classes)
        linked = family.linked(y, exposure)[:, 0]
        centre, scale = float(np.nanmean(linked)), float(np.nanstd(linked))
        if cls.link != "log":
            return replace(family, centre=centre, scale=scale if cls.noisy and scale else 1.0)
        ceiling = np.log(2) * np.ceil(np.log2((y / exposure).max()))
        return replace(family, centre=centre, scale=min(scale, 1) or 1.0, ceiling=float(ceiling))

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the linear predictors."""
        return ["mean"]

    @property
    def shapes(self) -> Sequence[Shape]:
        return []

    @property
    def counts(self) -> bool:
        """Whether its outcomes are whole numbers."""
        return self.discrete or self.whole

    @property
    def continuous(self) -> bool:
        """Whether no value has a probability of its own."""
        return not (self.discrete or self.censored)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        """Which further rows of the target that it was made for have a density."""
        return self.accepts(y)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Rough values of the linear predictors (row x output) to start from; NaN if unknown."""
        return y[:, None]

    def first_noise(self, residual: float) -> float:
        """A first guess at the noise, given the deviation of `linked` about a regression."""
        if self.link != "logit":
            return residual
        return residual * float(np.sqrt(special.expit(self.centre) * special.expit(-self.centre)))

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def mean(self, local: Local) -> Tensor:
        """The expected target. A classifier's has a last axis of classes."""
        raise NotImplementedError

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        """The only statement of the likelihood, which serves NumPy and PyTensor."""
        raise NotImplementedError

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        """The Fisher information of one row about the `parameters`."""
        raise NotImplementedError

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        """Targets, given parameters that all have one shape."""
        raise NotImplementedError

    def simulated(self, *parameters: Tensor) -> Tensor:
        """`draw` in PyMC."""
        raise NotImplementedError

    def distribution(self, *parameters: Tensor) -> Tensor:
        """The family in PyMC, made with ``.dist``."""
        return pm.CustomDist.dist(
            *parameters,
            dist=lambda *given: self.simulated(*given[:-1]),
            logp=self.log_density,
            class_name=type(self).__name__,
        )

    def below(self, y: Tensor, *parameters: Tensor) -> Tensor:
        """The probability of a target that is strictly smaller."""
        if self.discrete:
            return np.where(y > 0, self.cdf(np.maximum(y - 1, 0), *parameters), 0)
        least = 0 if self.link == "log" else self.lower
        return np.where(y > least, self.cdf(y, *parameters), 0)

    def log_mean(self, local: Local) -> Tensor:
        """The log of the mean. Above the largest rate in training, the mean grows linearly.

        An exponential would give a new site an infinite mean, since its spread is uncertain.
        """
        xp, linear = local.xp, local.linear[0] + local.variance[0] / 2
        beyond = xp.maximum(linear - self.ceiling, 0)
        return xp.maximum(linear - beyond, -300) + xp.log1p(beyond) + xp.log(local.exposure)


def namespace(*values: Tensor) -> Namespace:
    """`NUMPY`, or `pytensor.tensor` if any of these is symbolic."""
    return pt if any(hasattr(value, "owner") for value in values) else NUMPY


def log_beta(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    return xp.gammaln(a) + xp.gammaln(b) - xp.gammaln(a + b)


def attenuated(local: Local, output: int = 0) -> Tensor:
    """The log odds, with the row's variance integrated out by the probit approximation."""
    return local.linear[output] / local.xp.sqrt(1 + 0.346 * local.variance[output])


def squared_variation(local: Local) -> Tensor:
    """The squared coefficient of variation of a multiplier with the row's noise and variance."""
    xp = local.xp
    return (1 + xp.exp(2 * local.log_noise)) * xp.exp(xp.minimum(local.variance[0], 20)) - 1 + 1e-6


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The draws of one row are stratified, which steadies the ends of its interval."""
    return rng.permutation(normal_quantiles(*shape)) if len(shape) == 1 else rng.normal(size=shape)


@cache
def normal_quantiles(count: int) -> np.ndarray:
    return special.ndtri((np.arange(count) + 0.5) / count)
