"""One draw of Hamiltonian Monte Carlo, by BlackJAX, for a posterior that is nearly white noise.

The integrator follows a standard normal's orbits exactly, and corrects for the rest of the
density (Shahbaba et al., 2014). Its steps are then limited by how far the posterior is from that
normal, and not by the number of parameters as the leapfrog's are: three often make a draw.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from blackjax.mcmc.hmc import HMCInfo, HMCState
    from blackjax.mcmc.integrators import IntegratorState
    from blackjax.mcmc.nuts import NUTSInfo

type Density = Callable[[jax.Array], jax.Array]
# The new state, and its statistics by ArviZ's names.
type Moved = tuple[HMCState, dict[str, jax.Array]]

_MAX_DOUBLINGS = 10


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
