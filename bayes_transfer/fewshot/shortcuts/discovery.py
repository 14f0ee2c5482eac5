"""Decide which of the traits and drifts are shortcuts, and how far to discount each."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import group_means, within
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.shortcuts import evidence
from bayes_transfer.fewshot.shortcuts.adjustment import Adjustment
from bayes_transfer.fewshot.shortcuts.evidence import Styles
from bayes_transfer.fewshot.shortcuts.search import CLEAR, Candidates, find_drifts, find_traits
from bayes_transfer.runtime.notices import warn

MAX_SHORTCUTS = 32
# With fewer examples than this, beyond one per class, no trait can be told from chance.
_LEAST_EXAMPLES = 12
# Keeping a shortcut costs more than dropping an innocent trait, so one is discounted in part from
# the first of these probabilities, and in full from the second.
_DOUBTFUL, _LIKELY = 0.2, 0.5
# Some exceptions to a faint trait go unseen, so its effect is underestimated. Up to this share more
# is then subtracted, which evens the accuracy on images that go with it and against it.
_OVERSHOOT = 0.35
_NOTHING_LEFT = (
    "All that tells the classes apart seems to change between the environments. Nothing would be "
    "left without it, so it is kept, and predictions may fail in a new environment. See "
    "check_labels(), and label more examples that go against any shortcut."
)


@dataclass(frozen=True)
class Shortcuts:
    """What a fit with environments found.

    Attributes
    ----------
    environment : (example,), positions among the sorted names
    presence : (example, shortcut), from 0 to 1
    probability : (shortcut,), that a trait is a shortcut; NaN for a drift, which passed a test
    """

    environment: np.ndarray
    presence: np.ndarray
    probability: np.ndarray


def discount_shortcuts(
    X: np.ndarray, plain: Support, environment: np.ndarray, filters: np.ndarray | None
) -> tuple[Shortcuts, Support, np.ndarray]:
    """The shortcuts, the support without them, and each class's effective number of examples."""
    labels, rows = plain.labels, plain.embedding(X)
    adjustment = Adjustment.for_environments(labels, environment)
    support = adjustment.support(X, plain)
    presence, probability = rows[:, :0], np.zeros(0)

    even = _without(adjustment, rows, labels)
    if styles := Styles.find(rows, even, labels, environment):
        even -= styles.expected_interaction
    if environment.any() and _searchable(even, rows, labels):
        cues = even[:, :0] if filters is None else even @ filters
        traits, chances = _likely_traits(even, labels, environment, cues, styles)
        overshoot = 1 + _OVERSHOOT * np.clip(0.4 + 3 * (CLEAR - traits.gain), 0, 1)
        share = np.minimum(chances / _LIKELY, 1)
        if len(chances):
            whole = adjustment.plus(traits.presence, overshoot).support(X, plain)
            # If labels have errors, the trait may be the true class; then little skill is left.
            if _skill(whole) > (0.3 if chances.max() > 0.9 else 0.5) * _skill(support):
                adjustment = adjustment.plus(traits.presence, overshoot * share)
                support = whole if share.min() == 1 else adjustment.support(X, plain)
                presence, probability = traits.presence, chances
            elif share.max() == 1:
                warn(_NOTHING_LEFT)

        # A drift is an interaction of class and environment, which styles would explain already.
        drifts, reliability = rows[:, :0], np.zeros(0)
        if styles is None:
            even = _without(adjustment, rows, labels)
            drifts, reliability = find_drifts(even, labels, environment)
        if len(reliability):
            drifts, reliability = drifts[:, :MAX_SHORTCUTS], reliability[:MAX_SHORTCUTS]
            drifts = drifts / within(drifts, labels).std(axis=0)
            further = adjustment.plus(drifts, 1 / np.maximum(reliability, 0.5))
            whole = further.support(X, plain)
            if _skill(whole) <= max(_chance(support), 0.25 * _skill(support)):
                warn(_NOTHING_LEFT)
            else:
                adjustment, support = further, whole
                presence = np.c_[presence, special.expit(drifts)]
                probability = np.r_[probability, np.full(len(reliability), np.nan)]
    shots = adjustment.effective_shots(labels)
    return Shortcuts(environment, presence, probability), support, shots


def _without(adjustment: Adjustment, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The rows with the whole of each covariate's effect removed."""
    whole = np.ones(len(adjustment.between))
    return replace(adjustment, between=whole, inside=whole).apply(rows, labels)


def _searchable(even: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> bool:
    varied = within(even, labels).var(axis=0).sum() > 1e-12 * rows.var(axis=0).sum()
    return bool(varied and len(labels) - labels.max() > _LEAST_EXAMPLES)


def _likely_traits(
    rows: np.ndarray,
    labels: np.ndarray,
    environment: np.ndarray,
    cues: np.ndarray,
    styles: Styles | None,
) -> tuple[Candidates, np.ndarray]:
    """The likeliest candidates, passing over any that those before it mostly explain."""
    found = find_traits(rows, labels, cues)
    exceptions = within(found.presence, labels)
    dispersion = styles.dispersion_beside(found.presence) if styles else 1.0
    instability = evidence.instability(found.presence, labels, environment, dispersion)
    signs = evidence.signs(rows, labels, cues, found, instability)
    probability = evidence.shortcut_probability(signs, instability, styles is not None)
    # A candidate that mostly follows the environment is only how some classes look to one camera.
    cells = within(found.presence, labels * (environment.max() + 1) + environment)
    probability *= cells.var(axis=0) > 0.5 * exceptions.var(axis=0)
    # Gram-Schmidt leaves what is new in each candidate: in which rows have it, and in its effect.
    patterns, effects = unit_rows(exceptions.T), unit_rows(exceptions.T @ rows)
    kept: list[int] = []
    for j in np.argsort(-probability, kind="stable"):
        new = patterns[j] @ patterns[j] > 0.6 and effects[j] @ effects[j] > 0.35
        if new and probability[j] > (_LIKELY if kept else _DOUBTFUL):
            kept.append(j)
            for vectors in (patterns, effects):
                direction = unit_rows(vectors[j])
                vectors -= np.outer(vectors @ direction, direction)
    kept = kept[:MAX_SHORTCUTS]
    return Candidates(found.presence[:, kept], found.gain[kept]), probability[kept]


def _skill(support: Support) -> float:
    """Balanced held-out accuracy, less that of guessing."""
    hits = support.scores.argmax(axis=1) == support.labels
    return group_means(hits[:, None] * 1.0, support.labels).mean() - 1 / support.scores.shape[1]


def _chance(support: Support) -> float:
    """Two standard deviations of a guesser's `_skill`."""
    counts = np.bincount(support.labels)
    return 2 * np.sqrt((len(counts) - 1) * np.sum(1 / counts)) / len(counts) ** 2
