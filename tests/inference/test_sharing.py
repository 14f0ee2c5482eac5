"""Models that differ only in their constants share their programs, and no others do."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import bayes_transfer as bt
from bayes_transfer.inference import mode
from bayes_transfer.inference.compiling.compiled import compiled
from bayes_transfer.inference.compiling.translation import Translation
from bayes_transfer.inference.options import Options


def recursion(x, rate):
    step = lambda new, last, x: rate * last + x * new  # noqa: E731
    return pytensor.scan(step, [x], [x[0]], [x[1]], return_updates=False)


PRIORS = {
    "normal": lambda a, b: pm.Normal("x", a, b, shape=3),
    "laplace": lambda a, b: pm.Laplace("x", a, b, shape=3),
    "gamma": lambda a, b: pm.Gamma("x", a, b, shape=3),
    "beta": lambda a, b: pm.Beta("x", a, b, shape=3),
    "truncated": lambda a, b: pm.TruncatedNormal("x", a, b, lower=-a - 1, shape=3),
    "dirichlet": lambda a, b: pm.Dirichlet("x", np.array([a, b, 4.5])),
}
TERMS = {
    "plain": lambda x: x,
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "reversed": lambda x: x[::-1],
    "less first": lambda x: x - x[0],
    "less second": lambda x: x - x[1],
    "first less": lambda x: x[0] - x,
    "rows": lambda x: pt.outer(x, pt.exp(x / 9)).sum(axis=0),
    "columns": lambda x: pt.outer(x, pt.exp(x / 9)).sum(axis=1),
    "slow loop": lambda x: recursion(x, 0.3),
    "fast loop": lambda x: recursion(x, 0.4),
}
LIKELIHOODS = {
    "normal": lambda mean, y: pm.Normal("y", mean, 3, observed=y + 0.5),
    "poisson": lambda mean, y: pm.Poisson("y", pt.exp(mean / 9), observed=y),
    "bernoulli": lambda mean, y: pm.Bernoulli("y", logit_p=mean / 9, observed=y % 2),
    "classes": lambda mean, y: pm.Categorical(
        "y", logit_p=mean[:, None] * [0, 1, 3], observed=y % 3
    ),
}
STRUCTURES = [*itertools.product(PRIORS, TERMS, LIKELIHOODS)]


def build(prior, term, likelihood, rng):
    """Its priors' numbers may be whole or not, and equal or not."""
    a, b = ([1, 2, 2, 2.5, 0.7][i] for i in rng.integers(5, size=2))
    with pm.Model() as model:
        mean = TERMS[term](PRIORS[prior](a, b))[rng.integers(3, size=8)]
        LIKELIHOODS[likelihood](mean * pm.Data("w", rng.normal(size=8)), rng.integers(5, size=8))
    return model


def lifted(model):
    return Translation(model, from_zero=False).lift(omit=())


def test_two_models_have_one_digest_if_and_only_if_they_have_one_structure():
    rng, structures = np.random.default_rng(0), {}
    some = [STRUCTURES[i] for i in rng.permutation(len(STRUCTURES))[:20]]
    for structure in 2 * [*some, *(("normal", term, "normal") for term in TERMS)]:
        structures.setdefault(lifted(build(*structure, rng)).digest, set()).add(structure)
    assert None not in structures and all(len(same) == 1 for same in structures.values())
    assert len(structures) == len(set.union(*structures.values()))


@pytest.mark.parametrize("seed", range(6))
def test_a_shared_program_gives_each_model_the_density_that_pymc_does(seed, caplog):
    rng = np.random.default_rng(seed)
    structure = [*PRIORS][seed], [*TERMS][2 * seed], [*LIKELIHOODS][seed % 4]
    for _ in range(3):
        model = build(*structure, rng)
        caplog.clear()
        with jax.log_compiles(), compiled(model, Options()) as target:
            position = rng.normal(size=len(target.start))
            energy = mode.energies(target, position[None])[0]
        expected = model.logp().eval({model.value_vars[0]: position}, mode=Mode("py", None))
        assert -energy[0] == pytest.approx(expected, rel=1e-6)
    assert "Compiling" not in caplog.text


def with_a_gap(y, gap):
    pm.Normal("y", pm.Normal("mean"), observed=np.where(np.arange(4) == gap, np.nan, y))


def with_dimensions(y, gap):
    pm.modelcontext(None).add_coord("row", range(4))
    pmd.Normal("y", pmd.Normal("mean", gap), observed=pmd.Data("data", y, dims="row"))


def with_neighbours(y, gap):
    neighbours = np.roll(np.eye(4, k=1) + np.eye(4, k=-1), gap, (0, 1))
    pm.CAR("y", np.zeros(4), neighbours, pm.Beta("alpha", 2, 2), 1, observed=y)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("define", [with_a_gap, with_dimensions, with_neighbours])
def test_data_that_pymc_turns_into_other_forms_are_arguments_too(define):
    digests = set()
    for gap in (1, 2):
        with pm.Model() as model:
            define(np.random.default_rng(gap).normal(size=4), gap)
        with compiled(model, Options()) as target:
            energy = mode.energies(target, target.start[None])[0]
        assert -energy[0] == pytest.approx(
            model.compile_logp(mode=Mode("py", "fast_compile"))(model.initial_point())
        )
        digests.add((lifted(model).digest, lifted(model).private))
    assert len(digests) == 1 and not digests.pop()[1]


def test_sites_that_are_numbered_from_one_are_not_read_as_their_neighbours():
    with pm.Model(coords={"site": ["a", "b"]}), pytest.raises(IndexError, match="2 is out of"):
        pm.Normal("y", pm.Normal("x", dims="site")[pm.Data("index", [1, 2])], observed=[0, 1])
        bt.sample()


def test_an_operation_of_the_users_own_is_never_shared():
    for factor in (2, 5):
        with pm.Model():
            scaled = pytensor.wrap_jax(lambda x, factor=factor: factor * x)
            pm.Normal("y", scaled(pm.Flat("x")), observed=10)
            found = bt.sample(inference="map")["posterior"]["x"].item()
        assert found == pytest.approx(10 / factor, rel=1e-5)


def test_the_forms_that_keep_a_density_finite_are_kept():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 1000)
        pm.Potential("tails", pt.log(1 - pm.math.sigmoid(x)) - pt.log(1 + pt.exp(x)))
        pm.Uniform("half_open", 0, 1, default_transform=pm.distributions.transforms.Interval(0, 1))
    with compiled(model, Options()) as target:
        energy, gradient = mode.energies(target, np.array([[900.0, 0]]))
    assert np.isfinite(energy) and gradient[0, 0] == pytest.approx(2, abs=0.01)


def test_no_data_reach_the_disk(empty_cache):
    values, rate = np.random.default_rng(0).normal(size=6), 0.123456789

    def stored(term):
        with pm.Model():
            x = pm.Normal("x", values[0], shape=3)
            pm.Normal("y", term(x) * values[:3], observed=values[3:])
            bt.sample(inference="laplace")
        return b"".join(path.read_bytes() for path in empty_cache.rglob("*") if path.is_file())

    # A mask of a matrix and a constant within a loop cannot be arguments.
    assert not stored(lambda x: recursion(x, rate))
    assert not stored(lambda x: pt.outer(x, x)[np.eye(3) > 0].sum())
    content = stored(lambda x: x * rate)
    assert content and not any(number.tobytes() in content for number in np.r_[values, rate])


def test_the_next_process_compiles_nothing_for_other_data(empty_cache):
    program = """
import sys, jax, numpy as np, pymc as pm, bayes_transfer as bt
scale, y = float(sys.argv[1]), np.array([1.0, 2.0]) * float(sys.argv[1])
if scale == 3:
    jax.stages.Lowered.compile = None
with pm.Model():
    noise = pm.Normal("log_noise", 0, 1e-3)
    pm.MvNormal("y", pm.Normal("x", 0, scale, shape=2), np.eye(2) * pm.math.exp(noise), observed=y)
    drawn = bt.sample(random_state=0, progressbar=False)["posterior"]["x"]
np.testing.assert_allclose(drawn.mean(["chain", "draw"]), y / (1 + scale**-2), atol=0.06)
"""
    for scale in ("0.7", "3"):
        subprocess.run([sys.executable, "-c", program, scale], env=os.environ, check=True)
