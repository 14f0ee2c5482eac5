"""Decide what to predict with: the invariant sets alone, or a blend."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayes_transfer.invariance.stacking import stack
from bayes_transfer.invariance.varying import Varying
from bayes_transfer.invariance.verdict import MAX_DRIFT, Finding, fits_of
from bayes_transfer.invariance.weighting import Design, Weighted

# An exact set predicts alone once the median environment has this many rows. With fewer, it may
# have passed by luck.
_FIRM_ROWS = 250
# The Dirichlet prior of the blend. An exact set leads it if three environments clearly agree on it,
# or if the slopes that the other candidates share are in conflict.
_PRIOR = {"invariant": 0.2, "varying": 1.0, "pooled": 1.5, "pooled with curves": 1.0}
_PRIOR_IF_LED = {"invariant": 5.0, "varying": 0.1, "pooled": 2.0, "pooled with curves": 0.5}
_CLEAR_ROWS = 60
_CLEAR_P_VALUE = 0.02
# An approximate set's deviance in left-out environments is at most this much above the blend's.
_MAX_REGRET = 0.15
# Ridge penalties, in rows.
_PENALTY = {"straight": 1e-3, "curve": 5.0}


@dataclass(frozen=True)
class Plan:
    """All of a fit but the sampling, on the standardised scale.

    Attributes
    ----------
    fits : the predictor, fitted without each environment in turn and then to all
    anchor : the invariant sets' coefficients, if they lead a blend
    alternatives : as in `Predictive.of`
    design, weighted, modelled, varying : the model's rows, their weights, its terms, and itself
    """

    verdict: str
    finding: Finding
    weights: dict[str, float]
    fits: np.ndarray
    anchor: np.ndarray | None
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
    rows = np.median(full.moments.count)
    led = finding.exact and rows >= _FIRM_ROWS and not finding.hollow
    if not led:
        fits, varying = fits_of(design, full), Varying.of(full.moments, full.pilot)
        candidates |= {"varying": varying.fits, "pooled": fits.fit(straight, penalty)}
        if not straight.all():
            candidates["pooled with curves"] = fits.fit(np.ones_like(straight), penalty)
        tested = len(full.moments.count) > 2 and rows >= _CLEAR_ROWS
        clear = tested and finding.check.p_value > _CLEAR_P_VALUE
        led = finding.exact and (finding.conflict or clear) and not finding.hollow
        prior = np.array([(_PRIOR_IF_LED if led else _PRIOR)[name] for name in candidates])
        deviance = partial(fits.deviance, np.array([*candidates.values()])[:, :-1])
        weights = stack(deviance, prior, full.moments.count)
        if not finding.exact:
            alone, blended = deviance(np.array([np.eye(len(weights))[0], weights]))
            close = finding.check.drift <= MAX_DRIFT and np.mean(alone - blended) <= _MAX_REGRET
            verdict = "approximate" if close else "none"
    # That the empty set holds is no finding, unless there is nothing to predict from.
    if not members[0].any() and posterior.rejects_some:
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
        candidates["invariant"][-1] if led and len(weights) > 1 else None,
        (weights[0] * (by_set[:, -1] - candidates["invariant"][-1]), chances),
        design,
        weighted,
        modelled,
        varying,
    )
