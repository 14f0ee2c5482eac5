"""Each kernel's moments, with enough draws to show an error of 1% in a variance."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from bayes_transfer.inference.compiling.devices import gpus
from bayes_transfer.inference.mcmc import chains, kernels
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer

SHAPE = 5
needs_gpu = pytest.mark.skipif(not gpus(), reason="JAX finds no GPU.")


def known(centre):
    with pm.Model() as model:
        pm.Normal("normal", pm.Data("centre", centre), shape=len(centre))
        pm.Gamma("gamma", SHAPE, 1, shape=len(centre))
    return model


@pytest.mark.parametrize("kernel", ["nuts", "hmc"])
@pytest.mark.parametrize("single", [False, True], ids=["float64", "float32"])
@pytest.mark.parametrize("where", ["alone", "batched", pytest.param("cuda", marks=needs_gpu)])
def test_the_moments_are_those_of_the_target(kernel, single, where, monkeypatch):
    if where == "batched":  # As on a GPU.
        monkeypatch.setattr(chains, "_batches", lambda count, *_: np.arange(count)[None])
    recipe = Recipe(known, {"centre": np.zeros(5)}, standardised=single)
    device = "cuda" if where == "cuda" else "cpu"
    options = Options(kernel, 50_000, chains=4, device=device, progressbar=False)
    posterior = infer(recipe, options, np.random.default_rng(0))["posterior"]
    assert posterior["normal"].dtype == ("float32" if single else "float64")
    spread = special.polygamma(1, SHAPE) ** 0.5
    logs = (np.log(posterior["gamma"]) - special.digamma(SHAPE)) / spread
    for white in (posterior["normal"].to_numpy(), logs.to_numpy()):
        for power, expected in ((1, 0), (2, 1)):
            means = (white.astype(float) ** power).reshape(200, -1).mean(axis=1)  # Of batches.
            error = stats.sem(means)
            assert error < 0.004 and abs(means.mean() - expected) < 3.5 * error
        between_chains = np.corrcoef(white.reshape(4, -1) ** 2)[np.triu_indices(4, 1)]
        np.testing.assert_allclose(between_chains, 0, atol=0.03)


def banana(x):
    """The first coordinate is Normal(0, 3), and the second is normal around a curve."""
    return -((x[0] / 3) ** 2) / 2 - (x[1] - x[0] ** 2 / 9) ** 2 / 0.5


def one_draw_from_each(kernel, step, count):
    """Exact draws from the banana, with their momenta and uniform numbers, and where they lead."""
    rng, density = np.random.default_rng(0), jax.value_and_grad(banana)
    first, second, *momenta = rng.normal(size=(4, count))
    given = np.c_[3 * first, first**2 + second / 2], np.array(momenta).T
    given += (rng.random((count, 128, 3), "f4"),)

    def draw(position, momentum, uniforms):
        start = kernels.Point(position, momentum, *density(position))
        return kernel(density, start, jnp.array(step), 0.5, lambda n: uniforms[n % 128])

    with jax.enable_x64():
        point, statistics = jax.jit(jax.vmap(draw))(*given)
    return given, np.array(point.position), np.array(statistics)


@pytest.mark.parametrize("kernel", [kernels.nuts, kernels.hmc])
def test_a_draw_leaves_a_curved_target_unchanged_however_rough_the_steps(kernel):
    (before, *_), after, statistics = one_draw_from_each(kernel, 0.7, 60_000)
    assert 0.4 < statistics[:, 3].mean() < 0.9 and (after != before).mean() > 0.5
    for white in (after[:, 0] / 3, 2 * (after[:, 1] - after[:, 0] ** 2 / 9)):
        assert stats.kstest(white, "norm").pvalue > 0.01
        assert white.var() == pytest.approx(1, abs=0.02)


def test_trajectories_end_where_the_recursive_rule_ends_them():
    step = 0.09

    def turned(momenta):
        span = np.sum(momenta, axis=0) - (momenta[0] + momenta[-1]) / 2
        return min(span @ momenta[0], span @ momenta[-1]) <= 0

    def subtree(x, p, step, leaves, made):
        """Its last position and its momenta, or None once any part has turned."""
        if leaves == 1:
            for turn in (step, 0):
                bend = 4 * (x[1] - x[0] ** 2 / 9)
                p = p + step / 2 * (x + np.array([x[0] * (2 * bend - 1) / 9, -bend]))
                x, p = np.cos(turn) * x + np.sin(turn) * p, np.cos(turn) * p - np.sin(turn) * x
            made.append(x)
            return x, [p]
        near = subtree(x, p, step, leaves // 2, made)
        far = near and subtree(near[0], near[1][-1], step, leaves // 2, made)
        return None if not far or turned(near[1] + far[1]) else (far[0], near[1] + far[1])

    given, after, statistics = one_draw_from_each(kernels.nuts, step, 100)
    for x, p, uniforms, drawn, steps in zip(*given, after, statistics[:, 4], strict=True):
        ends, momenta, made, sign = {1: x, -1: x}, [p], [x], 1
        while len(momenta) == 1 or not turned(momenta):
            sign *= -1 if uniforms[len(momenta) % 128, 0] < 0.5 else 1
            outer = momenta[::sign]
            if not (new := subtree(ends[sign], outer[-1], sign * step, len(momenta), made)):
                break
            ends[sign], momenta = new[0], (outer + new[1])[::sign]
        assert steps == len(made) - 1
        assert np.abs(np.array(made[: len(momenta)]) - drawn).max(axis=1).min() < 1e-8
    assert len(set(statistics[:, 4])) > 6


@needs_gpu
def test_a_small_model_is_sampled_where_jax_has_only_the_gpu():
    program = """
import pymc as pm, bayes_transfer as bt
with pm.Model():
    pm.Normal("x", 3)
    assert abs(bt.sample(random_state=0)["posterior"]["x"].mean() - 3) < 0.1
"""
    environment = os.environ | {"JAX_PLATFORMS": "cuda"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
