"""The direction between two variables."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import bayes_transfer as bt
from bayes_transfer.causal import learned
from bayes_transfer.causal.pairs import METHODS

direction = bt.causal.direction


def cubic(rows=400, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, rows))
    return x, x + x**3 + noise


def textbook(kind, rng, rows=1000):
    x, noise = rng.normal(size=(2, rows))
    flat, other = rng.uniform(-1, 1, (2, rows))
    return {
        "cubic": (x, x**3 + x + noise),
        "parabola": (flat, flat**2 + 0.2 * other),
        "growing noise": (x, np.tanh(x) + 0.4 * np.exp(x / 2) * noise),
        "linear, uniform": (flat, flat + other),
        "linear, Gaussian": (x, rng.uniform(0.3, 3) * x + noise),
        "independent": (np.exp(x), flat),
        "independent, wild": np.tan(np.pi / 2 * np.array([flat, other])),
    }[kind]


@pytest.mark.parametrize("kind", ["cubic", "parabola", "growing noise", "linear, uniform"])
def test_identifiable_models_are_found(kind):
    rng = np.random.default_rng(0)
    assert [direction(*textbook(kind, rng)).verdict for _ in range(3)] == 3 * ["x causes y"]


@pytest.mark.parametrize("rows", [60, 1000])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("linear, Gaussian", "linear and Gaussian"),
        ("independent", "independent"),
        ("independent, wild", "independent"),
    ],
)
def test_what_cannot_be_known_is_undecided(kind, reason, rows):
    rng = np.random.default_rng(0)
    for result in (direction(*textbook(kind, rng, rows)) for _ in range(4)):
        assert result.verdict == "undecided"
        assert abs(result.probability - 0.5) < 0.1
        assert rows < 100 or reason in repr(result)


@pytest.mark.parametrize("method", METHODS)
def test_accurate_and_not_overconfident_on_new_simulations(method):
    pairs = (bt.causal.simulate_pair(300, seed) for seed in range(10_000, 10_100))
    right = np.array([direction(*pair, method=method).probability for pair in pairs])
    accuracy, confidence = np.mean(right > 0.5), np.maximum(right, 1 - right).mean()
    assert accuracy > (0.7 if method == "anm" else 0.8)
    # Half of the calibration rests on real pairs, which are harder, so it errs towards doubt here.
    assert -0.03 < accuracy - confidence < 0.15


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(6))
def test_swaps_units_and_row_order(method, seed):
    rng = np.random.default_rng(seed)
    x, y = bt.causal.simulate_pair(4000 if seed == 0 else 150, rng)
    x = x.round(1) if seed % 2 else x

    def chance(x, y):
        return direction(x, y, method=method, random_state=seed).probability

    forward, backward, order = chance(x, y), chance(y, x), rng.permutation(len(x))
    assert (backward, 1 - backward) == (1 - forward, forward)
    assert chance(x[order], y[order]) == forward
    assert chance(1e8 * x + 3e8, 5e-8 - 1e-8 * y) == pytest.approx(forward, abs=1e-6)


def test_the_numpy_fit_is_a_peak_of_the_pymc_model():
    result = direction(*cubic(150)[::-1])
    fits, swapped = result._fits
    model, first = result.model("y"), int(not swapped)
    peaks = (
        fits.causes[first],
        max(fits.effects[first], fits.additive[first], key=lambda peak: peak.log_evidence),
    )
    start, logp = model.initial_point(), model.compile_logp(mode="FAST_COMPILE")
    assert logp(start) == pytest.approx(sum(peak.log_density for peak in peaks))
    assert result.log_evidence["y causes x"] == pytest.approx(sum(p.log_evidence for p in peaks))
    rng = np.random.default_rng(0)
    for _ in range(10):
        assert logp({k: v + rng.normal(0, 0.02, v.shape) for k, v in start.items()}) < logp(start)


def bridge_sampling(log_density, draws, rng):
    """The log of a density's integral from its draws (Meng and Wong, 1996), by a normal bridge."""
    fitting, draws = draws[::2], draws[1::2]
    normal = stats.multivariate_normal(fitting.mean(axis=0), np.cov(fitting.T), seed=rng)
    own, proposed = (
        np.array([*map(log_density, points)]) - normal.logpdf(points)
        for points in (draws, normal.rvs(len(draws)))
    )
    return optimize.brentq(
        lambda total: special.expit(proposed - total).sum() - special.expit(total - own).sum(),
        proposed.min(),
        own.max(),
    )


def test_the_fast_evidence_is_that_of_the_sampled_pymc_model():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    result, sampled = direction(x, np.tanh(x) + 0.3 * np.exp(x / 3) * noise), []
    for cause in "xy":
        model = result.model(cause)
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        posterior = pm.sample(700, tune=200, model=model, random_seed=0, **options).posterior
        names, logp = [variable.name for variable in model.free_RVs], model.compile_logp()
        parts = [posterior[name].to_numpy()[0] for name in names]
        ends = np.cumsum([part.shape[1] for part in parts])[:-1]

        def log_density(point, names=names, logp=logp, ends=ends):
            return logp(dict(zip(names, np.split(point, ends), strict=True)))

        draws = np.hstack(parts)
        sampled.append(bridge_sampling(log_density, draws, np.random.default_rng(0)))
        assert log_density(draws.mean(axis=0)) - sampled[-1] > 20  # What the integral accounts for.
    fast = result.log_evidence[["x causes y", "y causes x"]].to_numpy()
    np.testing.assert_allclose(fast, sampled, atol=3)
    np.testing.assert_allclose(np.diff(fast), np.diff(sampled), atol=2)


def test_a_common_cause_is_told_from_a_direction():
    chances = {
        common: np.array(
            [
                direction(
                    *bt.causal.simulate_pair(400, seed, common_cause=common),
                    method="rcc",
                    common_cause=True,
                ).probabilities
                for seed in range(20_000, 20_100)
            ]
        )
        for common in (False, True)
    }
    np.testing.assert_allclose(chances[True].sum(axis=1), 1)
    assert np.mean(chances[True][:, 2, None] > chances[False][:, 2]) > 0.7
    assert np.mean([2 * chances[False][:, 2], chances[True][:, 2]]) / 1.5 == pytest.approx(
        1 / 3, abs=0.07
    )


def test_the_third_answer_is_symmetric_and_leaves_the_odds_of_the_directions():
    x, y = cubic()
    forward, backward = (direction(*pair, common_cause=True) for pair in ((x, y), (y, x)))
    assert forward.probabilities.tolist() == backward.probabilities.iloc[[1, 0, 2]].tolist()
    assert forward.probability == direction(x, y).probability
    gaussian = direction(*textbook("linear, Gaussian", np.random.default_rng(0)), common_cause=True)
    np.testing.assert_allclose(gaussian.probabilities, 1 / 3, atol=0.03)
    assert "of a common cause 0.3" in repr(gaussian)


def test_no_sign_counts_against_the_direction_that_it_points_to():
    assert all(learned.shipped().calibration[method].min() >= 0 for method in METHODS)


def test_growth_curves_are_decided():
    rng, age = np.random.default_rng(0), np.repeat(np.arange(1, 13), 15)
    for _ in range(3):
        size = rng.lognormal(0, 0.15, len(age)) / (1 + np.exp((6 - age) / 2))
        assert direction(age, size).verdict == "x causes y"


def test_the_mean_embedding_is_that_of_a_gaussian_kernel():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 2, 30))
    frequencies = rng.normal(size=400)
    a, b = (learned.mean_embedding(*pair, frequencies)[1:, 1:] for pair in (first, second))
    kernel = np.exp(-np.square(first[:, :, None] - second[:, None]).sum(axis=0) / 2)
    assert (a * b).sum() / 400**2 == pytest.approx(kernel.mean(), rel=0.1)


def test_ties_gaps_and_exact_relations():
    x, y = cubic()
    assert direction(np.round(4 * x).astype(int), np.round(y).astype("f4")).probability > 0.5
    with pytest.warns(UserWarning, match="2 row"):
        gappy = direction([*x, np.nan, 1], [*y, 1, None])
    assert gappy.probability == direction(x, y).probability
    assert direction(x, np.sin(3 * x)).verdict == "x causes y"
    assert 0 < direction(np.r_[x, 1e9], np.r_[np.maximum(y, 3), 3]).probability < 1
    for pair in [(x, 1.8 * x + 32), (x > 0, y), (np.r_[x, y], np.r_[y, x])]:
        assert (direction(*pair).probability, direction(*pair).verdict) == (0.5, "undecided")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones(50), range(50), "x has the same value"),
        (range(10), range(10), "at least 20"),
        (range(30), range(31), "30 values and y has 31"),
        (range(30), [*range(29), np.inf], "infinite.*row 29"),
        (pd.Series([*range(29), "high"], name="dose"), range(30), "dose must be numeric.*'high'"),
        (np.ones((30, 30)), np.ones((30, 30)), "pass a proxy"),
        ("virus", "fever", "pass a proxy"),
    ],
)
def test_bad_columns(x, y, message):
    with pytest.raises(ValueError, match=message):
        direction(x, y)


def test_names_reach_the_words_and_the_plot():
    x, y = cubic()
    result = direction(pd.Series(y, name=r"$\cost$"), pd.Series(x, name="dose"))
    assert result.verdict == "y causes x"
    assert repr(result).startswith(r"dose causes $\cost$, with probability 0.9")
    ax = result.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), np.c_[y, x])


def test_a_row_of_sums_and_a_code_are_left_out():
    rng = np.random.default_rng(0)
    dose = rng.uniform(1, 4, 200)
    response = np.tanh(dose) + 0.05 * rng.normal(size=200)
    x, y = np.r_[dose, -999], np.r_[response, 1]
    with pytest.warns(UserWarning) as caught:
        result = bt.causal.direction(np.r_[x, x.sum()], np.r_[y, y.sum()])
    said = " ".join(str(warning.message) for warning in caught)
    assert "row 201" in said and "holds -999" in said
    assert result.probability == bt.causal.direction(dose, response).probability


def test_rounding_the_effect_does_not_make_it_the_cause():
    """A fiftieth of a standard deviation hides nothing, but leaves a fifth of the values."""
    moves = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=1000)
        y = x + 0.15 * np.sin(2 * x) + rng.logistic(size=1000) / 2
        odds = [direction(x, v).probability for v in (y, np.round(50 * y / y.std()))]
        moves.append(odds[1] - odds[0])
    assert abs(np.mean(moves)) < 0.02
