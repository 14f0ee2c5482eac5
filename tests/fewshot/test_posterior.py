"""The reduced model and its sampler, against independent answers."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from bayes_transfer.inference.fit import fit
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from bayes_transfer.fewshot.discriminant import _solve_scatter
from bayes_transfer.fewshot.head import Head
from bayes_transfer.fewshot.priors import shipped_priors
from bayes_transfer.fewshot.support import Support, _effective_dimension
from bayes_transfer.inference.compiled import compile_once
from tests.reference import fast_logits, plain_logits, plain_model
from tests.samples import embeddings

PRIORS = ["hierarchical", "isotropic"]


def unequal_fit(prior):
    """Features of resnet18's width, in a 40-dimensional subspace for the plain sampler's sake."""
    rng = np.random.default_rng(0)
    X, y, new, _ = embeddings(rng, [12, 7, 3, 2, 1], width=40, queries=2, separation=0.5)
    lift = 8 * np.linalg.qr(rng.normal(size=(512, 40)))[0].T
    return bt.FewShotClassifier(prior=prior, random_state=0).fit(X @ lift, y), new @ lift


@pytest.mark.parametrize("prior", PRIORS)
def test_the_fast_path_agrees_with_pm_sample_on_the_plain_model(prior):
    clf, new = unequal_fit(prior)
    plain = pm.sample(
        model=plain_model(clf),
        nuts_sampler="nutpie",
        chains=4,
        draws=750,
        tune=300,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )
    rows = np.concatenate([new, clf._fitted.features[::3]])
    dims = ("chain", "draw", "sample", "class")
    ours, theirs = (
        xr.Dataset({"logits": (dims, logits)})
        for logits in (fast_logits(clf, rows), plain_logits(clf, plain, rows))
    )
    if prior == "hierarchical":
        ours["temperature"] = (dims[:2], clf.idata_["posterior"]["temperature"].to_numpy())
        theirs["temperature"] = (dims[:2], plain["posterior"]["temperature"].to_numpy())
    for method, statistic in (("mean", xr.Dataset.mean), ("sd", xr.Dataset.std)):
        error = np.hypot(az.mcse(ours, method=method), az.mcse(theirs, method=method))
        z = (statistic(ours, dims[:2]) - statistic(theirs, dims[:2])) / error
        assert abs(z).max().to_dataarray().max() < 4.5
    expected = special.softmax(theirs["logits"][:, :, : len(new)], axis=-1).mean(axis=(0, 1))
    np.testing.assert_allclose(clf.predict_proba(new), expected, atol=0.05)


@pytest.mark.filterwarnings("ignore::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("prior", PRIORS)
def test_simulation_based_calibration(prior):
    """Talts et al. (2018), given the covariates; the log likelihood is one of the quantities."""
    task = unequal_fit(prior)[0]._posterior.task
    rng, ranks, data = np.random.default_rng(0), [], task.data
    for _ in range(150):
        deviation = rng.normal(size=(data["design"].shape[1], 4))
        logits = data["design"] @ deviation @ data["loadings"].T + data["log_counts"]
        truth = {"deviation": [deviation[0, 0], deviation[3, 2], np.square(deviation).sum()]}
        if task.hierarchical:
            truth["temperature"] = [rng.lognormal(*data["temperature_prior"])]
            logits += truth["temperature"][0] * data["scores"]
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        likelihood = special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()

        idata = fit(
            compile_once(task.build, data), data=data | {"labels": labels}, draws=125, rng=rng
        )
        kept = idata.isel(draw=slice(None, None, 5), missing_dims="ignore")
        draws = kept["posterior"]["deviation"].to_numpy()
        pairs = [
            (kept["log_likelihood"]["label"].sum("example"), likelihood),
            *zip(
                [draws[..., 0, 0], draws[..., 3, 2], np.square(draws).sum((2, 3))],
                truth["deviation"],
                strict=True,
            ),
        ]
        if task.hierarchical:
            pairs.append((kept["posterior"]["temperature"], truth["temperature"][0]))
        ranks.append([(int((values < true).sum()) + rng.random()) / 101 for values, true in pairs])
    for quantity in np.transpose(ranks):
        assert stats.kstest(quantity, "uniform").pvalue > 0.002
        # Folded ranks show a posterior that is too wide or too narrow.
        assert stats.kstest(abs(2 * quantity - 1), "uniform").pvalue > 0.002


def test_isotropic_map_is_logistic_regression_with_the_weights_variance(resnet18):
    X, y, new, _ = embeddings(np.random.default_rng(0), [5] * 5, width=512)
    variance = resnet18.layer.weights.var(axis=0).mean()
    peer = LogisticRegression(alpha=1 / variance, fit_intercept=False, tol=1e-10).fit(3 * X, y)
    clf = bt.FewShotClassifier(prior="isotropic", inference="map").fit(3 * X, y)
    np.testing.assert_allclose(clf.predict_proba(3 * new), peer.predict_proba(3 * new), atol=1e-4)


def test_loadings_give_the_prior_covariance_of_the_contrasts():
    sd, centring = np.array([0.3, 2, 1, 1.5]), np.eye(4) - 1 / 4
    head = Head.fit(np.random.default_rng(0).normal(size=(4, 9)), np.arange(4), sd, 4)
    np.testing.assert_allclose(head.loadings @ head.loadings.T, centring * sd**2 @ centring)


@pytest.mark.parametrize("n", [12, 60])
def test_the_scatter_is_inverted_alike_from_either_side(n):
    rng = np.random.default_rng(0)
    residuals, means = rng.normal(size=(n, 30)) * 0.6 ** np.arange(30), rng.normal(size=(3, 30))
    scatter = residuals.T @ residuals
    expected = means @ np.linalg.inv(np.eye(30) + scatter / (0.6 * np.trace(scatter) / n))
    np.testing.assert_allclose(_solve_scatter(residuals, means, n), expected)


def test_effective_dimension_of_a_known_spectrum():
    variances = 1 / np.arange(1, 201)
    rows = 5 + np.random.default_rng(0).normal(size=(1000, 200)) * np.sqrt(variances)
    expected = variances.sum() ** 2 / np.square(variances).sum()
    assert _effective_dimension(rows, 200) == pytest.approx(expected, rel=0.1)
    assert _effective_dimension(rows[:150], 200) == pytest.approx(expected, rel=0.2)


def test_held_out_scores_know_nothing_of_random_labels_even_with_copies(fitted):
    rng, accuracy = np.random.default_rng(0), []
    embedding = fitted._posterior.task.support.embedding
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
    for prior in PRIORS:
        assert (
            bt.FewShotClassifier(card, prior=prior, inference="map").fit(X, y).score(new, truth)
            > 0.8
        )
