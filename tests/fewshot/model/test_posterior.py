"""The reduced model and its sampler, against independent answers."""

from dataclasses import replace
from functools import cache

import arviz as az
import jax
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from bayes_transfer.fewshot import fitting
from bayes_transfer.fewshot.centres.discriminant import solve_scatter
from bayes_transfer.fewshot.centres.scatter import effective_dimension
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.model.hyperpriors import shipped_priors
from bayes_transfer.fewshot.model.posing import Posed, loadings_for
from bayes_transfer.fewshot.model.temperature import NULL, Marginal, TemperaturePrior, transported
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.options import Options
from tests.reference import fast_logits, plain_logits, plain_model
from tests.samples import embeddings


@cache
def unequal_fit(inference="auto"):
    X, y, new, _ = embeddings(np.random.default_rng(0), [12, 7, 3, 2, 1], 40, 2, separation=0.5)
    return bt.FewShotClassifier(None, inference=inference, random_state=0).fit(X, y), new


@cache
def plain_posterior():
    with jax.enable_x64():
        return pm.sample(
            model=plain_model(unequal_fit()[0]),
            nuts_sampler="numpyro",
            chains=1,
            draws=3000,
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )


@pytest.mark.parametrize("inference", ["auto", "nuts"])
def test_the_fast_path_agrees_with_pm_sample_on_the_plain_model(inference):
    """The fast path is padded, reduced to the span of the rows and sampled in float32."""
    (clf, new), plain = unequal_fit(inference), plain_posterior()
    rows = np.concatenate([new, clf._state.arrays.features[::3]])
    dims = ("chain", "draw", "sample", "class")
    ours, theirs = (
        xr.Dataset({"logits": (dims, logits), "temperature": idata["posterior"]["temperature"]})
        for logits, idata in (
            (fast_logits(clf, rows), clf._state.idata),
            (plain_logits(clf, plain, rows), plain),
        )
    )
    for method, statistic in (("mean", xr.Dataset.mean), ("sd", xr.Dataset.std)):
        error = np.hypot(az.mcse(ours, method=method), az.mcse(theirs, method=method))
        z = (statistic(ours, dims[:2]) - statistic(theirs, dims[:2])) / error
        assert abs(z).max().to_dataarray().max() < 4.5
    expected = special.softmax(theirs["logits"][:, :, : len(new)], axis=-1).mean(axis=(0, 1))
    np.testing.assert_allclose(clf.predict_proba(new), expected, atol=0.05)


def test_two_rows_have_about_the_correlation_that_all_directions_give():
    X, y, new, _ = embeddings(np.random.default_rng(0), [2] * 3, width=200)
    inputs = bt.FewShotClassifier(None, inference="laplace").fit(X, y)._state.inputs
    rows, data = inputs.discriminant.centre(inputs.embedding(new)), inputs(new)
    columns = np.hstack([data["design"], data["unseen_design"]])
    errors = columns @ columns.T - rows @ rows.T
    np.testing.assert_allclose(errors.diagonal(), 0, atol=1e-9)
    assert np.square(errors).mean() < 1 / 15  # That of so many random directions.


@pytest.mark.filterwarnings("ignore::bayes_transfer.ConvergenceWarning")
def test_simulation_based_calibration():
    """Talts et al. (2018), given the covariates; the log likelihood is one of the quantities."""
    fitted = unequal_fit()[0]._state
    rng, ranks, task = np.random.default_rng(0), [], fitted.arrays.task
    rows, prior = task.rows, task.temperature
    for _ in range(80):
        deviation = rng.normal(size=(rows["design"].shape[1], 4))
        null = rng.random() < prior.null
        temperature = rng.lognormal(
            *((prior.null_location, NULL[1]) if null else prior.as_array()[:2])
        )
        logits = rows["design"] @ deviation @ task.loadings.T + rows["offsets"]
        logits += temperature * rows["scores"]
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        likelihood = special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()

        marginal = Marginal.of(prior, rows["scores"], rows["offsets"], labels, np.ones(len(labels)))
        posed = Posed(replace(task, rows=rows | {"labels": labels}), fitted.inputs, marginal)
        idata, _ = fitting.fit(posed, fitted.coords, Changes(), Options(draws=125), rng)
        kept = idata.isel(draw=slice(None, None, 5), missing_dims="ignore")
        draws = kept["posterior"]["deviation"].to_numpy()
        pairs = [
            (kept["log_likelihood"]["label"].sum("example"), likelihood),
            (kept["posterior"]["temperature"], temperature),
            (draws[..., 0, 0], deviation[0, 0]),
            (np.square(draws).sum((2, 3)), np.square(deviation).sum()),
        ]
        ranks.append([(int((values < true).sum()) + rng.random()) / 101 for values, true in pairs])
    for quantity in np.transpose(ranks):
        assert stats.kstest(quantity, "uniform").pvalue > 0.002
        # Folded ranks show a posterior that is too wide or too narrow.
        assert stats.kstest(abs(2 * quantity - 1), "uniform").pvalue > 0.002


def test_the_transport_turns_a_normal_into_a_posterior_with_two_peaks():
    prior, nothing = TemperaturePrior(np.array(3.0), 0.3, 0.4), np.zeros((4, 2))
    coefficients = Marginal.of(prior, nothing, nothing, np.arange(4) % 2, np.ones(4)).transport()
    for level in (0.05, 0.2, 0.6, 0.8, 0.95):
        log, slope = transported(normal := stats.norm.ppf(level), coefficients, np)
        below = 0.4 * stats.norm.cdf(log, *NULL) + 0.6 * stats.norm.cdf(log, 3, 0.3)
        assert below == pytest.approx(level, abs=0.2)
        further = transported(normal + 1e-6, coefficients, np)[0]
        assert (further - log) / 1e-6 == pytest.approx(np.exp(slope), rel=1e-3)


def test_a_photo_or_a_class_more_compiles_nothing(fitted, task, caplog):
    X, y, new, _ = task
    clone(fitted).fit(X, y)  # Other tests may have pushed its programs out of memory.
    with jax.log_compiles():
        for rows, names in ((new[:1], ["ash"]), (new[:5], ["gum"] * 5)):
            clone(fitted).fit(np.r_[X, rows], np.r_[y, names])
    assert "Compiling" not in caplog.text


def test_isotropic_map_is_logistic_regression_with_the_weights_variance(resnet18):
    X, y, new, _ = embeddings(np.random.default_rng(0), [5] * 5, width=512)
    variance = resnet18.layer.weights.var(axis=0).mean()
    peer = LogisticRegression(alpha=1 / variance, fit_intercept=False, tol=1e-10).fit(3 * X, y)
    clf = bt.FewShotClassifier(prior="isotropic", literal=True, inference="map").fit(3 * X, y)
    np.testing.assert_allclose(clf.predict_proba(3 * new), peer.predict_proba(3 * new), atol=1e-4)


def test_loadings_give_the_prior_covariance_of_the_contrasts():
    sd, centring = np.array([0.3, 2, 1, 1.5]), np.eye(4) - 1 / 4
    loadings = loadings_for(sd, np.random.default_rng(0).normal(size=(4, 9)), np.arange(4))
    np.testing.assert_allclose(loadings @ loadings.T, centring * sd**2 @ centring)


@pytest.mark.parametrize("n", [12, 60])
def test_the_scatter_is_inverted_alike_from_either_side(n):
    rng = np.random.default_rng(0)
    residuals, means = rng.normal(size=(n, 30)) * 0.6 ** np.arange(30), rng.normal(size=(3, 30))
    scatter = residuals.T @ residuals
    expected = means @ np.linalg.inv(np.eye(30) + scatter / (0.5 * np.trace(scatter) / n))
    np.testing.assert_allclose(solve_scatter(residuals, means, n), expected)


def test_effective_dimension_of_a_known_spectrum():
    variances = 1 / np.arange(1, 201)
    rows = 5 + np.random.default_rng(0).normal(size=(1000, 200)) * np.sqrt(variances)
    expected = variances.sum() ** 2 / np.square(variances).sum()
    assert effective_dimension(rows, 200) == pytest.approx(expected, rel=0.1)
    assert effective_dimension(rows[:150], 200) == pytest.approx(expected, rel=0.2)


def test_held_out_scores_know_nothing_of_random_labels_even_with_copies(fitted):
    rng, accuracy = np.random.default_rng(0), []
    embedding = fitted._state.inputs.embedding
    for _ in range(30):
        X, y = np.tile(rng.normal(size=(16, 64)), (2, 1)), np.arange(32) % 4
        accuracy.append(np.mean(Support.fit(X, y, embedding).scores.argmax(axis=1) == y))
    assert np.mean(accuracy) == pytest.approx(1 / 4, abs=0.06)


@pytest.mark.parametrize(
    ("card", "width"), [("resnet18", 512), ("resnet50", 2048), ("dinov2-small", 384)]
)
def test_each_card_fits_features_of_its_width(card, width):
    X, y, new, truth = embeddings(np.random.default_rng(0), [5] * 5, width=width)
    assert shipped_priors(card).nuisance.shape == (64, width)
    assert bt.FewShotClassifier(card, inference="map").fit(X, y).score(new, truth) > 0.8


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("separation", [0.3, 1.5])
def test_both_modes_of_the_temperature_get_their_weight(separation):
    """With six labels, importance sampling from the prior is exact enough."""
    X, y, _, _ = embeddings(np.random.default_rng(1), [3, 3], separation=separation)
    clf, rng = bt.FewShotClassifier(None, random_state=0).fit(X, y), np.random.default_rng(0)
    task, n = clf._state.arrays.task, 100_000
    prior, rows = task.temperature, task.rows
    null = rng.random(n) < prior.null
    logs = rng.normal(
        *np.where(null, [[prior.null_location], [NULL[1]]], [[prior.location], [prior.scale]])
    )
    noise = rows["design"] @ rng.normal(size=(n, rows["design"].shape[1], 1)) @ task.loadings.T
    logits = np.exp(logs)[:, None, None] * rows["scores"] + noise + rows["offsets"]
    weights = special.softmax(special.log_softmax(logits, axis=2)[:, range(6), y].sum(axis=1))
    expected = weights @ (logs < 1.5)
    assert 0.02 < expected < 0.98
    found = (np.log(clf.idata_["posterior"]["temperature"]) < 1.5).mean()
    assert float(found) == pytest.approx(
        expected, abs=4 * np.sqrt(expected * (1 - expected) / 1500)
    )


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize(("seed", "signal", "mass"), [(1, 0.16, 0.155), (0, 0.2, 0.2)])
def test_chains_cross_to_a_mode_that_only_the_deviations_of_many_classes_make(seed, signal, mass):
    """The mode's mass is from 32,000 draws. One chain's estimate has a standard error of 0.02."""
    X, y, _, _ = embeddings(np.random.default_rng(seed), [5] * 15, 384, separation=signal)
    posterior = bt.FewShotClassifier("minilm", random_state=0).fit(X, y).idata_["posterior"]
    low = (posterior["temperature"] < 5).mean("draw")
    np.testing.assert_allclose(low, mass, atol=0.09)
