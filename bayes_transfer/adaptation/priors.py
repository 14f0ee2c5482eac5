"""The prior: a mixture of the earlier fit's new site, the same recalibrated, and a vague part.

Each part is a `Regression` with one site. In those that borrow, the earlier posterior of the common
coefficients is a Gaussian with their correlations, and each spread between sites is log-normal.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri

from bayes_transfer.adaptation import again
from bayes_transfer.adaptation.rows import Local, is_in_another_unit
from bayes_transfer.regression.design.disclosure import rounded_distance
from bayes_transfer.regression.design.terms import FAR, MEAN
from bayes_transfer.regression.members import Member, flat_draws
from bayes_transfer.regression.model import builder, specification
from bayes_transfer.regression.model.families import Family
from bayes_transfer.regression.model.families.additive import bounds
from bayes_transfer.regression.model.hierarchy import ALL_SLOPES, LEVEL, NONE, Hierarchy
from bayes_transfer.regression.model.specification import NEW_SITE, Regression
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.selection.family import PLAINER

SITE, RECALIBRATED, VAGUE = "local", "earlier sites, recalibrated", "vague"
# The prior standard deviation of the factor on all slopes of a recalibrated site.
_GAIN = 0.4


class Part(NamedTuple):
    """A part of the prior, with its prior probability."""

    name: str
    weight: float
    regression: Regression


def parts(earlier: Fitted[object], local: Local, vague: float) -> list[Part]:
    """Targets that are all equal would leave no noise, so they are not allowed to inform it."""
    found, target = _parts(earlier, local, vague), local.rows.labelled.target
    if len(target) == 1 or np.ptp(target):
        return found
    return [part._replace(regression=_with_known_noise(part.regression)) for part in found]


def _with_known_noise(regression: Regression) -> Regression:
    hierarchy = regression.hierarchy
    others = np.ones(len(hierarchy.mean))
    others[regression.n_linear : regression.first_shape] = 0.01
    narrowed = {name: getattr(hierarchy, name) * others for name in ("deviation", "loadings")}
    return replace(regression, hierarchy=replace(hierarchy, **narrowed))


def _parts(earlier: Fitted[object], local: Local, vague: float) -> list[Part]:
    """An adapted fit's members go on as they are, with their weights."""
    if earlier.adapted:
        return [Part(m.name, m.weight, _carried(earlier, m, local)) for m in earlier.members]
    # Pooled members hold that no slope differs between sites, which local rows could not overrule.
    first, *others = earlier.members
    others = [m for m in others if m.weight and (m.regression.hierarchy.predictor != LEVEL).any()]
    weights = [1 - sum(member.weight for member in others), *(m.weight for m in others)]
    found = [
        Part(f"earlier sites: {m.name}", weight * (1 - vague) ** 2, _carried(earlier, m, local))
        for m, weight in zip([first, *others], weights, strict=True)
    ]
    whole = [part for part in found if part.regression.width == found[0].regression.width]
    recalibrated = _recalibrated(max(whole, key=lambda part: part.weight).regression)
    found.append(Part(RECALIBRATED, vague * (1 - vague), recalibrated))
    return [*(p for p in found if p.weight > 1e-9), Part(VAGUE, vague, _vague(earlier, local))]


def _carried(earlier: Fitted, member: Member, local: Local) -> Regression:
    """The member's posterior for a new site, or for an adapted fit's own, on the local design."""
    before, terms = member.regression, local.design.terms
    kept = np.flatnonzero(before.kinds >= FAR)
    added = np.arange((earlier.design.terms.block >= FAR).sum(), len(terms.block))
    columns = np.r_[before.columns[kept], added]
    draws = flat_draws(member.idata["posterior"].to_dataset())
    index = np.r_[before.noise_index[kept], 0 * added]
    regression = replace(before, columns=columns, kinds=terms.block[columns].clip(max=0))
    regression = replace(regression, noise_index=index, groups=int(local.rows.group.max()) + 1)
    regression = replace(regression, family=_widened(before.family, local))
    if "group_spread" in draws:
        logs = np.log(draws["group_spread"])
        regression = replace(regression, known_groups=np.array([logs.mean(), logs.std() + 0.01]))

    carry, doubt = _carrier(earlier, before, local, len(columns))
    if earlier.adapted:
        coefficients = member.coefficients(draws)[0]
    else:
        common = builder.site_coefficients(before, member.centring, draws, earlier.new_site)[0]
        still = np.zeros((1, 1, len(before.hierarchy.component)))
        coefficients = before.hierarchy.by_site(common, still, [-1])[0]
    carried = coefficients @ carry
    covariance = np.atleast_2d(np.cov(carried, rowvar=False))

    # What the earlier fit cannot know: new levels, and a predictor that is in another unit.
    scale = np.r_[before.family.scale, np.ones(before.outputs - 1)]
    unknown = np.r_[np.zeros(len(kept)), np.ones(len(added))]
    straight = columns[1 : before.n_straight] - 1
    unknown[1 : before.n_straight] = local.converted[terms.kept[terms.encoding.source[straight]]]
    unknown[0] = unknown[: before.n_straight].any()
    variance = np.outer(scale**2, unknown + 1e-12)
    of_means = coefficients[:, : before.n_linear].reshape(len(carried), before.outputs, -1)
    variance[:, 0] += (of_means[..., before.kinds == MEAN] ** 2).mean(axis=0) @ doubt
    variance = np.r_[variance.ravel(), np.full(len(covariance) - variance.size, 1e-12)]
    if member.name in (RECALIBRATED, VAGUE) and before.family.noisy:
        # A noise that `parts` held fixed is no better known than so many rows could make it.
        noise, least = regression.n_linear, 1 / (1 + 2 * earlier.findings.rows[1])
        variance[noise] += max(least - covariance[noise, noise], 0)

    # Too few draws for so many coefficients would leave some directions with no variance.
    ridge = max(1 - len(carried) / (4 * len(variance)), 1e-9)
    gaussian = Hierarchy.correlated(carried.mean(axis=0), covariance + np.diag(variance), ridge)
    regression, prior = replace(regression, hierarchy=gaussian), before.hierarchy
    if not earlier.adapted:
        return replace(regression, hierarchy=_with_spreads(regression, prior, draws, carry))
    if local.converted.any():  # The prior was for another unit.
        return regression
    prior = again.extended(prior, carry, variance)
    carried += np.sqrt(variance) * np.random.default_rng(0).normal(size=carried.shape)
    rows = again.likelihood(prior, gaussian, carried, prior.drawn_logs(draws))
    return replace(regression, hierarchy=prior, earlier_rows=rows)


def _carrier(
    earlier: Fitted[object], before: Regression, local: Local, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix from the earlier coefficients to the local ones, and the variances of the means.

    The terms that are a site's means are constant there, so they join its intercept. Each mean is
    shrunk to the earlier sites' by as much as its sampling error exceeds their spread.
    """
    terms, moments = earlier.design.terms, local.design.joint.moments
    kept, own = np.flatnonzero(before.kinds >= FAR), np.eye(before.width, width)
    own[len(kept) :], doubt = 0, np.zeros(0)
    # A single row's far value says nothing of another site, and must not reach its file.
    own[np.isin(before.columns, terms.rare_levels)] = 0
    if MEAN in before.kinds:
        which, between = terms.means.columns, terms.means.spread**2
        centre, total = moments[1, 0, which], moments[1, which, which]
        predictors = terms.kept[terms.encoding.owner[which - 1]]
        rows = (~np.isnan(local.rows.values[:, predictors])).sum(axis=0)
        within = np.maximum(total - centre**2 - between, total / 20)
        learnt = rows * between / (rows * between + within)
        learnt *= (moments[0, 0, which] != centre) & ~local.converted[predictors]
        own[before.kinds == MEAN, 0] = centre + learnt * (moments[0, 0, which] - centre)
        doubt = between * (1 - learnt)
    rest = len(before.hierarchy.mean) - before.n_linear
    return block_diag(*[own] * before.outputs, np.eye(rest)), doubt


def _with_spreads(
    regression: Regression, before: Hierarchy, draws: dict[str, np.ndarray], carry: np.ndarray
) -> Hierarchy:
    """Add the ways in which the earlier sites differed, and the site's own distance from them."""
    hierarchy, loadings = regression.hierarchy, before.loadings[-1] @ carry
    used = np.flatnonzero(before.scaled_by[:, 0] != NONE)
    _, first, source = np.unique(
        before.scaled_by[used], axis=0, return_index=True, return_inverse=True
    )
    logs = before.drawn_logs(draws) @ before.incidence[1][used[first]].T
    # A spread's upper tail decides how far a site may lie, so the log-normal is fitted there.
    median, upper = np.quantile(logs, [0.5, 0.9], 0)
    prior = np.exp(median), np.maximum((upper - median) / ndtri(0.9), 0.01)
    hierarchy = hierarchy.with_variable("spread", prior, before.component[used[first]].tolist())
    hierarchy = replace(
        hierarchy,
        loadings=loadings[None, used],
        scaled_by=np.c_[source, np.full(len(used), NONE)],
        **{name: getattr(before, name)[used] for name in ("component", "predictor", "distant")},
    )
    if regression.family.noisy and "noise_spread" not in before.name:
        hierarchy = specification.with_prior(hierarchy, "noise_spread")
        hierarchy = specification.with_site_noise(
            hierarchy, _along(regression, [regression.n_linear])
        )
    return specification.with_prior(hierarchy, "departure", 1, [SITE, NEW_SITE])


def _recalibrated(regression: Regression) -> Regression:
    """Free the site's level and noise, and let its slopes be stronger or weaker all together."""
    hierarchy, family = regression.hierarchy, regression.family
    levels = _along(regression, regression.width * np.arange(regression.outputs))
    levels[:, 0] *= family.scale * (1 + (family.link == "logit"))
    gain = _GAIN * hierarchy.mean * (np.arange(len(hierarchy.mean)) < regression.n_linear)
    gain[:: regression.width] = 0
    names = [f"(own level){f', {x}' * (regression.outputs > 1)}" for x in family.outputs]
    hierarchy = hierarchy.with_components(names, levels, LEVEL, distant=False)
    hierarchy = hierarchy.with_components(
        ["(own gain)"], gain[None, None], ALL_SLOPES, distant=False
    )
    if family.noisy:
        noise = _along(regression, [regression.n_linear])
        hierarchy = hierarchy.with_components(["(own noise)"], noise, LEVEL, distant=False)
    return replace(regression, hierarchy=hierarchy)


def _vague(earlier: Fitted[object], local: Local) -> Regression:
    """The default priors of a pooled regression. Counts may vary more than the earlier ones did."""
    before, terms, rows = earlier.members[0].regression, local.design.terms, local.rows.labelled
    family, share = _widened(before.family, local), before.unit / before.family.scale
    noisy = {plain: kind for kind, plain in PLAINER.items()}.get(type(family), type(family))
    family = noisy(**{field.name: getattr(family, field.name) for field in fields(family)})
    unlike = is_in_another_unit(rows.target, family.centre, family.scale)
    if family.link == "identity" and unlike and np.ptp(rows.target):
        family = family.of(rows.target, rows.exposure)
    columns, residual = (
        np.arange(len(terms.block)),
        float(rounded_distance(share**0.5 * family.scale)),
    )
    unit = share * family.scale
    hierarchy = specification.common_prior(
        family, terms, local.schema, columns, residual, unit, True
    )
    groups, kinds = int(rows.group.max()) + 1, terms.block.clip(max=0)
    return Regression(
        family, columns, terms.n_straight, hierarchy, unit, 0.0 * columns, groups, kinds, True
    )


def _widened(family: Family, local: Local) -> Family:
    """Drop the bounds that the earlier targets suggested and the local ones break."""
    rows = local.rows.labelled
    if family.link == "log":
        highest = np.log(2) * np.ceil(np.log2((rows.target / rows.exposure).max() + 1e-300))
        return replace(family, ceiling=max(family.ceiling, float(highest)))
    lower, upper = bounds(rows.target)
    family = replace(family, lower=min(family.lower, lower), upper=max(family.upper, upper))
    censored = family.censored and np.isfinite(family.lower)
    return replace(family, censored=censored, whole=family.whole and not (rows.target % 1).any())


def _along(regression: Regression, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """The loadings of components that each move one coefficient."""
    return np.eye(len(regression.hierarchy.mean))[None, places]
