"""Markov chains: warm-up, sampling in blocks, and a second run if the first misses the check.

The kernels are BlackJAX's, for a posterior that is nearly white noise. Their integrator follows a
standard normal's orbits exactly, and corrects for the rest of the density (Shahbaba et al., 2014).
Its steps are then limited by how far the posterior is from that normal, and not by the number of
parameters as the leapfrog's are: three often make a draw.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from bayes_transfer.inference import convergence
from bayes_transfer.inference.compiling.compiled import CompiledModel, Data, compiled
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.mcmc.whitening import Whitening, guided, initial_guess
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.runtime.progress import progress

if TYPE_CHECKING:
    from blackjax.mcmc.hmc import HMCInfo, HMCState
    from blackjax.mcmc.integrators import IntegratorState
    from blackjax.mcmc.nuts import NUTSInfo
    from tqdm import tqdm

# With fewer draws than this in all, a healthy sampler may miss the check for want of them alone.
AMPLE_DRAWS = 4000
# Warm-up's windows, after each of which the whitening is fitted again. The later ones are left out
# as soon as draws take few steps. A last one tunes the step size alone.
_WINDOWS, _EASY_STEPS, _LAST_WINDOW = (16, 24, 40, 80, 160, 320), 12, 40
# Chains that move in a `Transport` start nearly white, and stop after this window.
_TRANSPORTED_WINDOWS = 3
# Impatient chains give up if, well into warm-up, a draw takes more steps than the first of these.
# Above the second they do not run again.
_STALLED_STEPS, _SLOW_STEPS = 300, 50
type Density = Callable[[jax.Array], jax.Array]
# The new state, and its statistics by ArviZ's names.
type Moved = tuple[HMCState, dict[str, jax.Array]]

_MAX_DOUBLINGS = 10


class Stalled(RuntimeError):
    """The chains take such small steps that they would not end in any reasonable time."""


def sample(model: pm.Model | Recipe, options: Options, rng: np.random.Generator) -> xr.DataTree:
    """Chains with the kernel that ``options.inference`` names, four by default.

    On a GPU, 32 short chains of `hmc` share the draws that four would make. They advance together,
    so that their gradients are one matrix product.
    """
    with compiled(model, options, single=True) as target:
        if options.inference == "hmc" and not options.chains and target.device.platform != "cpu":
            options = replace(options, chains=32, draws=max(-(-options.draws // 8), 10))
        return _checked(target, options, rng)


def _checked(target: CompiledModel, options: Options, rng: np.random.Generator) -> xr.DataTree:
    count, draws = options.chains or 4, options.draws
    with progress(None, "Sampling", "draw", options.progressbar, total=count * draws) as bar:
        chains = _Chains(target, options, rng, bar)
        chains.warm_up(options.tune, options.target_accept or (0.9 if options.guide else 0.8))
        check = convergence.check(idata := target.result(*chains.draw(draws)))
        automatic = options.tune is None and options.target_accept is None
        repeat = check.needs_smaller_steps or count * draws >= AMPLE_DRAWS
        repeat = repeat and automatic and not check.passed
        for accept in (0.97 if check.needs_smaller_steps else 0.85, 0.995):
            slow = idata["sample_stats"]["n_steps"].mean() > _SLOW_STEPS
            if not repeat or (slow and not options.patient):
                break
            # Smaller steps follow a posterior that is far from Gaussian, and thinned draws are
            # less alike.
            del idata
            thin = 1 if min(check.ess_bulk, check.ess_tail) > 2 * convergence.MIN_ESS else 2
            bar.reset(thin * count * draws)
            chains.warm_up(500, accept)
            check = convergence.check(idata := target.result(*chains.draw(draws, thin)))
            # A few divergences yield to still smaller steps. Many need another model.
            repeat = 0 < check.divergences < count * draws / 100
    idata["posterior"].attrs |= check.as_attrs()
    return idata


class _Chains:
    """The chains' state. They move in batches, each in a thread and with its own step size."""

    def __init__(
        self, target: CompiledModel, options: Options, rng: np.random.Generator, bar: tqdm
    ) -> None:
        self.target, self.rng, self.bar, self.patient = target, rng, bar, options.patient
        count, kernel = options.chains or 4, options.inference
        distinct = count if count % convergence.SUPERCHAINS else convergence.SUPERCHAINS
        if options.guide:
            self.whitening, starts = guided(target, options.guide, distinct, rng)
        else:
            self.whitening, starts = initial_guess(target, distinct, rng)
        self.white = self.whitening.white(starts).repeat(count // len(starts), axis=0)
        self.batches = _batches(count, kernel, target.device.platform)
        self.log_step = np.full(len(self.batches), np.log(0.5))
        # Blocks let one compilation serve any number of draws, and a long run be interrupted.
        self.block = int(np.clip(2**19 // self.white[self.batches[0]].size, 16, 512))
        example = self._arguments(0, np.zeros(2, np.uint32), self._averaging(0), 0, 0.0)
        self.advance = target.program(_advance, *example, kernel=kernel, block=self.block)

    def warm_up(self, tune: int | None, accept: float) -> None:
        """Fit the whitening and the step size, in ``tune`` draws or as few as will do."""
        share = 1.0 if tune is None else tune / (sum(_WINDOWS) + 2 * _LAST_WINDOW)
        for number, window in enumerate(_WINDOWS):
            length = max(int(window * share), 1)
            _, statistics, sums = self._run(length, accept, keep=False)
            if (counted := len(self.white) * (length - length // 3)) >= 8:
                positions = self.whitening.position(self.white)
                self.whitening = self.whitening.refit(sums[0], sums[1], counted)
                self.white = self.whitening.white(positions)
            late = {name: values[:, length // 2 :] for name, values in statistics.items()}
            easy = late["n_steps"].mean() <= _EASY_STEPS and not late["diverging"].any()
            if not self.patient and number > 2 and late["n_steps"].mean() > _STALLED_STEPS:
                raise Stalled
            whitened = number >= _TRANSPORTED_WINDOWS and self.target.transport is not None
            if tune is None and number and (easy or whitened):
                break
        last = _LAST_WINDOW * (1 if tune is None and easy else 2)
        self._run(max(int(last * share), 3), accept, keep=False)

    def draw(self, draws: int, thin: int = 1) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Positions (chain, draw, parameter) and their statistics, of every ``thin``-th step."""
        white, statistics, _ = self._run(draws * thin, 0.0, keep=True)
        diverging = statistics["diverging"].reshape(len(white), draws, thin).any(axis=2)
        kept = {name: values[:, ::thin] for name, values in statistics.items()}
        whitening = Whitening(*(part.astype(white.dtype) for part in self.whitening))
        return whitening.position(white[:, ::thin]), kept | {"diverging": diverging}

    def _run(
        self, length: int, accept: float, keep: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray], list]:
        """Move all chains; with an ``accept`` of zero, at a fixed step size.

        Gives the draws if they are to be kept, their statistics, and the sums of the last two
        thirds that `Whitening.refit` takes.
        """
        # White noise needs no more digits than these, and a large model's draws are many.
        stopped, kept = threading.Event(), self.target.transport and np.float32

        def blocks(batch: int, key: jax.Array) -> Iterator[tuple]:
            averaging = self._averaging(batch)
            for part, counted in ((length // 3, False), (length - length // 3, True)):
                for done in range(0, part, self.block):
                    if stopped.is_set():
                        return
                    n = min(self.block, part - done)
                    arguments = self._arguments(batch, key, averaging, n, accept)
                    key, last, averaging, white, statistics, sums = self.advance(*arguments)
                    self.white[self.batches[batch]] = last
                    yield (
                        np.asarray(white)[:n].astype(kept or white.dtype)
                        if keep
                        else np.zeros((n, len(last), 0)),
                        {name: np.asarray(values)[:n] for name, values in statistics.items()},
                        [np.asarray(total, float) * counted for total in sums],
                    )
                    self.bar.update(n * len(last) * keep)
            self.log_step[batch] = np.asarray(averaging)[1]

        keys = self.rng.integers(2**32, size=(len(self.batches), 2), dtype=np.uint32)
        with ThreadPoolExecutor(min(len(keys), os.cpu_count() or 1)) as pool:
            try:
                runs = list(pool.map(lambda b: list(blocks(b, keys[b])), range(len(keys))))
            finally:
                stopped.set()

        def join(*pieces: np.ndarray) -> np.ndarray:
            return np.concatenate(pieces).swapaxes(0, 1)

        batches = [jax.tree.map(join, *(block[:2] for block in run)) for run in runs]
        white, statistics = jax.tree.map(lambda *pieces: np.concatenate(pieces), *batches)
        sums = [sum(block[2][i] for run in runs for block in run) for i in range(2)]
        return white, statistics, sums

    def _averaging(self, batch: int) -> np.ndarray:
        """The five numbers with which BlackJAX's dual averaging starts from the present step."""
        step = self.log_step[batch]
        return np.array([step, step, 1, 0, step + np.log(2)])

    def _arguments(
        self, batch: int, key: jax.Array, averaging: jax.Array, n: int, accept: float
    ) -> tuple:
        white = self.white[self.batches[batch]]
        return key, white, averaging, self.target.data, self.whitening, n, accept


def _batches(chains: int, kernel: str, platform: str) -> np.ndarray:
    """Batch x chain. A GPU has one. NUTS's paths differ in length, so on a CPU none waits."""
    alone = kernel == "nuts" or chains % convergence.SUPERCHAINS
    count = 1 if platform != "cpu" else chains if alone else convergence.SUPERCHAINS
    return np.arange(chains).reshape(count, -1)


def _advance(
    target: CompiledModel,
    key: jax.Array,
    white: jax.Array,
    averaging: jax.Array,
    data: Data,
    whitening: Whitening,
    length: jax.Array,
    accept: jax.Array,
    *,
    kernel: str,
    block: int,
) -> tuple:
    """Move a batch of chains by ``length`` draws, which fill the first rows of a ``block``."""
    import blackjax  # Only tracing needs it, and it is slow to import.
    from blackjax.adaptation import step_size

    _, adapt, _ = step_size.dual_averaging_adaptation(accept)

    def each(function: Callable[..., Any], *batched: Any) -> Any:
        """A lone chain is spared the masks with which a batch waits for its slowest member."""
        if len(white) > 1:
            return jax.vmap(function)(*batched)
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))

    def log_density(white: jax.Array) -> jax.Array:
        return target.log_density(whitening.position(white), data)

    def move(shared_key: jax.Array, step: jax.Array, key: jax.Array, state: HMCState) -> Moved:
        if target.jump is not None:  # Such a model's whitening is diagonal.
            key, jump_key = jax.random.split(key)
            position = whitening.position(state.position)
            landed = target.jump(jump_key, position, data, target.log_density)
            state = blackjax.hmc.init(whitening.white(landed), log_density)
        return (nuts if kernel == "nuts" else hmc)(key, shared_key, state, log_density, step)

    def transition(
        key: jax.Array, state: HMCState, tuning: step_size.DualAveragingAdaptationState
    ) -> tuple:
        keys = jax.random.split(key, len(white) + 2)
        step = jnp.exp(jnp.where(accept > 0, tuning.log_step_size, tuning.log_step_size_avg))
        state, statistics = each(partial(move, keys[1], step), keys[2:], state)
        tuned = adapt(tuning, statistics["acceptance_rate"].mean())
        # Where every step is accepted, the size would grow without bound.
        tuned = tuned._replace(
            log_step_size=jnp.minimum(tuned.log_step_size, 0.7),
            log_step_size_avg=jnp.minimum(tuned.log_step_size_avg, 0.7),
        )
        tuning = jax.tree.map(partial(jnp.where, accept > 0), tuned, tuning)
        return (keys[0], state, tuning), (state.position, state.logdensity_grad, statistics)

    def iterate(i: jax.Array, carry: tuple) -> tuple:
        moved, row = transition(*carry[0])
        return moved, jax.tree.map(lambda rows, new: rows.at[i].set(new), carry[1], row)

    first = (
        # Under vmap, only threefry keys give each chain a stream of its own.
        jax.random.wrap_key_data(key, impl="threefry2x32"),
        each(lambda position: blackjax.hmc.init(position, log_density), white),
        step_size.DualAveragingAdaptationState(*averaging),
    )
    transition = jax.jit(transition)  # Traced once, for its shapes and for the loop.
    _, row = jax.eval_shape(transition, *first)
    empty = jax.tree.map(lambda x: jnp.zeros((block, *x.shape), x.dtype), row)
    last = jax.lax.fori_loop(0, length, iterate, (first, empty))
    (key, state, tuning), (drawn, gradients, statistics) = last
    sums = whitening.sums(*(rows.reshape(-1, white.shape[1]) for rows in (drawn, gradients)))
    return jax.random.key_data(key), state.position, jnp.stack(tuning), drawn, statistics, sums


def nuts(
    key: jax.Array, shared_key: jax.Array, state: HMCState, log_density: Density, step: jax.Array
) -> Moved:
    """The no-U-turn sampler."""
    import blackjax  # Only tracing needs it, and it is slow to import.

    step = _off_resonance(step) * jax.random.uniform(shared_key, minval=0.95, maxval=1.05)
    kernel = blackjax.nuts.build_kernel(_split_integrator)
    state, info = kernel(key, state, log_density, step, jnp.ones_like(state[0]), _MAX_DOUBLINGS)
    return state, _statistics(state, info, step) | {"tree_depth": info.num_trajectory_expansions}


def hmc(
    key: jax.Array, shared_key: jax.Array, state: HMCState, log_density: Density, step: jax.Array
) -> Moved:
    """A trajectory of about a quarter of an orbit, after which a normal's draws are independent.

    Its length is random, but follows from ``shared_key``, so that many chains move in lockstep.
    """
    import blackjax

    length = jnp.pi / 2 * jax.random.uniform(shared_key, minval=0.8, maxval=1.4)
    steps = jnp.minimum(jnp.ceil(length / step), 2**_MAX_DOUBLINGS).astype(jnp.int32)
    step = jnp.minimum(step, length / steps)
    kernel = blackjax.hmc.build_kernel(_split_integrator)
    state, info = kernel(key, state, log_density, step, jnp.ones_like(state[0]), steps)
    return state, _statistics(state, info, step)


def _statistics(state: HMCState, info: HMCInfo | NUTSInfo, step: jax.Array) -> dict[str, jax.Array]:
    return {
        "lp": state.logdensity,
        "energy": info.energy,
        "diverging": info.is_divergent,
        "acceptance_rate": info.acceptance_rate,
        "n_steps": jnp.asarray(info.num_integration_steps),
        "step_size": step,
    }


def _split_integrator(log_density: Density, kinetic_energy: Callable) -> Callable:
    value_and_gradient = jax.value_and_grad(log_density)

    def one_step(state: IntegratorState, step: jax.Array) -> IntegratorState:
        position, momentum, _, gradient = state
        momentum += step / 2 * (gradient + position)
        cos, sin = jnp.cos(step), jnp.sin(step)
        position, momentum = cos * position + sin * momentum, cos * momentum - sin * position
        value, gradient = value_and_gradient(position)
        return type(state)(position, momentum + step / 2 * (gradient + position), value, gradient)

    return one_step


def _off_resonance(step: jax.Array) -> jax.Array:
    """The nearby step size at which a trajectory ends well inside a standard normal's U-turn.

    Trajectories have 2^k - 1 steps, and look turned only between half an orbit (pi) and a whole
    one. If one falls just short of half, every doubling falls just past a whole number of orbits,
    and the sampler runs to its maximum depth. Smaller steps mean a posterior without such orbits.
    """
    steps = 2 ** jnp.maximum(jnp.ceil(jnp.log2(1.1 * jnp.pi / step + 1)), 2) - 1
    return jnp.where(steps > 31, step, jnp.clip(step * steps, 1.1 * jnp.pi, 1.25 * jnp.pi) / steps)
