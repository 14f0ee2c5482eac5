"""The fit from start to end: encode, find the sets, blend the candidates, sample the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from bayes_transfer.data.tables.encoding import Encoding, informative
from bayes_transfer.data.tables.grouped import GroupedTable, Rows
from bayes_transfer.invariance import screening
from bayes_transfer.invariance.fitted import Arrays, Fitted
from bayes_transfer.invariance.hierarchy import COEFFICIENT_SCALE
from bayes_transfer.invariance.plan import make_plan
from bayes_transfer.invariance.predictive import Predictive
from bayes_transfer.invariance.verdict import find_sets, thin
from bayes_transfer.invariance.weighting import Design, Preparation, Weighted

MAX_TERMS = 500
MAX_COEFFICIENTS = 50_000
ROWS_KEPT = 5000


def analyse(
    table: GroupedTable,
    *,
    nonlinear: bool | str,
    rng: np.random.Generator,
    progressbar: bool,
    **options: Any,
) -> Fitted:
    """Fit a validated table. ``options`` go to `inference.fit.fit`."""
    design, kept, varied = prepare(table, nonlinear, progressbar)
    everything = np.ones(len(design.owner), bool)
    sampled = design.weigh(everything)
    full = design.extend(sampled, everything)
    plan = make_plan(design, full, find_sets(design, sampled, rng))

    preparation, degrees = design.preparation, plan.weighted.pilot.degrees
    centre, scale = preparation.centre, preparation.scale
    names = np.array(preparation.encoding.names(design.table.schema))
    coords = {"term": names[plan.modelled], "environment": np.array(table.groups)}
    idata = plan.varying.sample(coords, centre, scale, rng, progressbar=progressbar, **options)

    level = np.r_[centre, np.zeros(len(names))]
    fits, (departures, chances) = level + scale * plan.fits, plan.alternatives
    rows = thin(plan.design.rows, ROWS_KEPT)
    rows = replace(rows, target=centre + scale * rows.target)
    predictive = Predictive.of(
        fits[-1],
        idata.children["posterior"].dataset,
        plan.modelled,
        degrees,
        (scale * departures, chances),
        rng,
    )
    if plan.anchor is not None:
        predictive = predictive.anchored(level + scale * plan.anchor, rows.values)
    if len(plan.weights) > 1 and not design.binary:
        predictive = predictive.calibrated(rows, fits[:-1])
    if not design.binary:
        predictive = predictive.covering(rows)
    own, own_error = _own_fits(full, preparation.encoding)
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
        predictive=predictive,
        held_out=fits[:-1],
        own=level + scale * own,
        own_error=scale * own_error,
        rows=rows,
    )
    described = (table.schema, table.groups, table.classes, plan.verdict, plan.finding.exact)
    return Fitted(*described, plan.weights, int(rng.integers(2**62)), arrays, idata)


def prepare(
    table: GroupedTable, nonlinear: bool | str, progressbar: bool = False
) -> tuple[Design, np.ndarray, np.ndarray]:
    """The design, the positions of the predictors in it, and a mask of those that vary."""
    sample = table.sample()
    if not informative(sample.target[:, None])[0]:
        raise ValueError("The target has the same value in every row, so there is nothing to fit.")
    if not (varied := informative(sample.values)).any():
        raise ValueError("Every predictor is constant or empty. Pass at least one that varies.")
    kept = np.flatnonzero(varied)
    candidates = replace(sample, values=sample.values[:, kept])
    kept = kept[screening.screen(candidates, table.schema.select(kept), bool(table.classes))]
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
    return Design(table, sample, preparation, progressbar), kept, varied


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


def _own_fits(full: Weighted, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    """Each environment's coefficients by itself, under a vague prior, and their standard errors."""
    pilot = full.pilot
    gram = full.moments.gram * (1 - 2 / (pilot.degrees + 3)) / pilot.scales[:, None, None] ** 2
    covariance = np.linalg.inv(gram[:, :-1, :-1] + np.eye(gram.shape[1] - 1) / COEFFICIENT_SCALE**2)
    contrasts = np.eye(covariance.shape[1])
    contrasts[1:, 1:] = encoding.contrasts()
    variances = np.einsum("eij,ij->ei", contrasts @ covariance, contrasts)
    return np.matvec(covariance, gram[:, :-1, -1]) @ contrasts, np.sqrt(np.maximum(variances, 0))


def _check_size(encoding: Encoding, table: GroupedTable) -> None:
    terms, groups = len(encoding.owner), len(table.groups)
    if terms > MAX_TERMS or terms * groups > MAX_COEFFICIENTS:
        raise ValueError(
            f"The predictors make {terms:,} terms (one for each number, level and curve) in each "
            f"of {groups} environments; the limits are {MAX_TERMS} terms and {MAX_COEFFICIENTS:,} "
            "in all environments. Merge rare categories, or pass nonlinear=False."
        )
