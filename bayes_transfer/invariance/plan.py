"""Decide what to predict with: the invariant sets alone, or a blend."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayes_transfer.invariance.gaussian import share_explained, slope_conflict
from bayes_transfer.invariance.stacking import stack
from bayes_transfer.invariance.varying import Varying
from bayes_transfer.invariance.verdict import Finding, fits_of
from bayes_transfer.invariance.weighting import Design, Weighted

# An exact set predicts alone once the median environment has this many rows. With fewer, it may
# have passed by luck. One that explains under this share of what all predictors do may have passed
# because its noise hides the differences.
_FIRM_ROWS = 250
_HOLLOW = 0.25
# The Dirichlet prior of the blend. An exact set leads it if three environments clearly agree on it,
# or if sharing all slopes, as the other candidates do, would add `_SLOPE_CONFLICT` to the error.
_PRIOR = {"invariant": 0.2, "varying": 1.0, "pooled": 1.5, "pooled with curves": 1.0}
_PRIOR_IF_LED = {"invariant": 5.0, "varying": 0.1, "pooled": 2.0, "pooled with curves": 0.5}
_SLOPE_CONFLICT = 0.5
# An approximate set drifts no more than this, and its held-out deviance is this near the blend's.
_MAX_DRIFT = 0.15
_MAX_REGRET = 0.15
# Ridge penalties, in rows.
_PENALTY = {"straight": 1e-3, "curve": 5.0}


@dataclass(frozen=True)
class Plan:
    """All of a fit but the sampling, on the standardised scale.

    Attributes
    ----------
    fits : the predictor, fitted without each environment in turn and then to all
    alternatives : as in `Predictive.of`
    design, weighted, modelled, varying : the model's rows, their weights, its terms, and itself
    """

    verdict: str
    finding: Finding
    weights: dict[str, float]
    fits: np.ndarray
    alternatives: tuple[np.ndarray, np.ndarray]
    design: Design
    weighted: Weighted
    modelled: np.ndarray
    varying: Varying


def make_plan(design: Design, full: Weighted, finding: Finding) -> Plan:
    """``full`` is all of the table, weighted by a pilot fit on all terms."""
    owner, posterior = design.owner, finding.posterior
    straight = np.arange(len(owner)) < len(design.preparation.encoding.source)
    penalty = np.where(straight, _PENALTY["straight"], _PENALTY["curve"])
    members, chances = posterior.leading(finding.fits.sets_averaged)
    by_set = np.array([finding.fits.fit(chosen[owner], penalty) for chosen in members])
    candidates = {"invariant": np.tensordot(chances, by_set, 1)}
    weights, verdict = np.ones(1), "invariant"
    conflict = slope_conflict(full.moments) > _SLOPE_CONFLICT
    hollow = not conflict and share_explained(full.moments, members[0][owner]) < _HOLLOW
    led = finding.exact and np.median(full.moments.count) >= _FIRM_ROWS and not hollow
    if not led:
        fits, varying = fits_of(design, full), Varying.of(full.moments, full.pilot)
        candidates |= {"varying": varying.fits, "pooled": fits.fit(straight, penalty)}
        if not straight.all():
            candidates["pooled with curves"] = fits.fit(np.ones_like(straight), penalty)
        confirmed = len(full.moments.count) > 2 and finding.check.p_value > 0.05 and not hollow
        led = finding.exact and (conflict or confirmed)
        prior = np.array([(_PRIOR_IF_LED if led else _PRIOR)[name] for name in candidates])
        deviance = partial(fits.deviance, np.array([*candidates.values()])[:, :-1])
        weights = stack(deviance, prior, full.moments.count)
        if not finding.exact:
            alone, blended = deviance(np.array([np.eye(len(weights))[0], weights]))
            close = finding.check.drift <= _MAX_DRIFT and np.mean(alone - blended) <= _MAX_REGRET
            verdict = "approximate" if close else "none"
    # That the empty set holds is no finding, unless there is nothing to predict from.
    if not members[0].any() and posterior.roles[:, 2].max() > 0.5:
        verdict = "none"

    modelled, weighted = np.ones_like(straight), full
    if led:
        design, modelled = finding.design, members[0][owner]
        weighted = design.extend(design.weigh(modelled), modelled)
        varying = Varying.of(weighted.moments.select(modelled), weighted.pilot)
    return Plan(
        verdict,
        finding,
        dict(zip(candidates, weights.tolist(), strict=True)),
        np.tensordot(weights, [*candidates.values()], 1),
        (weights[0] * (by_set[:, -1] - candidates["invariant"][-1]), chances),
        design,
        weighted,
        modelled,
        varying,
    )
