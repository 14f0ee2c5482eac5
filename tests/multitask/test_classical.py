"""The thesis's estimators against direct optimisers and closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

from bayes_transfer.invariance.classical.least_squares import TargetRule
from bayes_transfer.multitask import classical, solvers
from tests.benchmarks.multitask import figures
from tests.benchmarks.multitask.generator import TARGET, draw

SMALL = {"n_causes": 1, "n_effects": 2, "sources": 2, "rows": 60, "tested": 1}


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 999), st.integers(8, 60), st.sampled_from([0, 1, 300]))
def test_em_never_lowers_the_likelihood(seed, labelled, unlabelled):
    run = draw(seed, labelled, unlabelled, rows=100, tested=1)
    fitted = run.fit(classical.EMRegressor(TARGET, invariant=run.truth.invariant_set))
    assert np.diff(fitted.log_likelihoods_).min() > -1e-6
    assert fitted.log_likelihoods_[-1] > fitted.log_likelihoods_[0] + 1


def test_em_matches_a_direct_optimiser():
    run = draw(1, 15, 40, **SMALL)
    rows = np.c_[run.X, run.y]
    rows[run.task != TARGET, 1:3] = np.nan
    masks = np.unique(~np.isnan(rows), axis=0)
    groups = [(mask, rows[(~np.isnan(rows) == mask).all(axis=1)]) for mask in masks]

    def gaussian(position):
        root = np.zeros((4, 4))
        root[np.tril_indices(4)] = position[4:]
        return position[:4], root @ root.T + 1e-7 * np.eye(4)

    def energy(position):
        mean, covariance = gaussian(position)
        return -sum(
            stats.multivariate_normal.logpdf(x[:, m], mean[m], covariance[np.ix_(m, m)]).sum()
            for m, x in groups
        )

    best = optimize.minimize(energy, np.r_[np.zeros(4), 2 * np.eye(4)[np.tril_indices(4)]])
    _, covariance = gaussian(best.x)
    fitted = run.fit(classical.EMRegressor(TARGET, invariant=["cause_1"]))
    slopes = np.linalg.solve(covariance[:3, :3], covariance[:3, 3])
    np.testing.assert_allclose(fitted.coef_, slopes, atol=1e-3)

    blocks = [solvers.Block.of(np.c_[np.ones(len(x)), x], np.r_[True, mask]) for mask, x in groups]
    moments, history = np.eye(5), []
    for _ in range(50):  # The steps of the thesis, with no extrapolation.
        history.append(solvers.log_likelihood(blocks, moments := solvers.step(blocks, moments)))
    assert (np.diff(history) > 0).all()
    assert solvers.maximise(blocks, moments)[1][-1] == pytest.approx(-best.fun, abs=1e-4)


def test_em_without_unlabelled_rows_has_a_closed_form_and_can_choose_the_set():
    run = draw(4, 40, tested=1)
    fitted = run.fit(classical.EMRegressor(TARGET, random_state=0))
    assert {"cause_1"} <= set(fitted.subset_) <= set(run.truth.invariant_set)
    chosen = run.X.columns.isin(fitted.subset_)
    line = TargetRule(run.X.to_numpy(), run.y, run.task == TARGET).fit(chosen)
    np.testing.assert_allclose(fitted.predict(run.X), line.predict(run.X.to_numpy()), atol=1e-3)


def test_proposition_17():
    rng = np.random.default_rng(0)
    alpha, gamma, confounding = rng.normal(size=2), rng.normal(size=3), rng.normal(size=(3, 2))
    causes = np.eye(2, 6)  # Each variable as a sum of six independent standard normals.
    y = alpha @ causes + 1.5 * np.eye(6)[2]
    X = np.r_[causes, np.outer(gamma, y) + confounding @ causes + np.eye(6)[3:]]
    known = solvers.Known(X @ X.T, np.arange(5) < 2, alpha, 1.5**2)
    best = np.linalg.solve(X @ X.T, X @ y)
    np.testing.assert_allclose(solvers.optimal_coefficients(known, gamma), best)


def test_the_plug_in_estimators_match_their_definitions():
    run = draw(2, 25, 500, **SMALL)
    target, known = run.task == TARGET, ~np.isnan(run.y)
    shared = LinearRegression().fit(run.X[["cause_1"]][known], run.y[known])
    noise = np.mean((shared.predict(run.X[["cause_1"]][known]) - run.y[known]) ** 2)
    (alpha,), mean, covariance = shared.coef_, run.X[target].mean(), run.X[target].cov(ddof=0)
    own, first = np.c_[run.X, run.y][target & known], covariance.iloc[0, 0]

    def joint(free):
        cross = np.r_[alpha * first, free]
        return np.block(
            [[covariance.to_numpy(), cross[:, None]], [cross, alpha**2 * first + noise]]
        )

    def energy(free):
        if np.linalg.eigvalsh(joint(free))[0] < 1e-8:
            return 1e9
        centre = np.r_[mean, shared.intercept_ + alpha * mean["cause_1"]]
        return -stats.multivariate_normal.logpdf(own, centre, joint(free)).sum()

    inside = alpha * covariance.iloc[0, 1:]
    best = optimize.minimize(energy, inside, method="Nelder-Mead", tol=1e-8).x
    for kind, free in [
        (classical.PlugInRegressor, np.cov(own.T, ddof=0)[-1, 1:3]),
        (classical.ConstrainedRegressor, best),
    ]:
        slopes = np.linalg.solve(covariance, joint(free)[:3, 3])
        np.testing.assert_allclose(run.fit(kind(TARGET, invariant=[0])).coef_, slopes, atol=1e-4)


def test_feature_learning_minimises_the_trace_norm_objective():
    run = draw(3, 12, **SMALL)
    X, y = ((run.X - run.X.mean()) / run.X.std(ddof=0)).to_numpy(), run.y / run.y.std()
    names, task = np.unique(run.task, return_inverse=True)

    def objective(flat):
        lines = flat.reshape(3, 4)
        residual = y - lines[task, 0] - np.vecdot(X, lines[task, 1:])
        roots = np.sqrt(np.linalg.svdvals(lines[:, 1:]) ** 2 + 1e-6)
        return residual @ residual + 2 * roots.sum() ** 2

    best = optimize.minimize(objective, np.full(12, 0.1)).x.reshape(3, 4)[names == TARGET][0]
    fitted = classical.FeatureLearningRegressor(TARGET, penalty=2).fit(X, y, run.task)
    np.testing.assert_allclose([fitted.intercept_, *fitted.coef_], best, atol=2e-3)


def test_least_squares_baselines():
    run = draw(0, 20, 5, tested=1)
    known = ~np.isnan(run.y)
    for kind, rows in [
        (classical.PooledRegressor, known),
        (classical.TargetOnlyRegressor, known & (run.task == TARGET)),
    ]:
        expected = LinearRegression().fit(run.X[rows], run.y[rows]).predict(run.X)
        np.testing.assert_allclose(run.fit(clone(kind(TARGET))).predict(run.X), expected, atol=1e-6)


def test_bad_input():
    run, estimator = draw(0, 20, tested=1), classical.EMRegressor(TARGET, invariant=[0])
    for X, y, message in [
        (run.X, np.where(run.task == TARGET, np.nan, run.y), "at least 8 labelled row"),
        (run.X.assign(copy=2 * run.X["cause_2"]), run.y, r"\['cause_2', 'copy'\] are constant or"),
        (run.X.assign(empty=np.nan), run.y, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(X, y, run.task)
    with pytest.raises(ValueError, match=r"'Basel', but the tasks are \['train_1'"):
        run.fit(classical.FeatureLearningRegressor("Basel"))


def test_the_figures_are_drawn(tmp_path, capsys):
    figures.figures(tmp_path, repeats=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "figure-3.10.png",
        "figure-3.11.png",
    ]
    assert "nan" not in capsys.readouterr().out.lower()
