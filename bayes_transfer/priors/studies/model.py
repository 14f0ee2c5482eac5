"""The hierarchical model of the studies' estimates or counts, and its default priors' scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.inference.changes import Priors, replace_distribution
from bayes_transfer.inference.deferred import pm, pt

PRIOR_NAMES = ("mean", "spread")
PAIR = ("element", "other_element")
# One study has no scatter, so this many of its standard errors stand in for it.
LONE_SCATTER = 5
# The prior of the mean is this many times as wide as the scatter of the estimates.
_MEAN_WIDTH = 100
# The quadrature's nodes, and the number of spreads that they reach on either side of the mean.
_NODES, _REACH = np.linspace(-1, 1, 48), 7
_LOG_LIMIT = 300


@dataclass(frozen=True)
class Counts:
    """Each study's ``events``, in ``totals`` of patients if ``binomial`` and otherwise of exposure.

    A study's value is its log odds, or its log rate.
    """

    events: np.ndarray
    totals: np.ndarray
    binomial: bool

    @property
    def data(self) -> dict[str, np.ndarray]:
        """The arrays that `build_model` takes."""
        return {"events": self.events, "n" if self.binomial else "exposure": self.totals}

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The means and the variances of `alone`. They give scales, and are no likelihood."""
        shape, rest = self.events + 0.5, self.totals - self.events + 0.5
        mean, variance = special.digamma(shape), special.polygamma(1, shape)
        if self.binomial:
            return mean - special.digamma(rest), variance + special.polygamma(1, rest)
        return mean - np.log(self.totals), variance

    def alone(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """Each study's value, given its own count and Jeffreys' prior, as (draw, study)."""
        size, rest = (draws, len(self.events)), self.totals - self.events + 0.5
        below = rng.gamma(rest, size=size) if self.binomial else self.totals
        return np.log(rng.gamma(self.events + 0.5, size=size) / below)

    def information(self) -> float:
        """An average study's observed Fisher information, with at least half an event in all."""
        each = self.events * (1 - self.binomial * self.events / self.totals)
        return max(each.sum(), 0.5) / len(each)

    def predict(self, study: int, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The events of a study of that one's size, for each of these true values."""
        if self.binomial:
            return rng.binomial(int(self.totals[study]), special.expit(values))
        # NumPy refuses a mean whose draws would overflow an integer.
        return rng.poisson(np.exp(np.minimum(values + np.log(self.totals[study]), 40)))


def model_data(estimates: np.ndarray, covariances: np.ndarray) -> dict[str, np.ndarray]:
    """The arrays that `build_model` takes, for estimates (study, element) and their covariances.

    ``unit @ unit.T`` is a typical study's covariance, enlarged to the scatter of the estimates or
    to the mean of their covariances, whichever is larger. The priors are the same for any such
    root. Chains move best with the one whose columns are the scatter's axes, the longest last.
    """
    count, width = estimates.shape
    scale = np.sqrt(covariances.diagonal(0, 1, 2).min(axis=0))
    scaled = covariances / np.outer(scale, scale)
    precisions = np.linalg.inv(scaled)
    root = np.linalg.cholesky(precisions.mean(axis=0))
    white = (estimates - estimates.mean(axis=0)) / scale @ root
    squares, axes = np.linalg.eigh(white.T @ white)
    within = np.trace(root.T @ scaled.mean(axis=0) @ root) / width
    size = np.sqrt(max(squares.mean() / (count - 1), within)) if count > 1 else LONE_SCATTER
    weighted = np.matvec(precisions, estimates / scale).sum(axis=0)
    return {
        "estimates": estimates,
        "covariances": covariances,
        "centre": scale * np.linalg.solve(precisions.sum(axis=0), weighted),
        "unit": size * scale[:, None] * np.linalg.solve(root.T, axes),
        "geometry": np.concatenate([[count, size**-2.0], np.maximum(squares, 0) / size**2]),
    }


def build_model(
    estimates: np.ndarray,
    covariances: np.ndarray,
    centre: np.ndarray,
    unit: np.ndarray,
    geometry: np.ndarray | None = None,
    *,
    priors: Priors | None = None,
    coords: Mapping[str, Sequence] | None = None,
    **counts: np.ndarray,
) -> pm.Model:
    """The model of the estimates, with each study's true values integrated out::

        mean        ~ Normal(centre, 100^2 U)                 U = unit @ unit.T
        scale       ~ HalfNormal(1)
        between     ~ InverseWishart(elements, scale^2 U)
        estimate[s] ~ Normal(mean, covariances[s] + between)

    ``spread`` and ``correlation`` are the standard deviations and correlations of ``between``. The
    spread of any element, or of any weighted sum of elements, is half-Cauchy with the scale that
    ``U`` gives it. So no result depends on units, or on where predictors are centred. A prior on
    ``spread`` replaces those half-Cauchys, and leaves the prior of the correlations as it is.

    Given the `Counts.data`, the last line gives way to these::

        value[s]    ~ Normal(mean, spread^2)
        events[s]   ~ Binomial(n[s], logistic(value[s]))  or  Poisson(exposure[s] exp(value[s]))

    With ``geometry`` it is the form that is sampled, which has the same posterior without its
    funnels. That array holds the number of studies, and then, in the coordinates of ``unit``, a
    typical study's variance and the estimates' sums of squares.
    """
    priors, width = priors or {}, len(centre)
    labels = coords or {"study": range(len(estimates)), "element": range(width)}
    with pm.Model(coords={**labels, PAIR[1]: labels["element"]}, model=None) as model:
        if geometry is not None or not counts:
            estimates = pm.Data("estimates", estimates, dims=("study", "element"))
            covariances = pm.Data("covariances", covariances, dims=("study", *PAIR))
        counts = {name: pm.Data(name, values, dims="study") for name, values in counts.items()}
        centre, unit = pm.Data("centre", centre, dims="element"), pm.Data("unit", unit)
        geometry = None if geometry is None else pm.Data("geometry", geometry)
        if width == 1:
            between = pm.HalfCauchy("spread", pt.abs(unit[0]), dims="element")[:, None] ** 2
        else:
            between = _between(unit, geometry, width, own_spread="spread" in priors)
        if geometry is None or "mean" in priors:
            mean = pm.MvNormal("mean", centre, _MEAN_WIDTH**2 * unit @ unit.T, dims="element")
        else:
            root = pt.linalg.cholesky((geometry[1] * unit @ unit.T + between) / geometry[0])
            offset = root @ pm.Flat("white_mean", dims="element")
            mean = pm.Deterministic("mean", centre + offset, dims="element")
            white = pt.linalg.solve(unit, offset) / _MEAN_WIDTH
            pm.Potential("mean_prior", pt.log(root.diagonal()).sum() - (white**2).sum() / 2)
        total, dims = covariances + between, ("study", "element")
        if counts and geometry is None:
            _observe(mean[0], model["spread"][0], counts)
        elif counts:
            moments = estimates[:, 0, None], covariances[:, 0, 0, None]
            _integrate(mean[0], model["spread"][0], counts, *moments)
        elif width == 1:
            pm.Normal("estimate", mean, pt.sqrt(total[..., 0]), observed=estimates, dims=dims)
        else:
            pm.MvNormal("estimate", mean, total, observed=estimates, dims=dims)
    for name, prior in priors.items():
        model = replace_distribution(model, name, prior)
    return model


def _observe(
    mean: pt.TensorVariable, spread: pt.TensorVariable, counts: Mapping[str, pt.TensorVariable]
) -> None:
    """Each study's true value, and its count."""
    deviation = pm.Normal("deviation", dims="study")
    value = pm.Deterministic("value", mean + spread * deviation, dims="study")
    if "n" in counts:
        pm.Binomial("count", counts["n"], logit_p=value, observed=counts["events"], dims="study")
    else:
        expected = counts["exposure"] * pt.exp(value)
        pm.Poisson("count", expected, observed=counts["events"], dims="study")


def _integrate(
    mean: pt.TensorVariable,
    spread: pt.TensorVariable,
    counts: Mapping[str, pt.TensorVariable],
    estimates: pt.TensorVariable,
    variances: pt.TensorVariable,
) -> None:
    """`_observe`, with each study's deviation integrated out by the trapezoidal rule.

    The likelihood of no events is a plateau that ends in a cliff, on which chains diverge if the
    spread is large. So the nodes are dense where a normal approximation puts the deviation, and
    thin out along a hyperbolic sine until they cover its prior too.
    """
    total = variances + spread**2
    middle, width = (estimates - mean) * spread / total, pt.sqrt(variances / total)
    span = pt.arcsinh((_REACH + pt.abs(middle)) / width)
    growth = pt.exp(span * _NODES)
    deviation = middle + width * (growth - 1 / growth) / 2
    value = mean + spread * deviation
    if "n" in counts:
        cumulant = counts["n"][:, None] * pt.softplus(value)
    else:
        cumulant = counts["exposure"][:, None] * pt.exp(pt.minimum(value, _LOG_LIMIT))
    terms = counts["events"][:, None] * value - cumulant - deviation**2 / 2
    peak = terms.max(axis=1, keepdims=True)
    area = (width * span * (growth + 1 / growth) * pt.exp(terms - peak)).sum(axis=1)
    pm.Potential("count", pt.log(area).sum() + peak.sum())


def _between(
    unit: pt.TensorVariable, geometry: pt.TensorVariable | None, width: int, own_spread: bool
) -> pt.TensorVariable:
    """The covariance between studies, from Bartlett's triangular factor of a Wishart matrix."""
    scale = 1.0 if own_spread else pm.HalfNormal("scale")
    diagonal = pm.ChiSquared("wishart_diagonal", np.arange(width, 0, -1))
    rows, columns = np.tril_indices(width, -1)
    if geometry is None:
        below = pm.Normal("wishart_below", shape=len(rows))
    else:
        # Each is a regression of one axis on a longer one, with about this posterior precision.
        precision = 1 + geometry[2:][rows] / (scale**2 + geometry[1] * diagonal[columns])
        white = pm.Flat("white_below", shape=len(rows))
        below = pm.Deterministic("wishart_below", white / pt.sqrt(precision))
        pm.Potential("wishart_prior", -(pt.log(precision) + below**2).sum() / 2)
    bartlett = pt.diag(pt.sqrt(diagonal))[rows, columns].set(below)
    factor = pt.linalg.solve_triangular(bartlett, unit.T, lower=True)
    norms = pt.sqrt((factor**2).sum(axis=0))
    correlation = pm.Deterministic("correlation", (factor / norms).T @ (factor / norms), dims=PAIR)
    if own_spread:
        spread = pm.HalfCauchy("spread", pt.linalg.norm(unit, axis=1), dims="element")
    else:
        spread = pm.Deterministic("spread", scale * norms, dims="element")
    return correlation * pt.outer(spread, spread)
