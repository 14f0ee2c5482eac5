"""The priors' fits to base weights, against SciPy, scikit-learn and their own PyMC models."""

import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.mixture import GaussianMixture

import bayes_transfer as bt
from bayes_transfer.fewshot import CustomPrior, GaussianPrior, LaplacePrior, MixturePrior
from tests.weight_priors import COVARIANCES, base_weights, every_prior, heavy_tails

WEIGHTS, GROUPS = base_weights(width=3)
NEW = base_weights(width=3)[0][:4] * 0.8
BUILT_IN = [name for name in every_prior() if name != "custom"]
SKLEARN = {"isotropic": "spherical", "diagonal": "diag", "full": "full"}


def model_density(prior, values):
    """The log density of ``model_`` at untransformed values of its variables."""
    model = prior.model_
    model.rvs_to_initial_values = dict.fromkeys(model.free_RVs)
    model = pm.model.transform.conditioning.remove_value_transforms(model)
    density = model.compile_logp(mode="FAST_COMPILE")
    return np.array([density(point) for point in values])


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_maximum_likelihood_matches_scikit_learn(covariance):
    options = {"covariance_type": SKLEARN[covariance], "reg_covar": 0, "tol": 1e-12}
    peer = GaussianMixture(1, **options).fit(WEIGHTS)
    ours = GaussianPrior(covariance).fit(WEIGHTS)
    np.testing.assert_allclose(ours.score_samples(NEW), peer.score_samples(NEW))
    weights, _ = base_weights(classes=180, width=3, separation=2.5)
    peer = GaussianMixture(3, **options, max_iter=1000, random_state=0).fit(weights)
    ours = MixturePrior(3, covariance, "mle").fit(weights)
    np.testing.assert_allclose(ours.score_samples(weights), peer.score_samples(weights), atol=2e-3)


def posterior_of(prior):
    """Draws of (mean, covariance), and their density: the textbook update, with SciPy."""
    h, (n, p), rng = prior._fitted.hyperprior, WEIGHTS.shape, np.random.default_rng(0)
    scatter = h.scatter * np.eye(p) + n * np.cov(WEIGHTS.T, bias=True)
    if prior.covariance == "full":
        law = stats.invwishart(h.degrees + p - 1 + n, scatter)
        covariances = law.rvs(20_000, rng)
        density = stats.wishart(law.df, np.linalg.inv(scatter)).logpdf(
            np.linalg.inv(covariances[:3]).T
        )
    else:
        shared = prior.covariance == "isotropic"
        sums = (
            np.diag(scatter).sum(keepdims=True) - (p - 1) * h.scatter
            if shared
            else np.diag(scatter)
        )
        law = stats.invgamma((h.degrees + n * (p if shared else 1)) / 2, scale=sums / 2)
        variances = law.rvs((20_000, len(sums)), rng)
        covariances, density = variances[..., None] * np.eye(p), law.logpdf(variances[:3]).sum(1)
    spread = covariances / (h.mean_weight + n)
    means = (
        WEIGHTS.mean(axis=0)
        + (np.linalg.cholesky(spread) @ rng.normal(size=(20_000, p, 1)))[..., 0]
    )
    density += [
        stats.multivariate_normal.logpdf(means[i], WEIGHTS.mean(0), spread[i]) for i in range(3)
    ]
    return means, covariances, density


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_the_student_t_integrates_the_posterior_of_the_pymc_model(covariance):
    prior = GaussianPrior(covariance, "integrated").fit(WEIGHTS)
    means, covariances, density = posterior_of(prior)
    own = {
        "full": lambda c: {"precision": np.linalg.inv(c)},
        "diagonal": lambda c: {"variance": np.diag(c)},
        "isotropic": lambda c: {"variance": c[0, 0]},
    }[covariance]
    points = [{"mean": means[i], **own(covariances[i])} for i in range(3)]
    assert np.ptp(model_density(prior, points) - density) < 1e-5

    gaps = NEW[:, None] - means
    squares = np.vecdot(gaps, np.linalg.solve(covariances, gaps[..., None])[..., 0])
    each = -(squares + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2
    expected = special.logsumexp(each, axis=1) - np.log(len(means))
    np.testing.assert_allclose(prior.score_samples(NEW), expected, atol=0.02)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_map_is_the_mode_of_the_normal_inverse_wishart_posterior(covariance):
    prior = GaussianPrior(covariance, "map").fit(WEIGHTS)
    h, mean, found = prior._fitted.hyperprior, WEIGHTS.mean(axis=0), prior.parameters_
    fitted = (
        found["covariance"].values if covariance == "full" else np.eye(3) * found["sd"].values ** 2
    )

    def energy(log_scale):
        matrix = np.exp(log_scale) * fitted
        variances = np.diag(matrix)[: 1 if covariance == "isotropic" else 3]
        own = stats.invgamma.logpdf(variances, h.degrees / 2, scale=h.scatter / 2).sum()
        if covariance == "full":
            own = stats.invwishart.logpdf(matrix, h.degrees + 2, h.scatter * np.eye(3))
        own += stats.multivariate_normal.logpdf(mean, mean, matrix / h.mean_weight)
        return -own - stats.multivariate_normal.logpdf(WEIGHTS, mean, matrix).sum()

    assert abs(optimize.minimize_scalar(energy, (-0.1, 0.1)).x) < 1e-5


@pytest.mark.parametrize(
    "prior",
    [
        GaussianPrior("full"),
        LaplacePrior(),
        MixturePrior(2, "diagonal"),
        MixturePrior("superclasses"),
    ],
    ids=str,
)
def test_a_fit_is_a_peak_of_its_pymc_model(prior):
    model, rng = prior.fit(WEIGHTS, GROUPS).model_, np.random.default_rng(0)
    density = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        peak = model.initial_point()
    for _ in range(20):
        step = {name: 1e-3 * rng.normal(size=value.shape) for name, value in peak.items()}
        for sign in (-1, 1):
            assert density({k: peak[k] + sign * step[k] for k in peak}) < density(peak)


def test_laplace_and_custom_priors_match_scipy():
    location, scale = stats.laplace.fit(WEIGHTS.ravel())
    expected = stats.laplace.logpdf(NEW, location, scale).sum(axis=1)
    np.testing.assert_allclose(LaplacePrior("isotropic").fit(WEIGHTS).score_samples(NEW), expected)

    def energy(log_scale):
        own = stats.halfnorm.logpdf(np.exp(log_scale), scale=WEIGHTS.std()) + log_scale
        return -own - stats.t.logpdf(WEIGHTS, 5, WEIGHTS.mean(axis=0), np.exp(log_scale)).sum()

    scale = np.exp(optimize.minimize_scalar(energy).x)
    expected = stats.t.logpdf(NEW, 5, WEIGHTS.mean(axis=0), scale).sum(axis=1)
    np.testing.assert_allclose(
        CustomPrior(heavy_tails).fit(WEIGHTS).score_samples(NEW), expected, 1e-5
    )
    fixed = CustomPrior(lambda w: pm.MvNormal.dist(w.mean(0), np.cov(w.T))).fit(WEIGHTS)
    expected = stats.multivariate_normal.logpdf(NEW, WEIGHTS.mean(0), np.cov(WEIGHTS.T))
    np.testing.assert_allclose(fixed.score_samples(NEW), expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_draws_follow_the_density(name):
    """Draws weighted by another density over their own have a mean weight of one."""
    prior = every_prior()[name].fit(WEIGHTS, GROUPS)
    drawn = prior.sample(60_000, random_state=0)
    narrow = stats.multivariate_normal(WEIGHTS[GROUPS == 0].mean(axis=0), 0.15 * np.eye(3))
    ratios = np.exp(narrow.logpdf(drawn) - prior.score_samples(drawn))
    assert ratios.mean() == pytest.approx(1, abs=0.06)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.sampled_from(BUILT_IN), st.integers(-8, 8), st.integers(0, 10**6))
def test_units_and_order_do_not_matter(name, exponent, seed):
    (weights, groups), unit = base_weights(separation=3), 10.0**exponent
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(len(weights)), rng.permutation(weights.shape[1])
    expected = every_prior()[name].fit(weights, groups).score_samples(weights)
    changed = every_prior()[name].fit(unit * weights[rows][:, columns], groups[rows])
    found = changed.score_samples(unit * weights[:, columns]) + len(columns) * np.log(unit)
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.parametrize("name", BUILT_IN)
def test_save_load_and_copies(name, tmp_path):
    prior = every_prior()[name].fit(WEIGHTS, np.array(["a", "NA", "猫"])[GROUPS])
    prior.save(tmp_path / "prior.nc")
    loaded = bt.load(tmp_path / "prior.nc")
    for twin in (loaded, clone(prior), copy.deepcopy(prior), pickle.loads(pickle.dumps(prior))):
        assert twin.get_params() == prior.get_params()
        np.testing.assert_array_equal(twin.score_samples(NEW), prior.score_samples(NEW))
    pd.testing.assert_frame_equal(loaded.summary(), prior.summary())
    assert loaded.model_.named_vars.keys() == prior.model_.named_vars.keys()


def test_a_custom_prior_asks_for_its_function_again(tmp_path):
    prior = CustomPrior(heavy_tails).fit(WEIGHTS)
    prior.save(tmp_path / "prior.nc")
    loaded = bt.load(tmp_path / "prior.nc")
    assert loaded.summary().equals(prior.summary())
    with pytest.raises(TypeError, match="set_params"):
        loaded.score(NEW)
    assert loaded.set_params(define=heavy_tails).score(NEW) == prior.score(NEW)


def test_changing_a_fitted_prior_fits_it_again():
    prior = GaussianPrior().fit(WEIGHTS).set_params(covariance="full")
    assert prior.score(NEW) == GaussianPrior("full").fit(WEIGHTS).score(NEW)
    with pytest.raises(ValueError, match="covariance"):
        prior.set_params(covariance="sparse")
    assert prior.covariance == "full"


@pytest.mark.parametrize("name", [n for n in BUILT_IN if n != "gaussian-full-mle"])
def test_few_classes_with_constant_and_repeated_features(name):
    weights = np.column_stack([base_weights(12, 30)[0], np.ones((12, 2))]).astype("f4")
    weights[:, 1] = weights[:, 0]
    assert np.isfinite(every_prior()[name].fit(weights, GROUPS[:12]).score_samples(weights)).all()


@pytest.mark.parametrize(
    ("prior", "weights", "message"),
    [
        (GaussianPrior("full"), base_weights(9, 9)[0], "more base classes than features.*9 and 9"),
        (GaussianPrior("full"), np.tile(WEIGHTS, 2), "only 3 of their 6"),
        (MixturePrior(3, "full", "mle"), base_weights()[0], "one component.*estimate='map'"),
        (GaussianPrior("full", "map"), np.eye(3, 12_000), "exceed the limit"),
        (GaussianPrior(estimate="bayes"), WEIGHTS, "'mle', 'map', 'integrated'"),
        (LaplacePrior("full"), WEIGHTS, "'isotropic', 'diagonal'"),
        (MixturePrior("superclasses"), WEIGHTS, r"fit\(weights, superclasses\)"),
        (MixturePrior(13), WEIGHTS, "26 distinct base classes"),
        (GaussianPrior(), WEIGHTS[:2], "at least 3"),
        (GaussianPrior(), np.ones((5, 3)), "1 of them distinct"),
        (GaussianPrior(), "resnet18", "softmax_weights"),
        (GaussianPrior(), np.where(np.eye(24, 3, -2), np.nan, WEIGHTS), "row 2, column 0"),
        (CustomPrior(lambda w: pm.Normal.dist(shape=7)), WEIGHTS, r"\(7,\).*3 weights"),
        (CustomPrior(lambda w: pm.Normal("w")), WEIGHTS, "without a name"),
        (CustomPrior(lambda w: pm.Poisson.dist(1)), WEIGHTS, "continuous"),
        (CustomPrior(lambda w: None), WEIGHTS, "must return"),
    ],
)
def test_bad_input_names_its_cause(prior, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        prior.fit(weights)
    with pytest.raises(NotFittedError):
        prior.summary()


def test_weights_of_the_wrong_width():
    prior = GaussianPrior().fit(WEIGHTS)
    with pytest.raises(ValueError, match=r"6 features.*\(24, 3\)"):
        prior.score(np.ones((2, 6)))
    with pytest.raises(ValueError, match=r"X has 6 features.*\(24, 3\)"):
        bt.FewShotClassifier(None, prior=prior).fit(np.eye(2, 6), [0, 1])


def test_the_comparisons_find_the_prior_that_made_the_weights():
    weights, groups = base_weights(classes=60, separation=2)
    table = bt.fewshot.compare_priors(weights, superclasses=groups, splits=4, random_state=0)
    assert len(table) == 10
    assert table.index[0].startswith("Mixture")
    assert (
        table.loc["Gaussian, isotropic", "difference"] > 5 * table.loc["Gaussian, isotropic", "dse"]
    )

    priors = {"one": GaussianPrior(), "three": MixturePrior("superclasses")}
    loo = bt.fewshot.loo_priors(1e-40 * weights, priors, superclasses=groups)
    rests = [np.delete(1e-40 * weights, i, axis=0) for i in range(60)]
    expected = [
        stats.norm.logpdf(1e-40 * row, rest.mean(axis=0), rest.var(axis=0).mean() ** 0.5).sum()
        for row, rest in zip(weights, rests, strict=True)
    ]
    assert loo.loc["one", "elpd"] == pytest.approx(sum(expected))
    assert abs(loo.loc["one", "elpd_diff"]) == pytest.approx(np.ptp(loo["elpd"]))
    assert loo.loc["three", "weight"] > 0.99
    with pytest.raises(NotFittedError):
        priors["one"].summary()


def test_the_predictive_check_draws_the_real_weights_beside_replicates():
    plt.switch_backend("agg")
    figure = bt.fewshot.plot_prior_check(GaussianPrior().fit(WEIGHTS), NEW)
    assert len(figure.axes) == 4
    assert figure.axes[0].patches[-1].get_data().values.sum() == WEIGHTS.size
    plt.close(figure)
