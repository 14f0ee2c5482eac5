"""The posterior over invariant sets.

Each predictor is, with equal prior probability, in one of three roles:

- *invariant*: the target depends on it in the same way in every environment;
- *irrelevant*: given the invariant predictors, the target depends on it in none;
- *unstable*: its law given the target and the other two kinds is each environment's own.

Let R be the invariant predictors, and S those together with the irrelevant ones. The data factor
as p(X_S) p(y | X_R) p(rest | y, X_S), and only the middle factor is shared. If each environment's
joint law has a normal-inverse-Wishart prior, the outer factors make up its joint evidence, which is
the same for all sets, divided by its evidence for y given X_S. So

    P(R, S | data)  is proportional to  shared(R) / separate(S),

with ``shared`` the evidence of one regression for all rows, and ``separate`` that of one for each
environment.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

ROLES = ("invariant", "irrelevant", "unstable")
_SETS_KEPT = 4096


class Evidence(Protocol):
    """Log marginal likelihoods of the target given a set, which is a mask over the predictors."""

    @property
    def predictors(self) -> int: ...

    @property
    def enumerable(self) -> bool:
        """Whether `everything` is affordable."""

    def shared(self, chosen: np.ndarray) -> float: ...

    def separate(self, chosen: np.ndarray) -> float: ...

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        """Both for all sets. Predictor ``j`` is in set ``i`` if bit ``j`` of ``i`` is set."""


@dataclass(frozen=True)
class SetPosterior:
    """The probabilities of the roles and of the leading sets.

    Attributes
    ----------
    roles : probabilities, predictor x `ROLES`
    members, probability : the most probable invariant sets, best first, as set x predictor masks
    disagreement : between independent stochastic searches, in any of ``roles``; NaN if enumerated
    """

    roles: np.ndarray
    members: np.ndarray
    probability: np.ndarray
    disagreement: float

    @classmethod
    def of(
        cls, roles: np.ndarray, members: np.ndarray, probability: np.ndarray, disagreement: float
    ) -> SetPosterior:
        """Order the sets and keep the leading ones."""
        order = np.argsort(-probability.round(12), kind="stable")[:_SETS_KEPT]
        return cls(np.clip(roles, 0, 1), members[order], probability[order], disagreement)

    @property
    def rejects_some(self) -> bool:
        """Whether any predictor is more probably unstable than not."""
        return bool(self.roles[:, 2].max() > 0.5)

    def leading(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to ``most`` sets that hold 99.9% of the probability, with weights that sum to one."""
        count = min(most, 1 + np.searchsorted(np.cumsum(self.probability), 0.999))
        return self.members[:count], self.probability[:count] / self.probability[:count].sum()


def enumerate_sets(evidence: Evidence) -> SetPosterior:
    """The exact posterior. Sums over subsets take the 3^p assignments in p 2^p steps."""
    count = evidence.predictors
    shared, separate = evidence.everything()
    invariant = _normalise(shared + _log_sums(-separate, count, supersets=True))
    stable = _normalise(_log_sums(shared, count, supersets=False) - separate)
    inside, not_unstable = (
        np.array([p.reshape(-1, 2, 2**j)[:, 1].sum() for j in range(count)])
        for p in (invariant, stable)
    )
    best = np.sort(np.argpartition(invariant, -min(_SETS_KEPT, 2**count))[-_SETS_KEPT:])
    roles = np.c_[inside, not_unstable - inside, 1 - not_unstable]
    return SetPosterior.of(roles, masks(best, count), invariant[best], np.nan)


def masks(sets: np.ndarray, predictors: int) -> np.ndarray:
    """Sets given by number, as set x predictor masks."""
    return (sets[:, None] >> np.arange(predictors) & 1).astype(bool)


def _log_sums(values: np.ndarray, count: int, supersets: bool) -> np.ndarray:
    """For each set, the log of the sum of ``exp(values)`` over its supersets or its subsets."""
    sums = values.copy()
    for j in range(count):
        pairs = sums.reshape(-1, 2, 2**j)
        pairs[:, 0 if supersets else 1] = np.logaddexp(pairs[:, 0], pairs[:, 1])
    return sums


def _normalise(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - logsumexp(log_weights))
