"""Markov chains: warm-up, sampling in blocks, and a second run if the first misses the check."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from bayes_transfer.inference import convergence
from bayes_transfer.inference.compiling.compiled import CompiledModel, Data, compiled
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.mcmc import kernels
from bayes_transfer.inference.mcmc.kernels import STATISTICS, Point
from bayes_transfer.inference.mcmc.whitening import Whitening, guided, initial_guess
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.workers import threads

if TYPE_CHECKING:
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
# Chains with a larger R-hat than the first have not found each other, and a longer run is no use.
_APART, _MOST_THINNING = 1.2, 24
# The most rows of uniform numbers that each kernel's trajectory reads.
_REACH = {"nuts": kernels.MAX_STEPS, "hmc": 1}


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
    target.outputs(count * draws)  # It compiles while the sampler does.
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
        if automatic and options.patient and (thin := _longer(check, idata)):
            del idata
            bar.reset(thin * count * draws)
            check = convergence.check(idata := target.result(*chains.draw(draws, thin)))
    idata["posterior"].attrs |= check.as_attrs()
    return idata


def _longer(check: convergence.Convergence, idata: xr.DataTree) -> int:
    """The thinning of one more run, if the chains only mix slowly and steps are cheap; or zero."""
    steps = idata["sample_stats"]["n_steps"]
    if check.passed or check.needs_smaller_steps or steps.size < AMPLE_DRAWS:
        return 0
    if check.r_hat > _APART or steps.mean() > _EASY_STEPS:
        return 0
    # The last run kept every other draw. This one aims at four times the least ESS that passes.
    wanted = 8 * convergence.MIN_ESS / min(check.ess_bulk, check.ess_tail)
    return int(np.clip(wanted, 4, _MOST_THINNING))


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
        self.kernel, self.dtype = kernel, jax.dtypes.canonicalize_dtype(float)
        example = self._arguments(0, np.random.default_rng(0), np.zeros(5), 0, 0.0)
        self.advance = target.program(_advance, *example, kernel=kernel)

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
        positions, parts = [], []
        for count in filter(None, map(len, np.array_split(range(draws), thin))):
            drawn, statistics, _ = self._run(count * thin, 0.0, keep=True)
            diverging = statistics["diverging"].reshape(-1, count, thin).any(axis=2)
            positions.append(np.ascontiguousarray(drawn[:, ::thin]))
            parts.append(
                {k: x[:, ::thin] for k, x in statistics.items()} | {"diverging": diverging}
            )
        joined = positions[0] if thin == 1 else np.hstack(positions)
        return joined, {name: np.hstack([part[name] for part in parts]) for name in parts[0]}

    def _run(
        self, length: int, accept: float, keep: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray], list]:
        """Move all chains; with an ``accept`` of zero, at a fixed step size.

        Gives the positions if they are to be kept, their statistics, and otherwise the sums of the
        last two thirds that `Whitening.refit` takes.
        """
        # White noise needs no more digits than float32's, and a large model's draws are many.
        kept = np.float32 if self.target.transport else self.dtype
        count, size = self.white.shape
        positions = np.empty((count, length * keep, size), kept)
        whitening = Whitening(*(part.astype(self.dtype) for part in self.whitening))
        table, stopped = np.empty((len(STATISTICS), count, length)), threading.Event()

        @np.errstate(all="ignore")
        def run(batch: int, rng: np.random.Generator) -> list:
            chains, step, done = self.batches[batch], self.log_step[batch], 0
            tuning, sums = np.array([step, step, 1, 0, step + np.log(2)]), [np.zeros(1)] * 2
            while done < length and not stopped.is_set():
                wanted = min(self.block, length - done)
                arguments = self._arguments(batch, rng, tuning, wanted, accept)
                made, tuning, drawn, gradients, statistics = self.advance(*arguments)
                drawn, n = np.asarray(drawn)[: int(made)], int(made)
                self.white[chains] = drawn[-1]
                table[:, chains, done : done + n] = np.asarray(statistics)[:n].T
                if keep:
                    positions[chains, done : done + n] = whitening.position(drawn).swapaxes(0, 1)
                    self.bar.update(n * len(chains))
                else:
                    late = slice(max(length // 3 - done, 0), n)
                    rows = (np.asarray(x)[late].reshape(-1, size) for x in (drawn, gradients))
                    sums = [a + b for a, b in zip(sums, whitening.sums(*rows), strict=True)]
                done += n
            self.log_step[batch] = np.asarray(tuning)[1]
            return sums

        seeds = self.rng.integers(2**63, size=len(self.batches))
        with threads(len(seeds)) as pool:
            try:
                sums = list(pool.map(run, range(len(seeds)), map(np.random.default_rng, seeds)))
            finally:
                stopped.set()
        statistics = dict(zip(STATISTICS, table, strict=True))
        steps = statistics["n_steps"].astype(int)
        statistics |= {"diverging": statistics["diverging"] > 0, "n_steps": steps}
        if self.kernel == "nuts":
            statistics["tree_depth"] = np.log2(2 * steps).astype(int)
        return positions, statistics, [sum(parts) for parts in zip(*sums, strict=True)]

    def _arguments(
        self, batch: int, rng: np.random.Generator, tuning: np.ndarray, n: int, accept: float
    ) -> tuple:
        key, seed = rng.integers(2**32, size=(2, 2), dtype=np.uint32)
        white, device = self.white[self.batches[batch]], self.target.device
        shape = (self.block, *white.shape)
        if device.platform == "cpu":
            momenta = np.zeros(shape, self.dtype)
            rng.standard_normal(dtype=self.dtype, out=momenta[:n])
        else:  # The host could not keep a GPU supplied.
            with jax.enable_x64(self.dtype == float):  # This may be another thread.
                momenta = jax.random.normal(_key(jax.device_put(seed, device)), shape, self.dtype)
        reach = _REACH[self.kernel]
        uniforms = rng.random((len(white), 4 * reach + 2 * self.block, 3), self.dtype)
        return white, tuning, momenta, uniforms, key, self.target.data, self.whitening, n, accept


def _batches(chains: int, kernel: str, platform: str) -> np.ndarray:
    """Batch x chain. A GPU has one. NUTS's paths differ in length, so on a CPU none waits."""
    alone = kernel == "nuts" or chains % convergence.SUPERCHAINS
    count = 1 if platform != "cpu" else chains if alone else convergence.SUPERCHAINS
    return np.arange(chains).reshape(count, -1)


def _advance(
    target: CompiledModel,
    white: jax.Array,
    tuning: jax.Array,
    momenta: jax.Array,
    uniforms: jax.Array,
    key: jax.Array,
    data: Data,
    whitening: Whitening,
    length: jax.Array,
    accept: jax.Array,
    *,
    kernel: str,
) -> tuple:
    """Move a batch of chains by ``length`` draws, or by fewer if the ``uniforms`` run low.

    Gives that number, the new ``tuning``, and each draw's position, gradient and statistics.
    """
    density = jax.value_and_grad(lambda x: target.log_density(whitening.position(x), data))

    def each(function: Callable[..., Any], *batched: Any) -> Any:
        """A lone chain is spared the masks with which a batch waits for its slowest member."""
        if len(white) > 1:
            return jax.vmap(function)(*batched)
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))

    def iterate(carry: tuple) -> tuple:
        i, used, tuning, points, rows = carry
        # Draw -1 has a step of zero. It only evaluates the density, with no second copy to compile.
        step = jnp.where(i < 0, 0, jnp.exp(jnp.where(accept > 0, tuning[0], tuning[1])))
        row, jitter = jnp.maximum(i, 0), _at(uniforms[0], used)[0]

        def move(point: Point, own: jax.Array, chain: jax.Array) -> tuple[Point, jax.Array]:
            if target.jump is not None:  # Such a model's whitening is diagonal.
                stream = jax.random.fold_in(_key(key), (i + 1) * len(white) + chain)
                position = whitening.position(point.position)
                landed = whitening.white(target.jump(stream, position, data, target.log_density))
                point = Point(landed, point.momentum, *density(landed))
            return getattr(kernels, kernel)(
                density, point, step, jitter, lambda n: _at(own, used + n)
            )

        points = points._replace(momentum=_at(momenta, row))
        points, statistics = each(move, points, uniforms, jnp.arange(len(white)))
        named = dict(zip(STATISTICS, statistics.T, strict=True))
        tuned = _tuned(tuning, accept - named["acceptance_rate"].mean())
        used += 1 + jnp.minimum(named["n_steps"].max().astype("i4"), _REACH[kernel])
        new = points.position, points.gradient, statistics
        rows = [
            jax.lax.dynamic_update_index_in_dim(*x, row, 0) for x in zip(rows, new, strict=True)
        ]
        return i + 1, used, jnp.where((accept > 0) & (i >= 0), tuned, tuning), points, rows

    def unfinished(carry: tuple) -> jax.Array:
        return (carry[0] < length) & (carry[1] + _REACH[kernel] < uniforms.shape[1])

    unknown = Point(white, white, jnp.full(len(white), -1e30, white.dtype), jnp.zeros_like(white))
    sizes = (white.shape[1], white.shape[1], len(STATISTICS))
    empty = [jnp.zeros((*momenta.shape[:2], size), white.dtype) for size in sizes]
    first = jnp.int32(-1), jnp.int32(0), tuning, unknown, empty
    done, _, tuning, _, rows = jax.lax.while_loop(unfinished, iterate, first)
    return done, tuning, *rows


def _tuned(tuning: jax.Array, shortfall: jax.Array) -> jax.Array:
    """Dual averaging (Hoffman and Gelman, 2014), given a draw's shortfall in acceptance.

    ``tuning`` is the log step size, its average, the count, the mean shortfall and the centre.
    """
    _, average, count, mean, centre = tuning
    mean += (shortfall - mean) / (count + 10)
    # Where every step is accepted, the size would grow without bound.
    log_step = jnp.minimum(centre - 20 * jnp.sqrt(count) * mean, 0.7)
    average += (log_step - average) * count**-0.75
    return jnp.stack([log_step, average, count + 1, mean, centre])


def _at(rows: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _key(seed: jax.Array) -> jax.Array:
    """Under vmap, only threefry keys give each chain a stream of its own."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")
