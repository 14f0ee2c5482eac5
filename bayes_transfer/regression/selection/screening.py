"""Which predictors to keep, when they are too many for the rows or for the search over sets."""

import numpy as np
from scipy import stats

from bayes_transfer.data.columns import Schema
from bayes_transfer.regression.design.encoding import Encoding
from bayes_transfer.regression.design.observations import Observations

MAX_KEPT = 40
# The family-wise error rate of each step of screening.
_LEVEL = 0.03
_PASSES = 8


def screen(sample: Observations, schema: Schema, among: np.ndarray) -> np.ndarray:
    """Those of the predictors ``among`` to keep. The rows are ordered by site.

    Within sites, forward selection finds those that matter together. An effect of the target can
    hide its causes from that, so selection is repeated without each pass's first pick, and
    predictors that matter by themselves are kept too.
    """
    rows, values = len(sample), sample.values[:, among]
    encoding = Encoding.learn(values, schema.select(among))
    terms = np.nan_to_num(encoding.terms(values), copy=False)
    target = np.clip(sample.target, *np.quantile(sample.target, [0.005, 0.995]))
    target = (target if np.ptp(target) else sample.target) / np.abs(sample.target).max()
    edges = np.flatnonzero(np.diff(sample.site)) + 1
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
    return among[np.sort(list(ranked)[: min(MAX_KEPT, max(rows // 2, 1))])]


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
        share = stats.beta.isf(_LEVEL / len(gains), 0.5, (spare - len(chosen)) / 2)
        needed = share * (target @ target)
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
