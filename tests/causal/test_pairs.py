"""The direction between two variables."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import bayes_transfer as bt
from bayes_transfer.causal import learned, location_scale
from bayes_transfer.causal.pairs import METHODS
from bayes_transfer.causal.samples import standardised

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
def test_accurate_and_calibrated_on_new_simulations(method):
    pairs = (bt.causal.simulate_pair(300, seed) for seed in range(10_000, 10_100))
    right = np.array([direction(*pair, method=method).probability for pair in pairs])
    accuracy, confidence = np.mean(right > 0.5), np.maximum(right, 1 - right).mean()
    assert accuracy > (0.55 if method == "anm" else 0.68)
    assert abs(accuracy - confidence) < 0.1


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


def test_the_evidence_agrees_with_importance_sampling():
    x, y = standardised(np.array(cubic(500)))
    design = location_scale.Design.of(len(x), x)
    peak = location_scale.find_peak(y, design)
    scores = location_scale._Point(y, design, peak.coefficients).scores()
    covariance = np.linalg.inv(scores.T @ scores + np.diag(peak.deviations**-2))
    proposal = stats.multivariate_t(peak.coefficients, covariance, df=10, seed=0)
    draws = proposal.rvs(3000)
    weights = [location_scale._Point(y, design, draw).log_likelihood for draw in draws]
    weights += stats.norm.logpdf(draws, 0, peak.deviations).sum(axis=1) - proposal.logpdf(draws)
    assert peak.log_evidence == pytest.approx(special.logsumexp(weights, b=1 / 3000), abs=5)
    assert peak.log_density - peak.log_evidence > 30  # What the integral has to account for.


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
