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

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
from scipy.special import softmax

from bayes_transfer.invariance.evidence import Evidence
from bayes_transfer.runtime.progress import progress

ROLES = ("invariant", "irrelevant", "unstable")
_SETS_KEPT = 4096
# Two stochastic searches may differ by this much in the probability of any role.
MAX_DISAGREEMENT = 0.1
_INVARIANT, _IRRELEVANT, _UNSTABLE = range(3)
_ANNEALING_SWEEPS = 20
_SWEEPS = 100
_ROUNDS = 6
# A search whose log posterior stays this far below the other's has found only a minor mode.
_FAR_BELOW = 10.0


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
    ) -> Self:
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


def infer_sets(evidence: Evidence, rng: np.random.Generator, progressbar: bool) -> SetPosterior:
    if evidence.enumerable:
        return enumerate_sets(evidence)
    return search_sets(evidence, rng, progressbar)


def enumerate_sets(evidence: Evidence) -> SetPosterior:
    """The exact posterior. Sums over subsets take the 3^p assignments in p 2^p steps."""
    count = evidence.predictors
    shared, separate = evidence.everything()
    invariant = softmax(shared + _log_sums(-separate, count, supersets=True))
    stable = softmax(_log_sums(shared, count, supersets=False) - separate)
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


class _Sampler:
    """A Gibbs sampler over the predictors' roles. It remembers the evidence of each set."""

    def __init__(
        self, evidence: Evidence, rng: np.random.Generator, swept: Callable[[], object]
    ) -> None:
        self.size, self.rng, self._swept = evidence.predictors, rng, swept
        self._shared = cache(lambda key: evidence.shared(np.frombuffer(key, bool)))
        self._separate = cache(lambda key: evidence.separate(np.frombuffer(key, bool)))

    def score(self, state: np.ndarray) -> float:
        invariant, stable = state == _INVARIANT, state != _UNSTABLE
        return self._shared(invariant.tobytes()) - self._separate(stable.tobytes())

    def sweep(self, state: np.ndarray, power: float = 1.0, held: int = -1) -> np.ndarray:
        """Redraw each role but ``held`` in place; return the probabilities they were drawn with."""
        chances = np.empty((self.size, 3))
        free = np.flatnonzero(np.arange(self.size) != held)
        for j in self.rng.permutation(free):
            for role in range(3):
                state[j] = role
                chances[j, role] = power * self.score(state)
            chances[j] = np.exp(chances[j] - chances[j].max())
            chances[j] /= chances[j].sum()
            state[j] = np.searchsorted(chances[j, :2].cumsum(), self.rng.random())
        # Two predictors that stand in for each other can trade places only in one step.
        for pair in self.rng.choice(free, size=(self.size // 2, 2)):
            before = self.score(state)
            state[pair] = state[pair[::-1]]
            if power * (self.score(state) - before) < -self.rng.exponential():
                state[pair] = state[pair[::-1]]
        self._swept()
        return chances

    def start(self) -> np.ndarray:
        """The best end of several climbs: along greedy paths, and by annealing at random."""
        ends = [np.full(self.size, role) for role in (_INVARIANT, _UNSTABLE)]
        gap = max(abs(self.score(ends[0]) - self.score(ends[1])), 10)
        climbs = [(state, 1.0) for end in ends for state in self._path(end)]
        climbs += [(self.rng.integers(3, size=self.size), gap**-power) for power in (0.4, 0.6, 0.8)]
        for state, first in climbs:
            for power in np.geomspace(first, 1, _ANNEALING_SWEEPS if first < 1 else 3):
                self.sweep(state, power)
        best = max((state for state, _ in climbs), key=self.score)
        # Leave a minor mode by forcing one predictor across, and letting the others follow.
        for j in self.rng.permutation(np.tile(np.flatnonzero(best != _IRRELEVANT), 2)):
            state = best.copy()
            state[j] = _INVARIANT if best[j] == _UNSTABLE else _UNSTABLE
            self.sweep(state, held=j)
            self.sweep(state)
            best = max(best, state, key=self.score)
        return best

    def _path(self, state: np.ndarray) -> list[np.ndarray]:
        """The best states met in moving all predictors across, each time the most helpful one."""
        origin, path = state[0], [state]
        for _ in range(self.size):
            moves = np.eye(self.size, dtype=bool)[state == origin]
            state = max(np.where(moves, _INVARIANT + _UNSTABLE - origin, state), key=self.score)
            path.append(state)
        return [state.copy() for state in sorted(path, key=self.score)[-3:]]


@dataclass
class _Chain:
    state: np.ndarray
    chances: list[np.ndarray] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    visits: Counter[bytes] = field(default_factory=Counter)

    def advance(self, sampler: _Sampler) -> None:
        for _ in range(_SWEEPS):
            self.chances.append(sampler.sweep(self.state))
            self.scores.append(sampler.score(self.state))
            self.visits[(self.state == _INVARIANT).tobytes()] += 1


def search_sets(
    evidence: Evidence, rng: np.random.Generator, progressbar: bool = False
) -> SetPosterior:
    """A stochastic search of the posterior, for when there are too many sets to enumerate.

    Two searches run independently, each from the best of several starts, until they agree well or
    the budget is spent. How far they disagree is the check.
    """
    with progress(None, "Searching sets", "sweep", progressbar) as bar:
        sampler = _Sampler(evidence, rng, bar.update)
        chains = [_Chain(sampler.start()), _Chain(sampler.start())]
        for _ in range(_ROUNDS):
            for chain in chains:
                chain.advance(sampler)
            first, second = (np.mean(chain.chances, axis=0) for chain in chains)
            disagreement = float(np.abs(first - second).max())
            if disagreement <= MAX_DISAGREEMENT / 2:
                break
            chains.sort(key=lambda chain: np.mean(chain.scores))
            if stranded := np.mean(chains[0].scores) < np.mean(chains[1].scores) - _FAR_BELOW:
                chains[0] = _Chain(sampler.start())
    if disagreement > MAX_DISAGREEMENT / 2 and stranded:
        chains = chains[1:]
    visits = sum((chain.visits for chain in chains), Counter())
    return SetPosterior.of(
        np.mean([chances for chain in chains for chances in chain.chances], axis=0),
        np.array([np.frombuffer(key, bool) for key in visits]),
        np.array(list(visits.values())) / visits.total(),
        disagreement,
    )
