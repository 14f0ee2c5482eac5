"""BlackJAX's NUTS in coordinates that the Laplace approximation has whitened.

There the posterior is close to a standard normal, so warm-up has only the step size to find.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayes_transfer.inference.compiled import CompiledModel, Data, Groups
from bayes_transfer.runtime.progress import progress

CHAINS = 4
_MAX_DOUBLINGS = 10


class Whitening(NamedTuple):
    """``position = centre + factor @ (scale * white)``; a ``factor`` of None is the identity."""

    centre: np.ndarray
    factor: np.ndarray | None
    scale: np.ndarray


# A chain's random key, its whitened position, and the five numbers of its dual averaging.
type _Chain = tuple[Any, Any, Any]


def sample(
    compiled: CompiledModel,
    data: Data,
    whitening: Whitening,
    rng: np.random.Generator,
    *,
    draws: int,
    warmup: int,
    target_accept: float,
    progressbar: bool,
) -> tuple[Groups, Whitening]:
    """Run the chains; return their draws and the whitening rescaled to the spread they saw."""
    size = len(whitening.centre)
    block = _block_length(compiled)
    schedule = range(-warmup, draws, block)  # Each block's first draw; warm-up comes before 0.
    on_device = jax.device_put(whitening)

    first = np.log(size**-0.25)  # The step that suits a standard normal of this size.
    adaptation = np.array([first, first, 1, 0, first + np.log(2)])
    chains = [
        (rng.integers(2**32, size=4, dtype=np.uint32), rng.normal(size=size), adaptation)
        for _ in range(CHAINS)
    ]
    advance = compiled.program(_advance, chains[0], data, on_device, 0, target_accept)
    groups = jax.tree.map(
        lambda block: np.empty((CHAINS, draws, *block.shape[1:]), block.dtype), advance.out_info[1]
    )
    moments = np.zeros((CHAINS, 2, size))
    total = CHAINS * len(schedule) * block
    bar = progress(None, "Sampling", "draw", progressbar, total=total)
    stopped = threading.Event()

    def run(chain: int) -> None:
        for start in schedule:
            if stopped.is_set():
                return
            with jax.enable_x64(True):
                arguments = (chains[chain], data, on_device, start, target_accept)
                chains[chain], recorded, sums = advance(*arguments)
            moments[chain] += np.asarray(sums)
            low, high = max(start, 0), max(min(start + block, draws), 0)
            for target, values in zip(*map(jax.tree.leaves, (groups, recorded)), strict=True):
                target[chain, low:high] = np.asarray(values)[low - start : high - start]
            bar.update(block)

    with bar, ThreadPoolExecutor(min(CHAINS, os.cpu_count() or 1)) as pool:
        try:
            list(pool.map(run, range(CHAINS)))
        finally:
            stopped.set()

    mean, square = moments.sum(axis=0) / (CHAINS * (schedule[-1] + block))
    return groups, _rescaled(whitening, mean, np.sqrt(np.maximum(square - mean**2, 1e-6)))


def _block_length(compiled: CompiledModel) -> int:
    """Chains advance in blocks, so that one compilation serves any number of draws, and a long
    run can show progress and be interrupted. A small model's are longer, to spare Python calls.
    """
    return 375 if compiled.small else 125


def _off_resonance(step: jax.Array) -> jax.Array:
    """The nearby step size at which a trajectory ends well inside a standard normal's U-turn.

    Trajectories have 2^k - 1 steps, and look turned only between half an orbit (pi) and a whole
    one. If one falls just short of half, every doubling falls just past a whole number of orbits,
    and the sampler runs to its maximum depth.
    """
    steps = 2 ** jnp.maximum(jnp.ceil(jnp.log2(jnp.pi / step + 1)), 3) - 1
    return jnp.clip(step * steps, 1.15 * jnp.pi, 1.4 * jnp.pi) / steps


def _rescaled(whitening: Whitening, mean: np.ndarray, spread: np.ndarray) -> Whitening:
    return Whitening(_position(whitening, mean), whitening.factor, whitening.scale * spread)


def _position(whitening: Whitening, white: Any) -> Any:
    step = whitening.scale * white
    return whitening.centre + (step if whitening.factor is None else whitening.factor @ step)


def _advance(
    compiled: CompiledModel,
    chain: _Chain,
    data: Data,
    whitening: Whitening,
    first: jax.Array,
    target_accept: jax.Array,
) -> tuple[_Chain, Groups, jax.Array]:
    """One block of one chain: its new state, its draws, and their first two moments' sums."""
    import blackjax  # Only tracing needs it, and it is slow to import.
    from blackjax.adaptation.step_size import (
        DualAveragingAdaptationState,
        dual_averaging_adaptation,
    )

    chain_key, position, averaging = chain
    kernel = blackjax.nuts.build_kernel()
    _, adapt, _ = dual_averaging_adaptation(target_accept)

    def log_density(white: jax.Array) -> jax.Array:
        return compiled.log_density(_position(whitening, white), data)

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (state, adaptation), (key, jitter, adapting) = carry, inputs
        if compiled.leap is not None:  # Such a model's whitening has no `factor`.
            key, leap_key = jax.random.split(key)
            landed = compiled.leap(leap_key, _position(whitening, state.position), data)
            state = blackjax.nuts.init((landed - whitening.centre) / whitening.scale, log_density)
        tuned = jnp.where(adapting, adaptation.log_step_size, adaptation.log_step_size_avg)
        size = jitter * _off_resonance(jnp.exp(tuned))
        state, info = kernel(key, state, log_density, size, jnp.ones_like(position), _MAX_DOUBLINGS)
        adaptation = jax.tree.map(
            lambda new, old: jnp.where(adapting, new, old),
            adapt(adaptation, info.acceptance_rate),
            adaptation,
        )
        statistics = {
            "lp": state.logdensity,
            "energy": info.energy,
            "diverging": info.is_divergent,
            "acceptance_rate": info.acceptance_rate,
            "n_steps": info.num_integration_steps,
            "tree_depth": info.num_trajectory_expansions,
            "step_size": size,
        }
        return (state, adaptation), (state.position, statistics)

    block = _block_length(compiled)
    warming_up = first + jnp.arange(block) < 0
    keys = jax.random.split(jax.random.wrap_key_data(chain_key, impl="rbg"), block + 2)
    jitter = jax.random.uniform(keys[1], (block,), minval=0.95, maxval=1.05)
    start = (blackjax.nuts.init(position, log_density), DualAveragingAdaptationState(*averaging))
    (state, adaptation), (white, statistics) = jax.lax.scan(
        step, start, (keys[2:], jitter, warming_up)
    )
    recorded = compiled.outputs(jax.vmap(partial(_position, whitening))(white), data)
    return (
        (jax.random.key_data(keys[0]), state.position, jnp.stack(adaptation)),
        {**recorded, "sample_stats": statistics},
        jnp.stack([white, white**2]).sum(axis=1, where=~warming_up[:, None]),
    )
