"""Update each part of the prior with the local rows, and weigh the parts by their evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayes_transfer.adaptation import priors
from bayes_transfer.adaptation.priors import SITE, VAGUE
from bayes_transfer.adaptation.rows import Local
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.options import Options
from bayes_transfer.multitask.checks import Checks
from bayes_transfer.regression.design.terms import NOT_ESTIMABLE
from bayes_transfer.regression.members import Member, Sampler, flat_draws
from bayes_transfer.regression.model.specification import ADAPTED, Labels, Regression
from bayes_transfer.regression.preparation import Facts, mean_outcome, name_strange
from bayes_transfer.regression.results import effects
from bayes_transfer.regression.results.effects import Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.variational.approximation import Approximation, Problem, approximate
from bayes_transfer.regression.variational.check import log_evidence

# The note on an effect that the local rows say nothing of.
BORROWED = "borrowed"
# A part with less weight than the first is dropped. Under the second it needs no check, and under
# the third no chains.
_NEGLIGIBLE, _SLIGHT, _MINOR = 1e-5, 0.02, 0.25
# The summary names a slope that lies this many standard deviations from its prior.
_UNLIKE = 3.0


@dataclass(frozen=True)
class Findings:
    """What an adapted fit adds to the regression.

    Attributes
    ----------
    sites : how many the earlier fit had
    rows : the earlier sites' labelled rows, and this site's in all adaptations so far
    borrowed : how many more local rows the vague part would need to be as precise as the mixture
    notes : the `Effects.note` of each straight term
    converted : a mask of the predictors that seem to be in another unit
    unlike : a mask of the straight terms whose slopes have left the earlier sites'
    """

    sites: int
    rows: np.ndarray
    borrowed: float
    notes: np.ndarray
    converted: np.ndarray
    unlike: np.ndarray
    checks: Checks


def adapt(
    earlier: Fitted,
    notes: np.ndarray,
    local: Local,
    vague: float,
    screen: bool,
    options: Options,
    rng: np.random.Generator,
) -> Fitted[Findings]:
    """``notes`` are those on the earlier fit's effects."""
    design, rows = local.design, local.rows.labelled
    parts, fits = priors.parts(earlier, local, vague), []
    for name, _, regression in parts:
        start = np.tile(regression.hierarchy.mean, (2, 1))
        fit = approximate(regression, design.batch(rows, regression.columns), start)
        fits.append(fit.shaped() if name == VAGUE and not earlier.adapted else fit)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        logs = np.log([part.weight for part in parts]) + [log_evidence(fit, rng) for fit in fits]
    weights = softmax(logs)
    kept = [i for i, part in enumerate(parts) if weights[i] > _NEGLIGIBLE or part.name == VAGUE]
    kept.sort(key=lambda i: (-fits[i].regression.width, -weights[i]))
    fits, weights = [fits[i] for i in kept], weights[kept] / weights[kept].sum()

    labels = Labels(local.schema, [SITE], ADAPTED, earlier.classes)
    members: list[Member] = []
    problem = Problem(earlier.family, design, labels, rows, "sites", 0, "sites")
    for i, weight, fit in zip(kept, weights.tolist(), fits, strict=True):
        slight = members and weight < _SLIGHT and options.inference in ("auto", "variational")
        own = replace(options, inference="laplace") if slight else options
        minor = bool(members) and weight < _MINOR
        sampler = Sampler(problem, own, Changes(), rng, first=not members, minor=minor)
        members.append(sampler.member(parts[i].name, weight, fit))

    x = design.terms.design(rows.values)[:, : design.terms.n_straight]
    silent = ~(np.fmax.reduce(x) > np.fmin.reduce(x))[1:]
    usual = np.isnan(x).mean(axis=0)[1:] <= 0.5
    if before := earlier.findings if earlier.adapted else None:
        silent, notes = silent & (notes == BORROWED), np.where(notes == BORROWED, "", notes)
    moments = _moments(members, len(usual) + 1)
    whole = [part for part in parts if part.regression.width == fits[0].regression.width]
    findings = Findings(
        before.sites if before else earlier.new_site,
        np.add(before.rows if before else [earlier.facts.counts[:, 0].sum(), 0], [0, len(rows)]),
        _borrowed(moments, fits[0], design.joint.moments[0], np.r_[True, ~silent & usual]),
        np.where(silent & (notes == ""), BORROWED, notes),
        local.converted | (before.converted if before else False),
        _unlike(moments, max(whole, key=lambda part: part.weight).regression)
        | (before.unlike if before else False),
        Checks.of(fits, weights),
    )
    strange = name_strange(fits[0]) if screen else []
    counts = np.array([[len(rows), len(local.rows) - len(rows)]])
    facts = Facts(
        counts,
        (~np.isnan(local.rows.values)).mean(axis=0)[None],
        earlier.facts.varied,
        mean_outcome(rows, counts[:, 0], len(earlier.classes or ())),
        local.far,
        len(strange),
        np.zeros(1, bool),
    )
    seed, suspects = int(rng.integers(2**62)), local.suspects + strange
    named, exposed = earlier.named, earlier.exposed
    return Fitted(labels, named, exposed, design, facts, members, findings, seed, rows, suspects)


class _Moments(NamedTuple):
    """Of the site's intercept and straight slopes in each linear predictor.

    The first two are the mixture's, and the last is the covariance under the vague part alone.
    """

    mean: np.ndarray
    covariance: np.ndarray
    alone: np.ndarray


def _moments(members: list[Member], size: int) -> _Moments:
    means, covariances = [], {}
    for member in members:
        own = member.regression
        drawn = member.coefficients(flat_draws(member.idata["posterior"].to_dataset()))[0]
        drawn = drawn[:, : own.n_linear].reshape(len(drawn), own.outputs, -1).swapaxes(0, 1)
        drawn = drawn @ (own.columns[:, None] == np.arange(size))
        means.append(drawn.mean(axis=1, keepdims=True))
        covariances[member.name] = (drawn - means[-1]).mT @ (drawn - means[-1]) / drawn.shape[1]
    weights = [member.weight for member in members]
    apart = means - (mean := np.tensordot(weights, means, 1))
    mixture = np.tensordot(weights, [*covariances.values()] + apart.mT @ apart, 1)
    return _Moments(mean[:, 0], mixture, covariances[VAGUE])


def _borrowed(found: _Moments, fit: Approximation, rows: np.ndarray, varied: np.ndarray) -> float:
    """The rows that the mixture is worth, less those that its vague part is worth.

    With p coefficients and n rows, a plain regression's predictions have on average p / n times
    the variance of one row. This solves that for n, given the ``rows``' second moments.
    """
    outputs, size = found.mean.shape
    rows = rows[:size, :size]
    # The rows cannot tell a term that has not ``varied``, or is mostly missing, from the level.
    rows = np.where(np.outer(varied, varied), rows, np.outer(rows[0], rows[0]))
    information = fit.expansion.information.diagonal(0, 1, 2).mean(axis=0)[:outputs, None, None]
    with np.errstate(divide="ignore", invalid="ignore"):  # A MAP estimate has no variance.
        worth = [varied.sum() * outputs / np.vdot(information * rows, x) for x in found[1:]]
        return float(np.maximum(worth[0] - worth[1], 0))


def _unlike(found: _Moments, prior: Regression) -> np.ndarray:
    """Compare the slopes with their ``prior``, at its median spreads."""
    hierarchy, (outputs, size) = prior.hierarchy, found.mean.shape
    deviation, scale = hierarchy.scales(np.log(hierarchy.median))
    variance = deviation**2 + scale[0] ** 2 @ hierarchy.loadings[0] ** 2
    places = prior.width * np.arange(outputs)[:, None] + np.arange(size)
    variance = variance[places] + found.covariance.diagonal(0, 1, 2)
    return ((found.mean - hierarchy.mean[places]) ** 2 > _UNLIKE**2 * variance).any(axis=0)[1:]


def vague_weight(fitted: Fitted[Findings]) -> float:
    return fitted.weights[VAGUE]


def mixed_effects(fitted: Fitted[Findings]) -> Effects:
    """An effect that only the earlier sites could tell is not estimable if those are overruled."""
    notes = fitted.findings.notes
    if vague_weight(fitted) > 0.5:
        notes = np.where(notes == BORROWED, NOT_ESTIMABLE, notes)
    return replace(_mixed(fitted, effects.effects), note=notes)


def mixed_profiles(fitted: Fitted[Findings]) -> Profiles:
    return _mixed(fitted, effects.profiles)


def _mixed[T: (Effects, Profiles)](fitted: Fitted[Findings], draw: Callable[[Fitted], T]) -> T:
    """The draws of the members with all predictors, each with a share that follows its weight."""
    first, width = draw(replace(fitted, members=fitted.members[:1])), len(fitted.design.terms.block)
    members = [member for member in fitted.members if member.regression.width == width]
    weights = np.array([member.weight for member in members]) + 1e-300
    count, mixed = first.average.shape[-1], {k: x.copy() for k, x in vars(first).items()}
    ends = np.round(np.cumsum(weights / weights.sum()) * count).astype(int)
    order = np.random.default_rng(0).permutation(count)
    for member, own in zip(members[1:], np.split(order, ends[:-1])[1:], strict=True):
        other = draw(replace(fitted, members=[member])) if len(own) else first
        for name, values in vars(other).items():
            if values.ndim > 1:
                mixed[name][..., own] = values[..., own]
    return type(first)(**mixed)
