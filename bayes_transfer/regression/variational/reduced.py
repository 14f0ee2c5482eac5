"""Sample the regression with its coefficients integrated out, which needs no compilation.

Only the hyperparameters are left, and their posterior is close to a Gaussian. Each of their draws
is followed by an exact draw of all coefficients under the quadratic likelihood.
"""

from typing import NamedTuple

import numpy as np

from bayes_transfer.inference.mcmc.whitening import Whitening
from bayes_transfer.inference.options import Options
from bayes_transfer.regression.variational.marginal import FURTHEST, Conditional
from bayes_transfer.runtime.progress import progress

# Up to about this many multiplications for each gradient, "auto" runs chains.
_CHAIN_COST = 2e7
# Warm-up's windows. The whitening is fitted again after each but the last.
_WINDOWS = np.array([15, 30, 25])
# A chain forks into at most so many runs, of at least so many draws and of this cost together.
_MOST_RUNS, _LEAST_RUN, _BATCH_COST = 10, 100, 1e6
# The moves that the runs of one chain make before their draws count.
_PARTING = 8
# The acceptance rate that each attempt aims for. After the first, every other draw is kept.
ACCEPTANCE = (0.75, 0.9, 0.98)
_LAPLACE_POSITIONS = 100
# Stan's energy error for a divergence, and the most steps of one move.
_DIVERGENCE, MOST_STEPS = 1000, 12


class Draws(NamedTuple):
    """Over chain and draw: the hyperparameters' positions, and what `Hierarchy.by_site` takes."""

    positions: np.ndarray
    common: np.ndarray
    departures: np.ndarray
    statistics: dict[str, np.ndarray]


def needs_chains(mode: Conditional, share: float) -> bool:
    """Without hyperparameters the Gaussian is exact. With very many sites or terms it is close.

    The chains may take this ``share`` of the usual cost.
    """
    return bool(mode.positions.size) and _cost(mode) <= share * _CHAIN_COST


def point(mode: Conditional, options: Options, rng: np.random.Generator) -> Draws:
    """The mode in every draw, except that the new site is drawn, in antithetic pairs."""
    sites, components, size = mode.marginal.cross.shape
    own = np.zeros((options.draws, sites, components))
    own[:, -1] = _antithetic(rng, options.draws, components)
    common, departures = mode.draw(np.zeros((options.draws, size - 1)), own)
    positions = np.repeat(mode.positions, options.draws, axis=0)
    return Draws(positions[None], common[None], departures[None], {})


def laplace(mode: Conditional, options: Options, rng: np.random.Generator) -> Draws:
    """Hyperparameters from a Gaussian at their mode. Several draws share each of them."""
    chains = 4 if options.inference != "laplace" and options.chains is None else options.chains or 1
    total, (sites, components, size) = chains * options.draws, mode.marginal.cross.shape
    white = _antithetic(rng, min(total, _LAPLACE_POSITIONS), mode.positions.shape[1])
    positions, parts = _whitening(mode).position(white).clip(-FURTHEST, FURTHEST), []
    shares = np.array_split(np.arange(total), len(white))
    for position, count in zip(positions, map(len, shares), strict=True):
        noise = _antithetic(rng, count, size - 1), _antithetic(rng, count, sites, components)
        common, departures = mode.marginal.at(position[None]).draw(*noise)
        parts.append((np.tile(position, (count, 1)), common, departures.astype(np.float32)))
    order = rng.permutation(total).reshape(chains, -1)
    drawn, common, departures = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
    return Draws(drawn, common, departures, {})


def hmc(mode: Conditional, options: Options, rng: np.random.Generator, attempt: int = 0) -> Draws:
    """Hamiltonian Monte Carlo, with the integrator and paths of `mcmc.chains.hmc`.

    A small model's gradients cost hardly more in a larger batch. So after warm-up each chain forks
    into several runs, which are then laid end to end.
    """
    chains = _Chains(mode, options.chains or 4, rng)
    accept, thin = options.target_accept or ACCEPTANCE[attempt], 2 if attempt else 1
    windows = np.maximum(_WINDOWS * thin * (options.tune or _WINDOWS.sum()) // _WINDOWS.sum(), 2)
    for number, window in enumerate(windows):
        chains.warm_up(window, accept, refit=number < len(windows) - 1)
    count, rows = len(chains.state["lp"]), []
    runs = max(int(min(_BATCH_COST / _cost(mode), options.draws / _LEAST_RUN, _MOST_RUNS)), 1)
    chains.state = {name: np.repeat(x, runs, axis=0) for name, x in chains.state.items()}
    for _ in range(_PARTING * (runs > 1)):
        chains.move()
    for _ in progress(range(-(-options.draws // runs)), "Sampling", "draw", options.progressbar):
        statistics = [chains.move() for _ in range(thin)]
        diverging = np.any([each["diverging"] for each in statistics], axis=0)
        rows.append(statistics[-1] | {"diverging": diverging} | chains.state)
    stacked = {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}
    del stacked["gradient"]
    for name, x in stacked.items():
        stacked[name] = x.reshape(count, runs * len(rows), *x.shape[2:])[:, : options.draws]
    return Draws(stacked.pop("position"), stacked.pop("common"), stacked.pop("departures"), stacked)


class _Chains:
    """They move in lockstep, so that each gradient is one batch."""

    def __init__(self, mode: Conditional, count: int, rng: np.random.Generator) -> None:
        self.marginal, self.rng, self.step = mode.marginal, rng, 1.0
        self.whitening = _whitening(mode)
        starts = self.whitening.position(rng.normal(size=(count, mode.positions.shape[1])))
        self.state = self._state(self.marginal.at(starts.clip(-FURTHEST, FURTHEST)))

    def warm_up(self, length: int, accept: float, refit: bool) -> None:
        seen, steps = [], []
        for number in range(length):
            rate = self.move()["acceptance_rate"].mean()
            self.step = min(self.step * np.exp((rate - accept) * 2 / np.sqrt(number + 4)), 2.0)
            steps.append(self.step)
            gradient = self.state["gradient"] @ self.whitening.factor
            seen.append([self.whitening.white(self.state["position"]), gradient])
        self.step = float(np.exp(np.log(steps[length // 2 :]).mean()))
        both = np.concatenate(seen[length // 5 :], axis=1)
        if refit and both.shape[1] > 2 * both.shape[2]:
            self.whitening = self.whitening.refit(both.sum(axis=1), both.mT @ both, both.shape[1])

    def move(self) -> dict[str, np.ndarray]:
        state, factor, rng = self.state, self.whitening.factor, self.rng
        length = np.pi / 2 * rng.uniform(0.7, 1.2)
        steps = min(int(np.ceil(length / self.step)), MOST_STEPS)
        step = min(length / steps, self.step)
        white = self.whitening.white(state["position"])
        momentum = rng.normal(size=state["position"].shape)
        before, gradient = (momentum**2).sum(axis=1) / 2 - state["lp"], state["gradient"]
        for _ in range(steps):
            momentum = momentum + step / 2 * (gradient @ factor + white)
            cos, sin = np.cos(step), np.sin(step)
            white, momentum = cos * white + sin * momentum, cos * momentum - sin * white
            position = self.whitening.position(white)
            there = self.marginal.at(position.clip(-2 * FURTHEST, FURTHEST))
            gradient = there.gradient
            momentum = momentum + step / 2 * (gradient @ factor + white)
        after = (momentum**2).sum(axis=1) / 2 - there.value
        error = np.where((position == there.positions).all(axis=1), after - before, np.inf)
        accepted = rng.exponential(size=len(error)) > error
        self.state = {
            name: np.where(accepted.reshape(-1, *[1] * (new.ndim - 1)), new, state[name])
            for name, new in self._state(there).items()
        }
        return {
            "energy": np.where(accepted, after, before),
            "diverging": error > _DIVERGENCE,
            "acceptance_rate": np.exp(-np.maximum(error, 0)),
            "n_steps": np.full(len(error), steps),
            "step_size": np.full(len(error), step),
        }

    def _state(self, here: Conditional) -> dict[str, np.ndarray]:
        count, (sites, components, size) = len(here.value), self.marginal.cross.shape
        noise = (self.rng.normal(size=(count, *x)) for x in ((size - 1,), (sites, components)))
        common, departures = here.draw(*noise)
        state = {"position": here.positions, "lp": here.value, "gradient": here.gradient}
        return state | {"common": common, "departures": departures.astype(np.float32)}


def _whitening(mode: Conditional) -> Whitening:
    return Whitening(mode.positions[0], np.linalg.inv(np.linalg.cholesky(mode.curvature())).T)


def _cost(mode: Conditional) -> float:
    """The multiplications of one gradient, roughly."""
    sites, components, size = mode.marginal.cross.shape
    return sites * components * (components + size) ** 2 + size**3 / 2


def _antithetic(rng: np.random.Generator, count: int, *shape: int) -> np.ndarray:
    half = rng.normal(size=(-(-count // 2), *shape))
    return np.r_[half, -half][:count]
