"""The fit from start to end: encode, find the sets, blend the candidates, sample the model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from bayes_transfer.data.encoding import Encoding, informative
from bayes_transfer.data.grouped import GroupedTable, Rows
from bayes_transfer.invariance import screening
from bayes_transfer.invariance.fitted import Arrays, Fitted
from bayes_transfer.invariance.gaussian import slope_conflict
from bayes_transfer.invariance.predictive import Predictive
from bayes_transfer.invariance.stacking import stack
from bayes_transfer.invariance.varying import Varying
from bayes_transfer.invariance.verdict import Finding, find_sets, fits_of, thin
from bayes_transfer.invariance.weighting import Design, Preparation, Weighted

MAX_TERMS = 500
MAX_COEFFICIENTS = 50_000
ROWS_KEPT = 5000
# An exact set predicts alone if this many rows put it to the test, or if sharing the slopes of all
# predictors would add this share to the error. Otherwise it may have passed by luck.
_TESTING_ROWS = 400
_SLOPE_CONFLICT = 0.1
# An approximate set drifts no more than this, and its held-out deviance is this close to the blend's.
MAX_DRIFT = 0.15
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


def analyse(
    table: GroupedTable, nonlinear: bool | str, rng: np.random.Generator, **options: Any
) -> Fitted:
    """Fit a validated table. ``options`` go to `inference.fit.fit`."""
    design, kept, varied = prepare(table, nonlinear)
    everything = np.ones(len(design.owner), bool)
    sampled = design.weigh(everything)
    full = design.extend(sampled, everything)
    plan = make_plan(design, full, find_sets(design, sampled, rng))

    preparation, degrees = design.preparation, plan.weighted.pilot.degrees
    centre, scale = preparation.centre, preparation.scale
    names = np.array(preparation.encoding.names(design.table.schema))
    coords = {"term": names[plan.modelled], "environment": np.array(table.groups)}
    idata = plan.varying.sample(coords, centre, scale, rng, **options)

    level = np.r_[centre, np.zeros(len(names))]
    fits, (departures, chances) = level + scale * plan.fits, plan.alternatives
    rows = thin(plan.design.rows, ROWS_KEPT)
    own, own_error = _own_fits(full)
    arrays = Arrays(
        kept=kept,
        varied=varied,
        encoding=preparation.encoding,
        sets=plan.finding.posterior,
        check=plan.finding.check,
        counts=table.counts.sum(axis=0),
        modelled=plan.modelled,
        centre=centre,
        scale=scale,
        unit=scale * plan.varying.unit,
        degrees=degrees,
        predictive=Predictive.of(
            fits[-1], idata["posterior"], plan.modelled, degrees, (scale * departures, chances), rng
        ),
        held_out=fits[:-1],
        own=level + scale * own,
        own_error=scale * own_error,
        rows=replace(rows, target=centre + scale * rows.target),
    )
    described = (table.schema, table.groups, table.classes, plan.verdict, plan.finding.exact)
    return Fitted(*described, plan.weights, int(rng.integers(2**62)), arrays, idata)


def prepare(table: GroupedTable, nonlinear: bool | str) -> tuple[Design, np.ndarray, np.ndarray]:
    """The design, the positions of the predictors in it, and a mask of those that vary."""
    sample = table.sample()
    if not informative(sample.target[:, None])[0]:
        raise ValueError("The target has the same value in every row, so there is nothing to fit.")
    if not (varied := informative(sample.values)).any():
        raise ValueError("Every predictor is constant or empty. Pass at least one that varies.")
    kept = np.flatnonzero(varied)
    candidates = replace(sample, values=sample.values[:, kept])
    kept = kept[screening.screen(candidates, table.schema.select(kept))]
    table, sample = table.select(kept.tolist()), replace(sample, values=sample.values[:, kept])

    centre, scale = (0.0, 1.0) if table.classes else _location_and_scale(sample.target)
    encoding = Encoding.learn(sample.values, table.schema)
    _check_size(encoding, table)
    if nonlinear == "auto":
        straight = Design(
            table, sample, Preparation(encoding.with_gaps(sample.values), centre, scale)
        )
        encoding = encoding.with_curves(sample.values, _bent(straight))
    elif nonlinear:
        encoding = encoding.with_curves(sample.values)
    _check_size(encoding, table)
    preparation = Preparation(encoding.with_gaps(sample.values), centre, scale)
    return Design(table, sample, preparation), kept, varied


def make_plan(design: Design, full: Weighted, finding: Finding) -> Plan:
    """Predict from the invariant sets if they are firmly established, and otherwise from a blend."""
    owner, counts = design.owner, full.moments.count
    straight = np.arange(len(owner)) < len(design.preparation.encoding.source)
    penalty = np.where(straight, _PENALTY["straight"], _PENALTY["curve"])
    members, chances = finding.posterior.leading(finding.fits.sets_averaged)
    by_set = np.array([finding.fits.fit(chosen[owner], penalty) for chosen in members])
    invariant, best = np.tensordot(chances, by_set, 1), members[0][owner]
    # The empty set holding is no finding, unless there is nothing to predict from.
    useful = best.any() or finding.posterior.roles[:, 2].max() < 0.5

    tested = (len(counts) - 1) * np.median(finding.weighted.moments.count) >= _TESTING_ROWS
    if finding.exact and (tested or slope_conflict(full.moments) > _SLOPE_CONFLICT):
        weighted = finding.design.extend(finding.design.weigh(best), best)
        return Plan(
            "invariant" if useful else "none",
            finding,
            {"invariant": 1.0},
            invariant,
            (by_set[:, -1] - invariant[-1], chances),
            finding.design,
            weighted,
            best,
            Varying.of(weighted.moments.select(best), weighted.pilot),
        )

    fits, varying = fits_of(design, full), Varying.of(full.moments, full.pilot)
    candidates = {
        "invariant": (invariant, 0.3),
        "varying": (varying.fits, 1.0),
        "pooled": (fits.fit(straight, penalty), 1.5 if straight.all() else 1.0),
    }
    if not straight.all():
        candidates["pooled with curves"] = (fits.fit(np.ones_like(straight), penalty), 1.0)
    each, prior = map(np.array, zip(*candidates.values(), strict=True))
    weights = stack(lambda blends: fits.deviance(each[:, :-1], blends), prior, counts)
    alone, blended = fits.deviance(each[:, :-1], np.array([np.eye(len(each))[0], weights]))
    close = finding.check.drift <= MAX_DRIFT and np.mean(alone - blended) <= _MAX_REGRET
    verdict = "invariant" if finding.exact else "approximate" if close else "none"
    return Plan(
        verdict if useful else "none",
        finding,
        dict(zip(candidates, weights.tolist(), strict=True)),
        np.tensordot(weights, each, 1),
        (np.zeros((1, len(owner) + 1)), np.ones(1)),
        design,
        full,
        np.ones_like(straight),
        varying,
    )


def _bent(straight: Design) -> list[int]:
    values, rows = straight.sample.values, straight.rows
    encoding = straight.preparation.encoding.with_curves(values)
    if not encoding.curves:
        return []
    pilot = straight.weigh(np.ones(len(straight.owner), bool)).pilot
    curves = np.nan_to_num(encoding.terms(values)[:, len(straight.owner) :])
    pilot = replace(pilot, coefficients=np.pad(pilot.coefficients, [(0, 0), (0, curves.shape[1])]))
    moments = pilot.moments(Rows(np.c_[rows.values, curves], rows.target, rows.group)).settled()
    evened = replace(moments, gram=moments.gram / pilot.scales[:, None, None] ** 2)
    return screening.bent(evened, encoding)


def _location_and_scale(target: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation, with wild values pulled in."""
    middle, reach = np.median(target), 10 * stats.iqr(target, rng=(5, 95))
    tamed = np.clip(target, middle - reach, middle + reach) if reach else target
    return float(tamed.mean()), float(tamed.std())


def _own_fits(full: Weighted) -> tuple[np.ndarray, np.ndarray]:
    """The pilot's coefficients and their standard errors."""
    gram, pilot = full.moments.gram[:, :-1, :-1], full.pilot
    inverse = np.linalg.inv(gram + pilot.pull(gram.shape[1]))
    variances = np.einsum("eij,eji->ei", inverse @ gram, inverse) / (1 - 2 / (pilot.degrees + 3))
    return pilot.coefficients, pilot.scales[:, None] * np.sqrt(np.maximum(variances, 0))


def _check_size(encoding: Encoding, table: GroupedTable) -> None:
    terms, groups = len(encoding.owner), len(table.groups)
    if terms > MAX_TERMS or terms * groups > MAX_COEFFICIENTS:
        raise ValueError(
            f"The predictors make {terms:,} terms (one for each number, level and curve) in each "
            f"of {groups} environments; the limits are {MAX_TERMS} terms and {MAX_COEFFICIENTS:,} "
            "in all environments. Merge rare categories, or pass nonlinear=False."
        )
