"""Far values of a predictor earn their leverage, or get a level of their own."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bayes_transfer as bt
from bayes_transfer.data.columns import ExtrapolationWarning, SuspectDataWarning
from tests.regression.simulations import estimator

both = pytest.mark.parametrize("tasks", [False, True], ids=["sites", "tasks"])


def table(seed=0, rows=600):
    rng = np.random.default_rng(seed)
    x = rng.normal(27, 4, rows)
    return pd.DataFrame({"x": x, "y": x + rng.normal(0, 4, rows), "site": np.arange(rows) % 5})


def slope(fit):
    return fit.effects().loc["x", ["mean", "lower", "upper"]].to_numpy(float)


@both
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([270], "270 in row 0"),
        ([2.7e9, -400], "in row 1"),
        ([-1, -2] * 15, "-2 and -1 in 30 rows"),
        ([0] * 100, "0 in 100 rows"),
        ([999] * 40, "999 in 40 rows"),
        ([-999] * 400, "-999 in 400 rows"),
    ],
)
def test_mistakes_and_codes_do_not_tilt_the_line(values, named, tasks):
    given = table()
    given.loc[: len(values) - 1, "x"] = values
    with pytest.warns(SuspectDataWarning, match=named):
        fit = estimator("normal", tasks).fit(given, "y", "site")
    clean = estimator("normal", tasks).fit(given[len(values) :], "y", "site")
    np.testing.assert_allclose(slope(fit), slope(clean), atol=0.05)
    assert fit.idata_["observed_data"].sizes["row"] == 600


def doses(response):
    rng = np.random.default_rng(0)
    x = rng.choice([9.0, 19, 29, 49, 99, 999], 600)
    return pd.DataFrame(
        {"x": x, "y": response(x) + rng.normal(0, 5, 600), "site": np.arange(600) % 4}
    )


@both
def test_far_values_on_the_line_have_their_full_leverage(tasks):
    with warnings.catch_warnings(action="error", category=SuspectDataWarning):
        fit = estimator("normal", tasks).fit(doses(lambda x: 80 - 0.05 * x), "y", "site")
    _, lower, upper = slope(fit)
    assert lower < -0.05 < upper < lower + 0.012  # The other doses alone leave 0.025.


@both
@pytest.mark.parametrize("at_top", [19.8, -30], ids=["levels off", "reverses"])
def test_a_repeated_far_value_is_predicted_from_its_own_rows(at_top, tasks, tmp_path):
    given = doses(lambda x: np.where(x < 999, 0.2 * x, at_top))
    with pytest.warns(SuspectDataWarning, match="999"):
        fit = estimator("normal", tasks).fit(given, "y", "site")
    assert slope(fit)[0] == pytest.approx(0.2, abs=0.02)
    fit.save(tmp_path / "fit.nc")
    new = pd.DataFrame({"x": [49, 999], "site": 0})
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(fit.predict(new), [9.8, at_top], atol=1.5)
        np.testing.assert_array_equal(bt.load(tmp_path / "fit.nc").predict(new), fit.predict(new))


def test_a_long_tail_and_a_distant_site_are_not_far():
    rng, given = np.random.default_rng(0), table()
    given["income"] = rng.lognormal(0, 1, 600)
    given.loc[given["site"] == 0, ["x", "y"]] += 100
    with warnings.catch_warnings(action="error", category=SuspectDataWarning):
        assert slope(estimator("normal").fit(given, "y", "site"))[0] == pytest.approx(1, abs=0.1)


def test_a_single_rows_level_is_not_shared(tmp_path):
    given = table()
    given.loc[3, ["x", "y"]] = 431.125, 87.0
    with pytest.warns(SuspectDataWarning, match="431.125"):
        fit = estimator("normal").fit(given, "y", "site")
    assert float(fit.members_[0].posterior["far_level"].mean()) == pytest.approx(60, abs=6)
    fit.save(tmp_path / "fit.nc")
    loaded, content = bt.load(tmp_path / "fit.nc"), (tmp_path / "fit.nc").read_bytes()
    assert all((member.posterior["far_level"] == 0).all() for member in loaded.members_)
    assert b"431.1" not in content and np.float64(431.125).tobytes() not in content


def test_named_codes_are_missing_and_no_screen_believes_the_table():
    given = table()
    given.loc[:29, "x"], given.loc[40:44, "y"] = 25.0, 30.0
    with pytest.warns(UserWarning, match="missing in 5 row"):
        named = estimator("normal", missing_values={"x": 25, "y": 30}).fit(given, "y", "site")
    blank = given.replace({"x": {25: np.nan}, "y": {30: np.nan}})
    plain = estimator("normal").fit(blank.dropna(subset="y"), "y", "site")
    assert named.score(given, "y") == pytest.approx(plain.score(blank, "y"))
    given.loc[:29, "x"] = -999
    fit = estimator("normal", screen=False, nonlinear=False).fit(given, "y", "site")
    assert slope(fit)[0] == pytest.approx(np.polyfit(given["x"], given["y"], 1)[0], abs=0.002)


@both
def test_under_a_log_link_a_typing_error_in_a_new_row_has_a_bounded_prediction(tasks):
    fit = estimator("normal", tasks, family="gamma").fit(table(), "y", "site")
    with pytest.warns(ExtrapolationWarning, match="far outside"):
        near, far, further = fit.predict(pd.DataFrame({"x": [45, 1e6, 1e9], "site": 0}))
    assert near < far == pytest.approx(further) and far < 2000


def test_popular_prices_are_no_spikes():
    rng, given = np.random.default_rng(0), table()
    popular = rng.choice([0.79, 0.99, 1.19, 1.39, 1.46], 600, p=[0.05, 0.2, 0.25, 0.2, 0.3])
    given["price"] = np.where(rng.random(600) < 0.1, rng.uniform(1.15, 1.5, 600).round(2), popular)
    with warnings.catch_warnings(action="error", category=SuspectDataWarning):
        assert "far values" not in estimator("normal").fit(given, "y", "site").summary()


def test_scattered_far_values_share_a_level_with_new_ones_beside_them():
    rng, given = np.random.default_rng(0), table()
    given.loc[:19, "x"], given.loc[:19, "y"] = rng.uniform(200, 300, 20), rng.normal(70, 4, 20)
    with pytest.warns(SuspectDataWarning, match="in 20 rows"):
        fit = estimator("normal").fit(given, "y", "site")
    np.testing.assert_allclose(
        fit.predict(pd.DataFrame({"x": [27, 195, 305]})), [27, 70, 70], atol=3
    )
