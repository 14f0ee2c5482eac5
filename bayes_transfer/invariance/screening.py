"""Which predictors go on to the search over sets, and which of them need a curve."""

from __future__ import annotations

import numpy as np
from scipy import stats

from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.data.tables.encoding import Encoding
from bayes_transfer.data.tables.grouped import Rows
from bayes_transfer.data.tables.moments import Moments

MAX_KEPT = 40
_FEW = 10
# Logistic evidence costs a fit for each set, and irrelevant predictors blur it.
_UNSCREENED_BINARY = 15
# The family-wise error rate of each step of screening.
_LEVEL = 0.03
_PASSES = 8


def screen(sample: Rows, schema: Schema, binary: bool) -> np.ndarray:
    """The positions of the predictors to keep: all, unless they are many for the rows.

    Within environments, forward selection finds those that matter together. An effect of the
    target can hide its causes from that, so selection is repeated without each pass's first pick,
    and predictors that matter by themselves are kept too.
    """
    rows, count = sample.values.shape
    affordable = min(
        _UNSCREENED_BINARY if binary else MAX_KEPT, np.median(np.bincount(sample.group)) / 2
    )
    if count <= max(affordable, _FEW):
        return np.arange(count)
    encoding = Encoding.learn(sample.values, schema)
    terms = np.nan_to_num(encoding.terms(sample.values), copy=False)
    target = np.clip(sample.target, *np.quantile(sample.target, [0.005, 0.995]))
    target = (target if np.ptp(target) else sample.target) / np.abs(sample.target).max()
    edges = np.flatnonzero(np.diff(sample.group)) + 1
    for block in (*np.split(terms, edges), *np.split(target, edges)):
        block -= block.mean(axis=0)

    spare = max(rows - len(edges) - 2, 1)
    banned: list[int] = []
    chosen, alone = _forward(terms, target, spare, banned)
    latest = chosen
    while latest and len(banned) < _PASSES and len(set(chosen)) < MAX_KEPT:
        banned.append(latest[0])
        latest, _ = _forward(terms, target, spare, banned)
        chosen = chosen + latest
    ranked = dict.fromkeys(encoding.source[chosen + alone].tolist())
    return np.sort(list(ranked)[: min(MAX_KEPT, max(rows // 2, 1))])


def _forward(
    terms: np.ndarray, target: np.ndarray, spare: int, banned: list[int]
) -> tuple[list[int], list[int]]:
    """The centred terms that forward selection picks, and those that matter alone, best first."""
    lengths = np.einsum("ij,ij->j", terms, terms)
    left, basis = lengths.copy(), np.zeros((0, len(target)))
    left[banned] = 0
    chosen: list[int] = []
    while len(chosen) < min(MAX_KEPT, spare):
        usable = left > 1e-8 * lengths + 1e-12
        gains = usable * (target @ terms) ** 2 / np.where(usable, left, 1)
        needed = stats.beta.isf(_LEVEL / len(gains), 0.5, (spare - len(chosen)) / 2) * (
            target @ target
        )
        best = int(gains.argmax())
        if not chosen:
            alone = [int(j) for j in np.argsort(-gains) if gains[j] > needed] or [best]
        if gains[best] <= needed + 1e-20:
            break
        direction = terms[:, best] - basis @ terms[:, best] @ basis
        direction /= np.linalg.norm(direction)
        target = target - direction @ target * direction
        left -= (direction @ terms) ** 2
        basis = np.vstack([basis, direction])
        chosen.append(best)
    return chosen, alone


def bent(moments: Moments, encoding: Encoding) -> list[int]:
    """The predictors whose curves improve on each environment's own straight-line fit.

    Forward selection by F tests, at a family-wise error rate of 0.1%. A bend that appears only
    when environments are pooled is left out, since it may be a difference between them.
    """
    straight = 1 + len(encoding.source)
    owner = encoding.owner[straight - 1 :]
    left = _given(moments.gram, np.arange(straight))[:, straight:, straight:].sum(axis=0)
    ranks = moments.select(np.arange(len(encoding.owner)) < straight - 1).least_squares()[1]
    spare = (moments.count - ranks).sum()
    candidates = {int(j): np.flatnonzero(owner == j) for j in np.unique(owner)}
    level, chosen = 0.001 / len(candidates), []
    while candidates and spare > 20:
        after = {j: _given(left, columns) for j, columns in candidates.items()}
        p_values = {
            j: stats.beta.logcdf(after[j][-1, -1] / left[-1, -1], (spare - len(c)) / 2, len(c) / 2)
            for j, c in candidates.items()
        }
        best = min(candidates, key=lambda j: (p_values[j], after[j][-1, -1]))
        if not p_values[best] < np.log(level):
            break
        left, spare = after[best], spare - len(candidates.pop(best))
        chosen.append(best)
    return chosen


def _given(gram: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The cross-products of what is left after regression on ``columns``."""
    rows = gram[..., columns, :]
    return gram - rows.mT @ np.linalg.solve(rows[..., columns], rows)
