"""A stochastic search of the posterior over sets, for when there are too many to enumerate.

It is a Gibbs sampler over the predictors' roles. Two searches run independently, each from the best
of several annealed starts, and how far they disagree is the check.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from bayes_transfer.invariance.sets import Evidence, SetPosterior

MAX_DISAGREEMENT = 0.1
_INVARIANT, _IRRELEVANT, _UNSTABLE = range(3)
_ANNEALING_SWEEPS = 20
_SWEEPS = 100
_ROUNDS = 6
# A search whose log posterior stays this far below the other's has found only a minor mode.
_FAR_BELOW = 10.0


class _Sampler:
    def __init__(self, evidence: Evidence, rng: np.random.Generator) -> None:
        self.size, self.rng = evidence.predictors, rng
        self._shared, self._separate = _remember(evidence.shared), _remember(evidence.separate)

    def score(self, state: np.ndarray) -> float:
        invariant, stable = state == _INVARIANT, state != _UNSTABLE
        return self._shared(invariant.tobytes()) - self._separate(stable.tobytes())

    def sweep(self, state: np.ndarray, power: float = 1.0) -> np.ndarray:
        """Redraw each role in place; return the probabilities that they were drawn with."""
        chances = np.empty((self.size, 3))
        for j in self.rng.permutation(self.size):
            for role in range(3):
                state[j] = role
                chances[j, role] = power * self.score(state)
            chances[j] = np.exp(chances[j] - chances[j].max())
            chances[j] /= chances[j].sum()
            state[j] = np.searchsorted(chances[j, :2].cumsum(), self.rng.random())
        # Two predictors that stand in for each other can trade places only in one step.
        for pair in self.rng.integers(self.size, size=(self.size // 2, 2)):
            before = self.score(state)
            state[pair] = state[pair[::-1]]
            if power * (self.score(state) - before) < -self.rng.exponential():
                state[pair] = state[pair[::-1]]
        return chances

    def start(self) -> np.ndarray:
        """The best end of climbs from no predictor, from all and from random halves of them."""
        everything = np.full(self.size, _INVARIANT)
        nothing = np.full(self.size, _UNSTABLE)
        cold = 1 / max(abs(self.score(everything) - self.score(nothing)), 10)
        climbs = [(nothing, 1.0), (everything.copy(), 1.0), (everything, math.sqrt(cold))]
        climbs += [(self.rng.integers(3, size=self.size), p) for p in (math.sqrt(cold), 10 * cold)]
        for state, first in climbs:
            for power in np.geomspace(first, 1, _ANNEALING_SWEEPS if first < 1 else 5):
                self.sweep(state, power)
        return max((state for state, _ in climbs), key=self.score)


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


def search_sets(evidence: Evidence, rng: np.random.Generator) -> SetPosterior:
    """Sample until the two searches agree well, or the budget is spent."""
    sampler = _Sampler(evidence, rng)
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


def _remember(function: Callable[[np.ndarray], float]) -> Callable[[bytes], float]:
    return cache(lambda key: function(np.frombuffer(key, bool)))
