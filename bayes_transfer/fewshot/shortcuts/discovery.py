"""Decide which of the traits and drifts are shortcuts, and how far to discount each."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from bayes_transfer.fewshot.shortcuts import evidence
from bayes_transfer.fewshot.shortcuts.adjustment import Adjustment
from bayes_transfer.fewshot.shortcuts.drift import find_drifts
from bayes_transfer.fewshot.shortcuts.scatter import group_means, within
from bayes_transfer.fewshot.shortcuts.search import find_traits
from bayes_transfer.fewshot.support import Support

MAX_SHORTCUTS = 32
# Beyond one per class. With fewer examples than this, no trait can be told from chance.
_LEAST_EXAMPLES = 12
# Keeping a shortcut costs more than dropping an innocent trait, so one is discounted in part from
# the first of these probabilities, and in full from the second.
_DOUBTFUL, _LIKELY = 0.15, 0.5
# Of few exceptions, some go unseen. Up to this much more of a shortcut is then taken off, which
# evens the accuracy with and against it.
_OVERSHOOT = 0.25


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

    def discount(covariates: np.ndarray, strength: np.ndarray, least_skill: float) -> bool:
        """Adjust for these too, unless nothing would be left."""
        nonlocal adjustment, support
        further = adjustment.plus(covariates, strength)
        steadier = further.support(X, plain)
        if _skill(steadier) <= least_skill:
            warnings.warn(
                "All that tells the classes apart seems to change between the environments. "
                "Nothing would be left without it, so it is kept, and predictions may fail in a "
                "new environment. Label more examples that go against any shortcut.",
                stacklevel=5,
            )
            return False
        adjustment, support = further, steadier
        return True

    even = _without(adjustment, rows, labels)
    if environment.any() and _searchable(even, rows, labels):
        cues = even[:, :0] if filters is None else even @ filters
        traits, chances = _likely_traits(even, labels, environment, cues)
        overshoot = 1 + _OVERSHOOT / (1 + np.square(within(traits, labels)).sum(axis=0) / 50)
        strength = overshoot * np.minimum(chances / _LIKELY, 1)
        if len(chances) and discount(traits, strength, 0.2 * _skill(support)):
            presence, probability = traits, chances

        drifts, reliability = find_drifts(_without(adjustment, rows, labels), labels, environment)
        drifts, reliability = drifts[:, :MAX_SHORTCUTS], reliability[:MAX_SHORTCUTS]
        drifts = drifts / within(drifts, labels).std(axis=0)
        least_skill = max(_chance(support), 0.25 * _skill(support))
        if len(reliability) and discount(drifts, 1 / np.maximum(reliability, 0.5), least_skill):
            presence = np.c_[presence, special.expit(drifts)]
            probability = np.r_[probability, np.full(len(reliability), np.nan)]
    shots = adjustment.effective_shots(labels)
    return Shortcuts(environment, presence, probability), support, shots


def _without(adjustment: Adjustment, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    whole = np.ones(len(adjustment.between))
    return replace(adjustment, between=whole, inside=whole).apply(rows, labels)


def _searchable(even: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> bool:
    varied = within(even, labels).var(axis=0).sum() > 1e-12 * rows.var(axis=0).sum()
    return bool(varied and len(labels) - labels.max() > _LEAST_EXAMPLES)


def _likely_traits(
    rows: np.ndarray, labels: np.ndarray, environment: np.ndarray, cues: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest candidates, passing over any that those before it mostly explain."""
    found = find_traits(rows, labels, cues)
    instability = evidence.instability(found.presence, labels, environment)
    signs = evidence.signs(rows, labels, cues, found, instability)
    probability = evidence.shortcut_probability(signs, instability)
    exceptions = within(found.presence, labels)
    left, kept = exceptions.copy(), []
    for j in np.argsort(-probability, kind="stable"):
        square = left[:, j] @ left[:, j]
        fresh = square / (exceptions[:, j] @ exceptions[:, j])
        if probability[j] > (_LIKELY if kept else _DOUBTFUL) and fresh > 0.6:
            kept.append(j)
            left -= np.outer(left[:, j], left[:, j] @ left / square)
    kept = kept[:MAX_SHORTCUTS]
    return found.presence[:, kept], probability[kept]


def _skill(support: Support) -> float:
    """Balanced held-out accuracy, less that of guessing."""
    hits = support.scores.argmax(axis=1) == support.labels
    return group_means(hits[:, None] * 1.0, support.labels).mean() - 1 / support.scores.shape[1]


def _chance(support: Support) -> float:
    """Two standard deviations of a guesser's `_skill`."""
    counts = np.bincount(support.labels)
    return 2 * np.sqrt((len(counts) - 1) * np.sum(1 / counts)) / len(counts) ** 2
