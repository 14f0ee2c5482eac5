"""Each kernel's moments, with enough draws to show an error of 1% in a variance."""

import os
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from bayes_transfer.inference.compiling.devices import gpus
from bayes_transfer.inference.mcmc import chains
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
