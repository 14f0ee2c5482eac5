"""One draw by NUTS or by Hamiltonian Monte Carlo, for a posterior that is nearly white noise.

The integrator follows a standard normal's orbits exactly, and corrects for the rest of the density
(Shahbaba et al., 2014). Its steps are then limited by how far the posterior is from that normal,
and not by the number of parameters as the leapfrog's are: three often make a draw.

Each new model waits for this code to compile. So it calls the density in one place, and is given
its random numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

# ArviZ's names for what a kernel tells of each draw.
STATISTICS = ("lp", "energy", "diverging", "acceptance_rate", "n_steps", "step_size")
MAX_STEPS = 1023
# A trajectory has diverged if its energy rises by so much.
_DIVERGENCE = 1000.0

type Density = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # The log and its gradient.
type Uniforms = Callable[[jax.Array | int], jax.Array]  # Three for each step of a trajectory.


class Point(NamedTuple):
    position: jax.Array
    momentum: jax.Array
    lp: jax.Array
    gradient: jax.Array

    @property
    def energy(self) -> jax.Array:
        return (self.momentum**2).sum() / 2 - self.lp

    def moved(self, density: Density, step: jax.Array) -> "Point":
        momentum = self.momentum + step / 2 * (self.gradient + self.position)
        cos, sin = jnp.cos(step), jnp.sin(step)
        position = cos * self.position + sin * momentum
        lp, gradient = density(position)
        momentum = cos * momentum - sin * self.position + step / 2 * (gradient + position)
        return Point(position, momentum, lp, gradient)


class _Tree(NamedTuple):
    """A trajectory, as a binary tree whose leaves are numbered in the order of their making.

    Attributes
    ----------
    end, other : its two ends, each with its momentum pointing outwards. It grows at ``end``.
    total : the sum of the momenta, in that direction
    openings : for each unfinished subtree, its first momentum and the ``total`` before that
    chosen, weight : the draw from the finished doublings, and the log of their total weight
    candidate, new_weight : the same for the doubling that is under way
    """

    steps: jax.Array
    end: Point
    other: Point
    total: jax.Array
    openings: jax.Array
    chosen: Point
    weight: jax.Array
    candidate: Point
    new_weight: jax.Array
    acceptance: jax.Array
    diverging: jax.Array
    done: jax.Array


def nuts(
    density: Density, start: Point, step: jax.Array, jitter: jax.Array, uniforms: Uniforms
) -> tuple[Point, jax.Array]:
    """The multinomial no-U-turn sampler (Betancourt, 2017), one step in each turn of a loop."""
    step, energy = _off_resonance(step) * (0.95 + 0.1 * jitter), start.energy

    def grow(tree: _Tree) -> _Tree:
        n = tree.steps + 1
        direction, within, between = uniforms(n)
        opens, closes = n & (n - 1) == 0, n & (n + 1) == 0
        reverse = opens & (direction < 0.5)
        end, other = _either(reverse, (tree.other, tree.end), (tree.end, tree.other))
        before = jnp.where(reverse, -tree.total, tree.total)
        end = end.moved(density, step)
        total, error = before + end.momentum, _rise(end.energy, energy)
        new_weight = jnp.logaddexp(jnp.where(opens, -jnp.inf, tree.new_weight), -error)
        candidate = _either(jnp.log(within) < -error - new_weight, end, tree.candidate)

        # The subtree that starts at leaf n has the slot of n's number of binary ones. Those that
        # end there have the slots below it, down to that of the next leaf. Slot 0 is the whole.
        slot, lowest = jax.lax.population_count(n), jax.lax.population_count(n + 1) - 1
        openings = jax.lax.dynamic_update_index_in_dim(
            tree.openings, jnp.stack([end.momentum, before]), slot, 0
        )

        def examine(state: tuple) -> tuple:
            first, earlier = jax.lax.dynamic_index_in_dim(openings, state[0] - 1, keepdims=False)
            first = jnp.where(state[0] == 1, -other.momentum, first)
            span = total - earlier - (first + end.momentum) / 2
            return state[0] - 1, ((span * first).sum() <= 0) | ((span * end.momentum).sum() <= 0)

        slot, turned = jax.lax.while_loop(lambda s: (s[0] > lowest) & ~s[1], examine, (slot, False))
        diverging = error > _DIVERGENCE
        whole = closes & (slot == 0) & ~diverging
        return _Tree(
            n,
            end,
            other,
            total,
            openings,
            _either(whole & (jnp.log(between) < new_weight - tree.weight), candidate, tree.chosen),
            jnp.where(closes, jnp.logaddexp(tree.weight, new_weight), tree.weight),
            candidate,
            new_weight,
            tree.acceptance + jnp.exp(-jnp.maximum(error, 0)),
            diverging,
            diverging | turned | (n == MAX_STEPS) | (step == 0),
        )

    zero, no, back = jnp.zeros_like(energy), jnp.bool(False), start._replace(momentum=-start[1])
    openings = jnp.zeros((MAX_STEPS.bit_length() + 1, 2, len(start.position)), zero.dtype)
    tree = _Tree(
        jnp.int32(0), start, back, start[1], openings, start, zero, start, zero, zero, no, no
    )
    tree = jax.lax.while_loop(lambda tree: ~tree.done, grow, tree)
    return _drawn(tree.chosen, tree.diverging, tree.acceptance / tree.steps, tree.steps, step)


def hmc(
    density: Density, start: Point, step: jax.Array, jitter: jax.Array, uniforms: Uniforms
) -> tuple[Point, jax.Array]:
    """A trajectory of about a quarter of an orbit, after which a normal's draws are independent.

    Its length follows from ``jitter``, which a batch of chains shares so as to move in lockstep.
    """
    length = jnp.pi / 2 * (0.8 + 0.6 * jitter)
    steps = jnp.where(step > 0, jnp.minimum(jnp.ceil(length / step), MAX_STEPS), 1).astype("i4")
    step = jnp.minimum(step, length / steps)
    end = jax.lax.fori_loop(0, steps, lambda _, point: point.moved(density, step), start)
    error = _rise(end.energy, start.energy)
    acceptance = jnp.exp(-jnp.maximum(error, 0))
    chosen = _either(uniforms(1)[0] < acceptance, end, start)
    return _drawn(chosen, error > _DIVERGENCE, acceptance, steps, step)


def _drawn(point: Point, *rest: jax.Array) -> tuple[Point, jax.Array]:
    return point, jnp.array([point.lp, point.energy, *rest], point.lp.dtype)


def _rise(energy: jax.Array, before: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(energy), energy - before, 2 * _DIVERGENCE)


def _either[T](condition: jax.Array, one: T, other: T) -> T:
    return jax.tree.map(partial(jax.lax.select, condition), one, other)


def _off_resonance(step: jax.Array) -> jax.Array:
    """The nearby step size at which a trajectory ends well inside a standard normal's U-turn.

    Trajectories have 2^k - 1 steps, and look turned only between half an orbit (pi) and a whole
    one. If one falls just short of half, every doubling falls just past a whole number of orbits,
    and the sampler runs to its maximum depth. Smaller steps mean a posterior without such orbits.
    """
    steps = 2 ** jnp.maximum(jnp.ceil(jnp.log2(1.1 * jnp.pi / step + 1)), 2) - 1
    return jnp.where(steps > 31, step, jnp.clip(step * steps, 1.1 * jnp.pi, 1.25 * jnp.pi) / steps)
