"""Look for an exactly invariant set and, failing that, for an approximately invariant one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayes_transfer.data.tables.grouped import Rows, sample_ranks
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.invariance.gaussian import Check, LinearFits, pooled_error, slope_conflict
from bayes_transfer.invariance.logistic import LogisticFits
from bayes_transfer.invariance.search import MAX_DISAGREEMENT, search_sets
from bayes_transfer.invariance.sets import Evidence, SetPosterior, enumerate_sets
from bayes_transfer.invariance.weighting import Design, Weighted

type Fits = LinearFits | LogisticFits

# The most probable set is exactly invariant unless its check's p-value is below this.
LEVEL = 0.005
# Approximate invariance overlooks differences that this many rows per environment would not show.
TOLERANCE_ROWS = 100
# An approximately invariant set has at most this `Check.drift`.
MAX_DRIFT = 0.15
# Slopes conflict if sharing them all would add this share to the error.
_CONFLICT = 0.5
# A set may hold only because its noise hides the differences. Suspect that if it explains under
# this share of what all predictors do, or has this many times their error when they nearly hold.
_WEAK = 0.25
_COSTLY = 3.0
LOGISTIC_ROWS = 20_000
_REWEIGHTINGS = 3


@dataclass(frozen=True)
class Finding:
    """A posterior over sets, the check of its best one, and what both were computed from.

    ``conflict`` says if the slopes on all predictors differ greatly between environments, and
    ``hollow`` if the best set predicts poorly although they do not.
    """

    posterior: SetPosterior
    check: Check
    exact: bool
    conflict: bool
    hollow: bool
    design: Design
    fits: Fits


def find_sets(design: Design, full: Weighted, rng: np.random.Generator) -> Finding:
    """``full`` is the sample, weighted by a pilot fit on all terms."""
    everything = np.ones(len(design.owner), bool)
    if (complete := _complete_rows(design)) is not design:
        design, full = complete, complete.weigh(everything)
    weighted, terms = full, everything
    infer = partial(_infer, rng=rng, progressbar=design.progressbar)
    fits = fits_of(design, weighted)
    posterior = _exact_sets(fits, infer)
    # An effect of the target explains its outliers away, so the weights must come from the set's
    # own residuals.
    for _ in range(0 if design.binary else _REWEIGHTINGS):
        best = posterior.members[0][design.owner]
        if (best == terms).all():
            break
        before, weighted, terms = weighted, design.weigh(best), best
        if before.pilot.normal and weighted.pilot.normal:
            break
        fits = fits_of(design, weighted)
        posterior = _exact_sets(fits, infer)
    if not design.whole and not design.binary:
        weighted = design.extend(weighted, terms)
        fits = fits_of(design, weighted)
        posterior = _exact_sets(fits, infer)

    exact = _holds(fits, posterior)
    conflict = slope_conflict(full.moments) > _CONFLICT

    def hollow(sets: SetPosterior) -> bool:
        masks = (~everything, sets.members[0][design.owner], everything)
        none, some, every = (pooled_error(full.moments, mask) for mask in masks)
        weak = none - some < _WEAK * (none - every)
        costly = some > _COSTLY * every and fits.check(sets.members[0] | True).drift <= MAX_DRIFT
        return not conflict and sets.rejects_some and (weak or costly)

    if not exact or hollow(posterior):
        tolerant = infer(fits.evidence(TOLERANCE_ROWS))
        if not exact or (
            not hollow(tolerant) and fits.check(tolerant.members[0]).drift <= MAX_DRIFT
        ):
            posterior, exact = tolerant, False
    if posterior.disagreement > MAX_DISAGREEMENT:
        warnings.warn(
            f"Two independent searches over sets differ by {posterior.disagreement:.2f} in a "
            f"predictor's probability (needed: at most {MAX_DISAGREEMENT}), so `inclusion_` is "
            "unreliable. Leave out some predictors, so that all sets can be enumerated.",
            ConvergenceWarning,
            stacklevel=5,
        )
    check = fits.check(posterior.members[0])
    return Finding(posterior, check, exact, conflict, hollow(posterior), design, fits)


def fits_of(design: Design, weighted: Weighted) -> Fits:
    """The regressions that suit the target."""
    if not design.binary:
        # Student-t noise tells less about its scale than normal noise does.
        moments = weighted.moments.scaled(1 - 3 / (weighted.pilot.degrees + 3))
        return LinearFits(moments, weighted.trimmed, design.owner)
    rows = thin(design.rows, LOGISTIC_ROWS)
    return LogisticFits(
        rows.values,
        rows.target,
        rows.group,
        np.ones(len(rows.group)),
        design.owner,
        progressbar=design.progressbar,
    )


def thin(rows: Rows, limit: int) -> Rows:
    """At most ``limit`` of some rows that are sorted by group, keeping small groups whole."""
    sizes = np.bincount(rows.group)
    ranks = sample_ranks(sizes, limit)
    return rows[np.concatenate([s + r for s, r in zip(sizes.cumsum() - sizes, ranks, strict=True)])]


def _holds(fits: Fits, posterior: SetPosterior) -> bool:
    return fits.check(posterior.members[0]).p_value >= LEVEL


def _exact_sets(fits: Fits, infer: Callable[[Evidence], SetPosterior]) -> SetPosterior:
    """If the best set fails its check, the prior overlooked a real difference: try a strict one."""
    posterior = infer(fits.evidence())
    return posterior if _holds(fits, posterior) else infer(fits.evidence(strict=True))


def _infer(evidence: Evidence, rng: np.random.Generator, progressbar: bool) -> SetPosterior:
    if evidence.enumerable:
        return enumerate_sets(evidence)
    return search_sets(evidence, rng, progressbar)


def _complete_rows(design: Design) -> Design:
    """The rows without gaps, if every environment has enough: a filled gap can break invariance."""
    sample = design.sample
    complete = ~np.isnan(sample.values).any(axis=1)
    enough = np.minimum(0.8 * np.bincount(sample.group), max(30, 3 * len(design.owner)))
    if complete.all() or (np.bincount(sample.group, complete) < enough).any():
        return design
    preparation = replace(design.preparation, complete_only=True)
    return Design(design.table, sample, preparation, design.progressbar)
