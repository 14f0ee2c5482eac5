from itertools import product

import numpy as np
import pytest
from scipy import linalg
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import scale

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.classical.baselines import denoising_map
from bayes_transfer.invariance.simulators import simulate_environments


@pytest.fixture(scope="module")
def data():
    return simulate_environments(3, 30, random_state=0)


def test_pooled_mean_and_linear_msda(data):
    expected = LinearRegression().fit(data.X, data.y).predict(data.X_test)
    for pooled in (classical.PooledRegressor(), classical.MSDARegressor(activation="linear")):
        np.testing.assert_allclose(pooled.fit(data.X, data.y).predict(data.X_test), expected)
    mean = classical.MeanRegressor().fit(data.X, data.y)
    np.testing.assert_allclose(mean.predict(data.X_test), data.y.mean())


@pytest.mark.parametrize("classifier", [None, GaussianNB()])
def test_importance_weights_are_the_density_ratio(classifier):
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(8000, 1)), rng.normal(1, 0.5, (4000, 1))
    y = X[:, 0] ** 2
    fitted = classical.ImportanceWeightedRegressor(classifier=classifier).fit(X, y, unlabelled=new)
    ratio = 2 * np.exp(y / 2 - 2 * (X[:, 0] - 1) ** 2)
    assert np.abs(fitted.weights_ - ratio).mean() < 0.06
    assert fitted.effective_rows_ == pytest.approx(8000 / np.mean(ratio**2), rel=0.1)
    # The best line through x² for x ~ Normal(1, 0.5²).
    np.testing.assert_allclose([fitted.intercept_, fitted.coef_[0]], [-0.75, 2], atol=0.1)


def test_importance_weighting_asks_for_unlabelled_rows(data):
    with pytest.raises(ValueError, match="unlabelled=X_new"):
        classical.ImportanceWeightedRegressor().fit(data.X, data.y)


def explicit_denoising(X, corruption):
    masks = np.array(list(product([0, 1], repeat=X.shape[1])))
    chances = np.where(masks, 1 - corruption, corruption).prod(axis=1)
    blanked = np.concatenate([X * mask for mask in masks])
    return LinearRegression().fit(blanked, np.tile(X, (len(masks), 1)), chances.repeat(len(X)))


def test_msda_is_a_regression_on_every_way_of_blanking(data):
    X = data.X.to_numpy() + 1
    explicit = explicit_denoising(X, 0.3)
    expected = np.r_[explicit.coef_.T, explicit.intercept_[None]]
    np.testing.assert_allclose(denoising_map(X, 0.3), expected, atol=1e-9)

    hidden = scale(np.r_[data.X, data.X_test])
    for _ in range(2):
        hidden = np.tanh(explicit_denoising(hidden, 0.3).predict(hidden))
    expected = LinearRegression().fit(hidden[:90], data.y).predict(hidden[90:])
    msda = classical.MSDARegressor(corruption=0.3, layers=2)
    msda.fit(data.X, data.y, unlabelled=data.X_test)
    np.testing.assert_allclose(msda.predict(data.X_test), expected, atol=1e-7)


@pytest.mark.parametrize("invariance", [1, 1000])
def test_dica_solves_its_eigenproblem_on_full_kernel_matrices(data, invariance):
    def kernel(values):
        return np.exp(-0.5 * (cdist(values, values) / np.median(pdist(values))) ** 2)

    H, members = np.eye(90) - 1 / 90, np.eye(3).repeat(30, axis=0) / 30
    K, L = kernel(scale(data.X)), H @ kernel(data.y.to_numpy()[:, None]) @ H
    Q = members @ (np.eye(3) - 1 / 3) @ members.T / 3
    explained = K @ L @ np.linalg.solve(L + 90e-4 * np.eye(90), K) / 90
    components = K @ linalg.eigh(explained, invariance * K @ Q @ K + K)[1][:, -2:]
    expected = LinearRegression().fit(components, data.y).predict(components)
    dica = classical.DICARegressor(n_components=2, invariance=invariance, random_state=0)
    dica.fit(data.X, data.y, data.environment)
    np.testing.assert_allclose(dica.predict(data.X), expected, atol=1e-4)
