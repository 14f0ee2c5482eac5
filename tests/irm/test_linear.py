"""Robust regression and Theorem 4."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import optimize
from sklearn.linear_model import LinearRegression

from bayes_transfer import irm
from bayes_transfer.irm.risks import Risks, enumerate_solutions, pair_roots

quickly = settings(max_examples=8, derandomize=True, deadline=None)


@pytest.fixture(scope="module")
def minimal():
    task = irm.minimal_example(random_state=0)
    return task.X, task.y, task.environment


def unrelated_environments(seed, environments, width, rows=60):
    rng = np.random.default_rng(seed)
    environment = rng.permutation(np.arange(environments * rows) % environments)
    X = np.matvec(
        rng.normal(size=(environments, width, width))[environment],
        rng.normal(size=(len(environment), width)),
    )
    slopes = rng.normal(size=(environments, width))
    return X, np.vecdot(X, slopes[environment]) + rng.normal(size=len(X)), environment


def test_only_the_invariant_fit_gives_one_and_zero(minimal):
    fitted = irm.LinearInvariantRegressor().fit(*minimal)
    np.testing.assert_allclose(fitted.coef_, [1, 0], atol=0.03)
    assert fitted.solutions_["rank"][0] == 1
    np.testing.assert_allclose(
        LinearRegression().fit(*minimal[:2]).coef_, [8 / 13, 5 / 13], atol=0.02
    )
    robust = irm.RobustRegressor().fit(*minimal)
    np.testing.assert_allclose(robust.coef_, [0.5, 0.5], atol=0.02)
    np.testing.assert_allclose(robust.weights_, [1, 0], atol=1e-6)


@quickly
@given(seed=st.integers(0, 999), environments=st.integers(2, 6), regret=st.booleans())
def test_robust_regression_is_the_minimax_fit_and_a_mixture(seed, environments, regret):
    X, y, environment = unrelated_environments(seed, environments, 3)
    fitted = irm.RobustRegressor(regret=regret).fit(X, y, environment)
    design, parts = np.c_[X, np.ones(len(X))], [environment == e for e in range(environments)]
    own = np.array([np.linalg.lstsq(design[p], y[p])[1][0] / p.sum() for p in parts]) * regret

    def slack(z):
        return z[0] + own - [np.mean((design[p] @ z[1:] - y[p]) ** 2) for p in parts]

    constraint = {"type": "ineq", "fun": slack}
    best = optimize.minimize(lambda z: z[0], [100, 0, 0, 0, 0], constraints=constraint, tol=1e-9)
    assert (fitted.risks_ - own).max() == pytest.approx(best.fun, rel=1e-4)
    mixed = LinearRegression().fit(X, y, sample_weight=fitted.weights_.to_numpy()[environment])
    np.testing.assert_allclose(fitted.predict(X), mixed.predict(X), atol=2e-3 * y.std())


@quickly
@given(seed=st.integers(0, 999), width=st.integers(2, 5))
def test_every_sign_change_of_the_slides_scan_is_among_the_roots(seed, width):
    risks = Risks.of(*unrelated_environments(seed, 2, width))
    angles = np.linspace(1e-3, np.pi - 1e-3, 4000)

    def stationary(angle):
        mixture = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        return np.linalg.solve(np.tensordot(mixture, risks.xx, 1), (mixture @ risks.xy)[..., None])[
            ..., 0
        ]

    def violation(angle):
        w = stationary(angle)
        return np.vecdot(w, w @ risks.xx[0] - risks.xy[0])

    changes = np.flatnonzero(np.diff(np.sign(violation(angles))))
    scanned = [stationary(optimize.brentq(violation, *angles[i : i + 2])) for i in changes]
    roots = pair_roots(risks.xx, risks.xy)
    assert len(roots) == 2 * width - 1 and scanned
    assert max(np.abs(roots - w).max(axis=1).min() for w in scanned) < 1e-6


def test_solutions_meet_the_conditions_of_theorem_4_and_have_its_rank():
    exact = Risks.of(*unrelated_environments(3, 3, 4))
    risks, _ = Risks(exact.xx, exact.xy, exact.yy, exact.count * 1e5).whitened()
    solutions = enumerate_solutions(risks, 0.001)
    assert len(solutions) > 1
    for solution in solutions:
        gradients = risks.gradients(solution.w)
        np.testing.assert_allclose(gradients @ solution.w, 0, atol=2e-2)
        assert solution.rank == 4 - np.linalg.matrix_rank(gradients, tol=2e-2) == 2


def test_it_drops_a_shortcut_that_is_mixed_into_every_column():
    task = irm.linear_unit_test(1, 4000, scrambled=True, random_state=0)
    fitted = irm.LinearInvariantRegressor().fit(task.X, task.y, task.environment)
    models = [fitted, *(LinearRegression().fit(X, task.y) for X in (task.X_oracle, task.X))]
    ours, oracle, pooled = (np.mean((m.predict(task.X_test) - task.y_test) ** 2) for m in models)
    assert fitted.solutions_["rank"][0] == 9 and ours < 1.02 * oracle < 0.95 * pooled


def test_without_a_shortcut_nothing_is_censored():
    rng = np.random.default_rng(0)
    environment = np.arange(900) % 3
    X = rng.normal(size=(900, 3)) + environment[:, None]
    y = 5 + X @ [1, -2, 0] + (1 + environment) * rng.normal(size=900)
    fitted = irm.LinearInvariantRegressor().fit(X, y, environment)
    assert fitted.solutions_["rank"][0] == 3 and fitted.intercept_ == pytest.approx(5, abs=0.3)
    np.testing.assert_allclose(fitted.coef_, [1, -2, 0], atol=0.15)


@pytest.mark.parametrize(
    ("slopes", "instead"), [((1, 3), "nearest to one"), ((1, -1), "a constant")]
)
def test_having_no_solution_is_reported(slopes, instead):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    environment = np.arange(400) % 2
    with pytest.warns(UserWarning, match=instead):
        irm.LinearInvariantRegressor().fit(
            x[:, None], x * np.take(slopes, environment) + noise, environment
        )


@pytest.mark.parametrize("kind", [irm.RobustRegressor, irm.LinearInvariantRegressor])
def test_units_copies_constants_and_column_order_change_nothing(kind, minimal):
    X, y, environment = minimal
    table = pd.DataFrame({"a": 1e8 * X[:, 0], "b": 1e-8 * X[:, 1], "copy": X[:, 0], "same": 3.0})
    fitted = kind().fit(table.assign(y=1e6 * y, site=environment), "y", environment="site")
    expected = kind().fit(*minimal).predict(X)
    np.testing.assert_allclose(fitted.predict(table.iloc[:, ::-1]) / 1e6, expected, atol=1e-3)
    by_hand = table[fitted.coef_.index] @ fitted.coef_ + fitted.intercept_
    np.testing.assert_allclose(by_hand / 1e6, expected, atol=1e-3)


def test_the_plotted_ellipses_are_those_of_the_conditions(minimal):
    X, y, environment = minimal
    X, y = X * [1, 50] - (X * [1, 50]).mean(axis=0), y - y.mean()
    ax = irm.LinearInvariantRegressor().fit(X, y, environment).plot_ellipsoids(Figure().subplots())
    for e in (0, 1):
        (line,) = (line for line in ax.lines if line.get_label() == f"environment {e}")
        fits = X[environment == e] @ line.get_xydata().T
        np.testing.assert_allclose(
            (fits * (fits - y[environment == e, None])).mean(0), 0, atol=1e-8
        )


def test_limits_are_stated():
    X, y, environment = unrelated_environments(0, 2, 3)
    with pytest.raises(ValueError, match="exactly two terms"):
        irm.LinearInvariantRegressor().fit(X, y, environment).plot_ellipsoids()
    with pytest.raises(ValueError, match=r"more rows than the 3 independent terms, but \['2'\]"):
        irm.LinearInvariantRegressor().fit(X, y, np.r_[2, 2, environment[2:]])
    with pytest.raises(ValueError, match="at most 50"):
        irm.LinearInvariantRegressor().fit(np.tile(X, 17), y, environment)
    wide = irm.RobustRegressor().fit(
        np.random.default_rng(0).normal(size=(6, 9)), y[:6], [0, 1] * 3
    )
    assert wide.risks_.max() < 1e-4
