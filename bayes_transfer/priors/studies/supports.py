"""The values that a variable can take, and the unconstrained scale on which studies are pooled."""

from __future__ import annotations

import re
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pt

type Values = np.ndarray | pt.TensorVariable

# Beyond these, a logistic function rounds to 1 and the square of an exponential overflows.
_LOGIT_LIMIT, _LOG_LIMIT = 30, 300
# Draws overturn a wider support if they are this much more probable, in nats, under a narrower one.
_DECISIVE = 10


@dataclass(frozen=True)
class Support:
    """Values between two bounds. A ``joint`` one also ties the elements along the last axis."""

    lower: float = -np.inf
    upper: float = np.inf
    joint: str | None = None

    def __str__(self) -> str:
        names = {support: name for name, support in SUPPORTS.items()}
        return names.get(self, f"({self.lower:g}, {self.upper:g})")

    @property
    def drops_one(self) -> bool:
        """Whether the last element follows from the others, and so has no unconstrained value."""
        return self.joint in ("simplex", "zero_sum")

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Whether each draw along the first axis lies inside."""
        inside = (self.lower < values) & (values < self.upper)
        if self.joint and (values.ndim < 2 or values.shape[-1] < 2):
            return np.zeros(len(values), bool)
        if self.joint == "ordered":
            inside[..., 1:] &= np.diff(values) > 0
        elif self.joint:
            gap = values.sum(axis=-1, keepdims=True) - (self.joint == "simplex")
            inside &= np.abs(gap) <= 1e-5 * np.abs(values).max()
        return inside.reshape(len(values), -1).all(axis=1)

    def unconstrain(self, values: np.ndarray) -> np.ndarray:
        """Logs, log odds, centred log ratios, or a first value and the logs of the gaps."""
        if self.joint == "simplex":
            values = np.log(values) - np.log(values).mean(axis=-1, keepdims=True)
        if self.drops_one:
            return values[..., :-1]
        if self.joint:
            first = Support(self.lower).unconstrain(values[..., :1])
            return np.concatenate([first, np.log(np.diff(values))], axis=-1)
        if self == REAL:
            return values
        above = np.log(values - self.lower) if np.isfinite(self.lower) else 0 * values
        return above - (np.log(self.upper - values) if np.isfinite(self.upper) else 0)

    def constrain(self, free: Values) -> Values:
        """The inverse of `unconstrain`, for numbers and for a model's variables."""
        xp = np if isinstance(free, np.ndarray) else pt
        if self.drops_one:
            whole = xp.concatenate([free, -free.sum(axis=-1, keepdims=True)], axis=-1)
            if self.joint == "zero_sum":
                return whole
            odds = xp.exp(xp.maximum(whole - whole.max(axis=-1, keepdims=True), -_LOGIT_LIMIT))
            return odds / odds.sum(axis=-1, keepdims=True)
        if self.joint:
            steps = Support(self.lower).constrain(free[..., :1]), POSITIVE.constrain(free[..., 1:])
            return xp.cumsum(xp.concatenate(steps, axis=-1), axis=-1)
        if self == REAL:
            return free
        if np.isfinite(width := self.upper - self.lower):
            return self.lower + width / (1 + xp.exp(-xp.clip(free, -_LOGIT_LIMIT, _LOGIT_LIMIT)))
        free = xp.clip(free, -_LOG_LIMIT, _LOG_LIMIT)
        return self.lower + xp.exp(free) if np.isfinite(self.lower) else self.upper - xp.exp(-free)

    def log_slope(self, values: np.ndarray) -> np.ndarray:
        """The log diagonal of the Jacobian of `unconstrain`, unless that drops an element."""
        if self.joint:
            first = Support(self.lower).log_slope(values[..., :1])
            return np.concatenate([first, -np.log(np.diff(values))], axis=-1)
        if self == REAL:
            return np.zeros_like(values)
        return np.log(1 / (values - self.lower) + 1 / (self.upper - values))


REAL, POSITIVE, UNIT = Support(), Support(0.0), Support(0.0, 1.0)
SUPPORTS = {
    "real": REAL,
    "positive": POSITIVE,
    "unit": UNIT,
    "ordered": Support(joint="ordered"),
    "positive_ordered": Support(0.0, joint="ordered"),
    "simplex": Support(0.0, 1.0, "simplex"),
    "zero_sum": Support(joint="zero_sum"),
}
# By the name of the transform that PyMC samples it with.
TRANSFORMS = {
    "none": REAL,
    "log": POSITIVE,
    "log_exp_m1": POSITIVE,
    "logodds": UNIT,
    "ordered": SUPPORTS["ordered"],
    "positive_ordered": SUPPORTS["positive_ordered"],
    "simplex": SUPPORTS["simplex"],
    "zerosum": SUPPORTS["zero_sum"],
}
_CUSTOMARY = {
    REAL: "intercept slope slopes beta betas coef coefs coefficient coefficients effect effects "
    "b log logit diff difference",
    POSITIVE: "sigma sigmas sd std stdev noise scale variance precision dispersion",
    UNIT: "p prob probability proportion prevalence",
}


def read_support(name: str, given: object) -> Support:
    """What the user stated: a name of `SUPPORTS`, or two bounds of which None is no bound."""
    if isinstance(given, str) and given in SUPPORTS:
        return SUPPORTS[given]
    if isinstance(given, tuple | list) and len(given) == 2:
        ends = [end if x is None else x for x, end in zip(given, (-np.inf, np.inf), strict=True)]
        if all(isinstance(x, Real) for x in ends) and ends[0] < ends[1]:
            return Support(float(ends[0]), float(ends[1]))
    raise ValueError(
        f"The support of {name!r} must be one of {list(SUPPORTS)}, or (lower, upper) with the "
        f"lower bound first; got {given!r}."
    )


def guess_support(name: str, studies: list[np.ndarray]) -> tuple[Support, bool]:
    """The support of a variable that no fit records, and whether that is in doubt.

    That all draws are positive shows nothing by itself, since a clear slope's are too. A bound is
    taken from a customary name, or else only where the shape of the draws demands it.
    """
    every = np.concatenate(studies)
    possible = [support for support in SUPPORTS.values() if support.holds(every).all()]
    if possible[-1].drops_one or possible == [REAL]:
        return possible[-1], False
    words = set(re.findall("[a-z]+", name.rpartition("::")[2].lower()))
    named = [support for support, names in _CUSTOMARY.items() if words & set(names.split())]
    if len(named) == 1 and named[0] in possible:
        return named[0], False
    best = REAL
    for support in possible[1:]:
        if sum(_evidence(support, best, draws) for draws in studies) > _DECISIVE:
            best = support
    return best, True


def _evidence(support: Support, other: Support, draws: np.ndarray) -> float:
    """The log likelihood ratio of Gaussians on the two scales. Draws that press against a bound
    may fit neither, so the other's Gaussian is also tried cut off at the bounds."""

    def log_likelihood(each: Support) -> float:
        free = each.unconstrain(draws).reshape(len(draws), -1)
        volume = np.linalg.slogdet(np.atleast_2d(np.cov(free, rowvar=False)))[1]
        return each.log_slope(draws).sum() - len(draws) * volume / 2

    free = other.unconstrain(draws)
    ends = np.array([support.lower, support.upper])
    with np.errstate(all="ignore"):
        lower, upper = (-np.inf, np.inf) if other.joint else other.unconstrain(ends)
        mean, sd = free.mean(axis=0), free.std(axis=0)
        inside = special.ndtr((upper - mean) / sd) - special.ndtr((lower - mean) / sd)
        ratio = log_likelihood(support) - log_likelihood(other)
    return float(np.fmax(ratio, -len(draws) * np.log(inside).sum()))
