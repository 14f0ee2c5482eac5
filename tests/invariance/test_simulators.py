import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayes_transfer.invariance.simulators import simulate_environments


def slopes(data, column, parents):
    """Per training environment, the regression of one column on others."""
    table = data.X.assign(y=data.y).groupby(data.environment)
    return np.array([np.linalg.lstsq(rows[parents], rows[column])[0] for _, rows in table])


def test_the_target_has_one_law_in_training_and_test_environments():
    data = simulate_environments(3, 5000, noise=2, n_irrelevant=2, random_state=0)
    assert data.invariant_set == list(data.X.columns[data.coefficients != 0])
    assert not set(data.environment) & set(data.environment_test)
    X, y = pd.concat([data.X, data.X_test]), pd.concat([data.y, data.y_test])
    errors = (y - X @ data.coefficients).to_numpy().reshape(8, -1)
    assert min(stats.kstest(part / 2, "norm").pvalue for part in errors) > 1e-3


def test_only_the_shifted_effects_change():
    data = simulate_environments(20, 20_000, n_shifted=1, n_test_rows=1, random_state=0)
    spread = [slopes(data, f"effect_{i}", ["y", "cause_1"]).std(axis=0) for i in (1, 2, 3)]
    assert spread[0].min() > 0.15
    assert np.max(spread[1:]) < 0.03


def test_the_shift_is_the_deviation_of_the_effects_coefficients():
    data = simulate_environments(300, 200, shift=0.7, n_confounders=0, random_state=0)
    assert slopes(data, "effect_1", ["y"]).std() == pytest.approx(0.7, rel=0.12)


def test_heavy_tailed_noise_keeps_its_deviation():
    data = simulate_environments(1, 20_000, noise=3, noise_df=5, n_test_rows=1, random_state=0)
    errors = (data.y - data.X @ data.coefficients) / 3
    assert stats.kstest(errors, stats.t(5, scale=0.6**0.5).cdf).pvalue > 0.01


def test_more_environments_keep_the_earlier_ones():
    few, many = (simulate_environments(count, 10, random_state=1) for count in (2, 5))
    pd.testing.assert_frame_equal(few.X, many.X[:20])
    pd.testing.assert_frame_equal(few.X_test, many.X_test)


@pytest.mark.parametrize(
    "bad", [{"shift": 2}, {"n_rows": 0}, {"n_shifted": 4}, {"noise_df": 2}, {"noise": np.nan}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        simulate_environments(**bad)
