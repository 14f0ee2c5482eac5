"""Tasks under each weight prior, against importance sampling and a direct optimiser."""

import warnings
from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import expected_calibration_error
from bayes_transfer.fewshot import GaussianPrior, LaplacePrior, MixturePrior
from tests import weight_priors
from tests.samples import embeddings
from tests.weight_priors import CLASSES, WIDTH, base_weights, every_prior, log_likelihood

pytestmark = pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
X, Y, NEW = weight_priors.small_task()
# One of each PyMC model; `tests.benchmarks.priors` takes every prior through the slower checks.
FAMILIES = [
    "gaussian-full-map",
    "gaussian-full-integrated",
    "gaussian-diagonal-integrated",
    "mixture-3-diagonal",
    "laplace-diagonal",
    "custom",
]


@cache
def prior_of(name):
    return every_prior()[name].fit(*base_weights())


def classifier(prior, inference="nuts", literal=True):
    return bt.FewShotClassifier(
        None, prior=prior, literal=literal, inference=inference, random_state=0
    )


def weighted_prior_draws(prior, X=X):
    weights = prior.sample(100_000 * CLASSES, random_state=1).reshape(-1, CLASSES, WIDTH)
    return weights, special.softmax(log_likelihood(weights, X, Y))


@pytest.mark.parametrize("name", every_prior())
def test_nuts_agrees_with_importance_sampling_of_all_weights(name):
    clf = classifier(prior_of(name)).fit(X, Y)
    weights, shares = weighted_prior_draws(prior_of(name))
    mean = np.tensordot(shares, weights, 1)
    sd = np.sqrt(np.tensordot(shares, (weights - mean) ** 2, 1))
    np.testing.assert_allclose((clf.weights_.mean("draw") - mean) / sd, 0, atol=0.16)
    # Under heavy tails, a mean absolute deviation has less Monte Carlo error than a variance.
    spread = np.tensordot(shares, abs(weights - mean), 1)
    np.testing.assert_allclose(abs(clf.weights_ - mean).mean("draw") / spread, 1, atol=0.15)
    expected = np.tensordot(shares, special.softmax(weights @ NEW.T, axis=1), 1).T
    np.testing.assert_allclose(clf.predict_proba(NEW), expected, atol=0.04)
    replicated = clf.sample_posterior_predictive()["posterior_predictive"]["label"] == Y
    np.testing.assert_allclose(
        replicated.mean(("chain", "draw")), clf.predict_proba(X)[range(6), Y], atol=0.04
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_simulation_based_calibration(name):
    assert weight_priors.calibration_p_values(prior_of(name), 60).min() > 0.001


@pytest.mark.parametrize("name", [name for name in every_prior() if "laplace" not in name])
def test_map_is_as_high_as_a_direct_optimiser_climbs(name):
    prior = prior_of(name)

    def energy(flat):
        weights = flat.reshape(CLASSES, WIDTH).astype(float)
        return -prior.score_samples(weights).sum() - log_likelihood(weights, X, Y)

    found = classifier(prior, "map").fit(X, Y).weights_.to_numpy().ravel().astype(float)
    starts = [found] if name == "custom" else [found, *prior.sample(2 * CLASSES, 0).reshape(2, -1)]
    best = min(optimize.minimize(energy, start, method="L-BFGS-B").fun for start in starts)
    assert energy(found) < best + 1e-3


def test_laplace_map_is_sparse_logistic_regression():
    prior = LaplacePrior("isotropic").fit(4 * base_weights()[0])
    clf = classifier(prior, "map").fit(X, Y)
    options = {"l1_ratio": 1, "solver": "saga", "tol": 1e-9, "max_iter": 10**6, "random_state": 0}
    peer = LogisticRegression(
        alpha=1 / float(prior.parameters_["scale"]), fit_intercept=False, **options
    )
    found = clf.weights_[0] - prior.parameters_["location"]
    np.testing.assert_allclose(found, peer.fit(X, Y).coef_, atol=5e-3)
    assert 0.5 < np.mean(abs(found) < 1e-6) < 1
    with pytest.warns(UserWarning, match="cannot tell the classes apart"):
        classifier(prior, "map").fit(X / 100, Y)


def test_every_chain_visits_modes_that_lie_far_apart_as_often_as_it_should():
    """The Gaussians lie dozens of deviations apart in the sampled coordinates."""
    weights, groups = base_weights(separation=1.0)
    centres = np.array([weights[groups == k].mean(axis=0) for k in range(3)])[groups]
    prior = MixturePrior("superclasses", estimate="mle").fit(
        centres + (weights - centres) / 20, groups
    )
    clf = classifier(prior).fit(X, Y)
    drawn, shares = weighted_prior_draws(prior)
    expected = np.tensordot(shares, prior.responsibilities(drawn), 1)
    visits = prior.responsibilities(clf.weights_)
    assert visits.max(axis=2).min() > 0.999
    assert abs(expected - prior.parameters_["proportion"].values).max() > 0.15
    np.testing.assert_allclose(visits.mean(axis=0), expected, atol=0.05)
    for chain in visits.reshape(4, -1, CLASSES, 3):
        np.testing.assert_allclose(chain.mean(axis=0), expected, atol=0.12)


@pytest.mark.parametrize("name", ["gaussian-full-integrated", "mixture-3-full", "laplace-diagonal"])
def test_convergence_at_default_settings_on_512_features(name, resnet18):
    rows, y, new, truth = embeddings(np.random.default_rng(0), [2] * 3, width=512)
    clf = bt.FewShotClassifier(prior=every_prior()[name], random_state=0).fit(3 * rows, y)
    assert clf._state.idata["posterior"].attrs["check_r_hat"] <= 1.01
    assert clf.score(3 * new, truth) > 0.7


def test_a_task_too_large_to_sample_is_refused():
    rows = np.random.default_rng(0).normal(size=(70, 2048))
    with pytest.raises(ValueError, match="143,360 weights"):
        classifier(LaplacePrior().fit(rows)).fit(rows, np.arange(70))


def test_laplace_inference_stays_near_nuts_but_refuses_a_mixture():
    prior = prior_of("gaussian-full-map")
    found, expected = (
        classifier(prior, m).fit(X, Y).predict_proba(NEW) for m in ("laplace", "nuts")
    )
    np.testing.assert_allclose(found, expected, atol=0.06)
    with pytest.raises(ValueError, match="several peaks"):
        classifier(prior_of("mixture-3-full"), "laplace").fit(X, Y)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_pymc_and_arviz_take_the_models_and_their_results():
    names = ["gaussian-full-integrated", "mixture-3-diagonal"]
    fits = {name: classifier(prior_of(name)).fit(X, Y) for name in names}
    assert set(az.compare({name: clf.idata_ for name, clf in fits.items()}).index) == set(names)
    for clf in fits.values():
        drawn = clf.sample_prior_predictive(X, Y, draws=300)["prior"]["deviation"]
        logits = drawn.values.reshape(900, -1) @ X.T
        expected = clf.prior_.sample(5000, 0) @ X.T
        np.testing.assert_allclose(logits.std(axis=0), expected.std(axis=0), rtol=0.12)


@pytest.mark.parametrize("name", ["mixture-superclasses-full", "custom"])
def test_a_fit_comes_back_whole(name, tmp_path):
    clf = classifier(prior_of(name)).fit(X, Y)
    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert loaded.predict_interval(NEW).identical(clf.predict_interval(NEW))
    assert loaded.novelty_score(NEW).identical(clf.novelty_score(NEW))
    assert loaded.idata_["posterior"].equals(clf.idata_["posterior"])
    if name == "custom":
        loaded.set_params(prior__define=weight_priors.heavy_tails)
    assert loaded.model_.coords == clf.model_.coords
    loaded.report(tmp_path / "report.html", NEW)
    assert type(clf.prior).__name__ in (tmp_path / "report.html").read_text("utf-8")


def test_an_unfitted_prior_is_left_so_and_equals_the_built_in_one(resnet18):
    rows, y, new, _ = embeddings(np.random.default_rng(0), [2] * 3, width=512)
    prior = GaussianPrior()
    found, expected = (
        bt.FewShotClassifier(prior=p, inference="map").fit(3 * rows, y).predict_proba(3 * new)
        for p in (prior, "isotropic")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not hasattr(prior, "weights_")


@pytest.mark.parametrize("name", ["gaussian-full-integrated", "mixture-3-diagonal", "custom"])
def test_an_inferred_scale_agrees_with_sampling_the_plain_model(name):
    rows, y, new, _ = embeddings(np.random.default_rng(0), [4] * CLASSES, WIDTH, 3, separation=1.2)
    fast = classifier(prior_of(name), literal=False).fit(rows / 3, y)
    with warnings.catch_warnings(action="ignore"):
        plain = bt.sample(fast.model_, random_state=0)["posterior"]
    temperature = plain["temperature"].to_numpy().reshape(-1, 1, 1)
    weights = temperature * fast._state.inputs.centre + plain["deviation"].values.reshape(-1, 3, 9)
    expected = special.softmax(weights @ new.T / 3, axis=1).mean(axis=0).T
    np.testing.assert_allclose(fast.predict_proba(new / 3), expected, atol=0.06)
    spreads = (stats.iqr(draws, axis=0) for draws in (fast.weights_, weights))
    np.testing.assert_allclose(np.divide(*spreads), 1, atol=0.2)


def test_the_inferred_scale_calibrates_a_prior_that_is_too_narrow():
    rng, prior = np.random.default_rng(0), GaussianPrior().fit(base_weights(width=64)[0] / 20)
    tasks = [embeddings(rng, [5] * 5) for _ in range(15)]
    errors = [
        expected_calibration_error(
            np.vstack(
                [classifier(prior, "map", flag).fit(X, y).predict_proba(Z) for X, y, Z, _ in tasks]
            ),
            np.concatenate([task[3] for task in tasks]),
        )
        for flag in (False, True)
    ]
    assert errors[0] < 0.06 and errors[1] > 0.4


@pytest.mark.filterwarnings("ignore:No class has two")
@pytest.mark.parametrize("spread", [0.1, 1])
def test_sampling_the_deviations_leaves_one_example_as_sure_as_its_map_estimate(spread):
    rng = np.random.default_rng(0)
    prior, gaps = GaussianPrior().fit(rng.normal(0, spread, (500, 64))), []
    for X, y, new, _ in (embeddings(rng, [1] * 5) for _ in range(5)):
        fits = (classifier(prior, name, False).fit(X + 0.3, y) for name in ("nuts", "map"))
        gaps.append(np.subtract(*(f.predict_proba(new + 0.3).max(axis=1).mean() for f in fits)))
    assert np.mean(gaps) == pytest.approx(0, abs=0.04)


def test_the_picture_has_old_and_new_weights():
    plt.switch_backend("agg")
    clf = classifier(prior_of("mixture-superclasses-full")).fit(
        X, np.array(["$a", "b$", "$c^$"])[Y]
    )
    ax = bt.fewshot.plot_weights(clf)
    assert [len(points.get_offsets()) for points in ax.collections] == [12, 8, 4, 3]
    ax.figure.canvas.draw()
    plt.close(ax.figure)
