"""Look for an exactly invariant set and, failing that, for an approximately invariant one."""

from dataclasses import dataclass, field, replace

import numpy as np

from bayes_transfer.inference.convergence import warn
from bayes_transfer.invariance.evidence import Check, SetFits, set_columns, set_fits, slope_conflict
from bayes_transfer.invariance.extrapolation import Extrapolation
from bayes_transfer.invariance.sets import MAX_DISAGREEMENT, SetPosterior, infer_sets
from bayes_transfer.regression.selection import screening
from bayes_transfer.regression.selection.family import may_weigh_sites
from bayes_transfer.regression.variational.approximation import Approximation, Problem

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
_WEAK, _COSTLY = 0.25, 3.0
_REFITS, _FEW = 3, 10


@dataclass(frozen=True)
class Findings:
    """What an invariant fit adds to the regression.

    Attributes
    ----------
    searched : the positions in the schema of the predictors that ``sets`` covers
    check : of the most probable set
    exact : whether ``sets`` is the posterior of exact invariance, and not of approximate
    extrapolation : how rows far from those of training are read, once `stack` has learnt it
    """

    searched: np.ndarray
    sets: SetPosterior
    check: Check
    exact: bool
    verdict: str
    extrapolation: Extrapolation | None = None


@dataclass
class Search:
    """The posterior over sets, and the regressions on single sets that were fitted for it.

    Attributes
    ----------
    conflict : whether the slopes on all predictors differ greatly between environments
    uninformative : whether the best set predicts poorly although they do not
    whole : the cross-products near the fit on all predictors, once `run` has made them
    """

    problem: Problem
    full: Approximation
    rng: np.random.Generator
    progressbar: bool
    conflict: bool = False
    uninformative: bool = False
    whole: SetFits = field(init=False)
    _fits: dict[bytes, Approximation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        problem, kept = self.problem, self.problem.design.terms.kept
        affordable = min(screening.MAX_KEPT, np.median(np.bincount(problem.rows.site)) / 2)
        self.searched = np.arange(len(kept))
        if len(kept) > max(affordable, _FEW):
            screened = screening.screen(problem.rows, problem.labels.schema, kept)
            self.searched = np.searchsorted(kept, screened)

    def fit(self, chosen: np.ndarray) -> Approximation:
        """The hierarchical regression on a set."""
        problem, terms = self.problem, self.problem.design.terms
        columns = terms.columns(np.isin(np.arange(len(terms.kept)), self.searched[chosen]))
        if chosen.sum() == len(terms.kept):
            return self.full
        if (key := chosen.tobytes()) not in self._fits:
            # An effect of the target explains its outliers away, so a set may have heavier tails.
            if not may_weigh_sites(fit := problem.fit(columns)):
                fit = replace(problem, weights="equal").fit(columns)
            self._fits[key] = fit
        return self._fits[key]

    def run(self) -> Findings:
        """Find the sets. The verdict is provisional, since the stack may overrule a set."""
        x, parents = set_columns(self.problem, self.full, self.searched)
        used, near = self._judged_rows(), self.full
        fits = whole = set_fits(near, x, parents, used)
        posterior = self._exact(fits)
        # The working response is closest to the truth near the set that it was made for.
        for _ in range(_REFITS):
            if (best := self.fit(posterior.members[0])) is near:
                break
            near, fits = best, set_fits(best, x, parents, used)
            posterior = self._exact(fits)
        exact = fits.check(posterior.members[0]).p_value >= LEVEL
        self.conflict = slope_conflict(whole.moments) > _CONFLICT

        def uninformative(sets: SetPosterior) -> bool:
            every = np.ones(len(self.searched), bool)
            none, some, least = map(whole.error, (~every, sets.members[0], every))
            weak = none - some < _WEAK * (none - least)
            costly = some > _COSTLY * least and whole.check(every).drift <= MAX_DRIFT
            return not self.conflict and sets.rejects_some and (weak or costly)

        if not exact or uninformative(posterior):
            tolerant = infer_sets(fits.evidence(TOLERANCE_ROWS), self.rng, self.progressbar)
            close = fits.check(tolerant.members[0]).drift <= MAX_DRIFT
            if not exact or (close and not uninformative(tolerant)):
                posterior, exact = tolerant, False
        if posterior.disagreement > MAX_DISAGREEMENT:
            warn(
                f"Two independent searches over sets differ by {posterior.disagreement:.2f} in a "
                f"predictor's probability (needed: at most {MAX_DISAGREEMENT}), so `inclusion_` is "
                "unreliable. Leave out some predictors, so that all sets can be enumerated."
            )
        self.uninformative, check = uninformative(posterior), fits.check(posterior.members[0])
        verdict = "invariant" if exact else "approximate" if check.drift <= MAX_DRIFT else "none"
        # That the empty set holds is no finding, unless there is nothing to predict from.
        if not posterior.members[0].any() and posterior.rejects_some:
            verdict = "none"
        searched, self.whole = self.problem.design.terms.kept[self.searched], whole
        return Findings(searched, posterior, check, bool(exact), verdict)

    def _exact(self, fits: SetFits) -> SetPosterior:
        """If the best set fails its check, the prior overlooked a difference: try a strict one."""
        posterior = infer_sets(fits.evidence(), self.rng, self.progressbar)
        if fits.check(posterior.members[0]).p_value >= LEVEL:
            return posterior
        return infer_sets(fits.evidence(strict=True), self.rng, self.progressbar)

    def _judged_rows(self) -> np.ndarray:
        """The complete ones, if all environments have enough: a filled gap breaks invariance."""
        rows, kept = self.problem.rows, self.problem.design.terms.kept[self.searched]
        complete = ~np.isnan(rows.values[:, kept]).any(axis=1)
        enough = np.minimum(0.8 * np.bincount(rows.site), max(30, 3 * self.full.regression.width))
        return complete | (np.bincount(rows.site, complete) < enough).any()
