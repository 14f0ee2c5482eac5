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
# Some exceptions go unseen. This much more evens the accuracy with and against a shortcut.
_OVERSHOOT = 1.2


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
    presence, probability = rows[:, :0], np.zeros(0)
    drifts, reliability = presence, probability

    even = _without(adjustment, rows, labels)
    if environment.any() and _searchable(even, rows, labels):
        cues = even[:, :0] if filters is None else even @ filters
        presence, probability = _likely_traits(even, labels, environment, cues)
        adjustment = adjustment.plus(presence, _OVERSHOOT * np.minimum(probability / _LIKELY, 1))
        drifts, reliability = find_drifts(_without(adjustment, rows, labels), labels, environment)
    support = adjustment.support(X, plain)

    if len(reliability):
        drifts = drifts[:, :MAX_SHORTCUTS] / within(drifts, labels).std(axis=0)[:MAX_SHORTCUTS]
        further = adjustment.plus(drifts, 1 / np.maximum(reliability[:MAX_SHORTCUTS], 0.5))
        steadier = further.support(X, plain)
        if _skill(steadier) > max(_chance(steadier), 0.25 * _skill(support)):
            adjustment, support = further, steadier
            presence = np.c_[presence, special.expit(drifts)]
            probability = np.r_[probability, np.full(drifts.shape[1], np.nan)]
        else:
            warnings.warn(
                "All that tells the classes apart changes between the environments, so nothing "
                "would be left without it, and it is kept. Predictions may fail in a new "
                "environment. Check that the labels mean the same in each.",
                stacklevel=4,
            )
    if len(probability) and _skill(support) <= _chance(support):
        warnings.warn(
            "Without the shortcuts, held-out examples are classified no better than by chance. "
            "Label more examples, above all those that go against a shortcut; see `shortcuts_`.",
            stacklevel=4,
        )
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
