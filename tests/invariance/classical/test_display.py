"""What the classical estimators show in a notebook cell."""

import pytest

from bayes_transfer.invariance import classical, simulate_environments

DATA = simulate_environments(3, 200, n_causes=2, n_effects=1, shift=1, random_state=0)


def shown(estimator):
    return estimator._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (
            classical.SubsetSearch(level=0, random_state=0),
            "accepted 8 of 8 sets. The fit uses cause_1",
        ),
        (classical.InvariantCausalPrediction(), "lower"),
        (classical.PooledRegressor(), "linear fit on 3 of 3"),
        (classical.MeanRegressor(), f"on 0 of 3 predictor(s), with intercept {DATA.y.mean():.3g}"),
        (classical.MSDARegressor(), "nonlinear fit to 3"),
    ],
)
def test_a_fit_is_described(estimator, expected):
    assert expected in shown(estimator.fit(DATA.X, DATA.y, DATA.environment))


def test_after_a_failed_fit_it_is_shown_as_unfitted():
    with pytest.raises(ValueError, match="environment"):
        (search := classical.SubsetSearch()).fit(DATA.X, DATA.y)
    assert shown(search) == "SubsetSearch()"
