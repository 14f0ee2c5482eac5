"""The default's effects are those on the mean, within sites, whatever the noise is like."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import bayes_transfer as bt
from bayes_transfer.data.columns import SuspectDataWarning
from tests.regression.simulations import estimator, sites

both = pytest.mark.parametrize("tasks", [False, True], ids=["sites", "tasks"])


def trial(outcome, seed=0, treated=0.5, rows=600):
    rng = np.random.default_rng(seed)
    x, age = 1.0 * (rng.permutation(rows) < treated * rows), rng.normal(50, 10, rows)
    return pd.DataFrame(
        {"x": x, "age": age, "y": outcome(rng, x, age), "site": np.arange(rows) % 5}
    )


def sandwich(table, term="x"):
    """Least squares within sites: the slope, and its HC3 standard error."""
    others = " + ".join(table.columns.drop(["y", "site"]))
    fit = smf.ols(f"y ~ {others} + C(site)", table).fit(cov_type="HC3")
    return fit.params[term], fit.bse[term]


def assert_like_least_squares(fit, table, term="x"):
    (slope, error), found = sandwich(table, term), fit.effects().loc[term]
    assert abs(found["mean"] - slope) < 1.1 * error
    assert 0.75 < (found["upper"] - found["lower"]) / (2 * 1.645 * error) < 1.8


NOISES = {
    "responders": lambda r, x, a: 20 * x * (r.random(len(x)) < 0.15) + r.normal(50, 3, len(x)),
    "equal medians": lambda r, x, a: r.lognormal(3, 0.5 + 0.5 * x),
    "equal means": lambda r, x, a: r.gamma(4 - 3.3 * x, 100 / (4 - 3.3 * x)),
    "rare costs": lambda r, x, a: r.gamma(9, 600, len(x)) + 2e5 * (r.random(len(x)) < 0.02 * x),
    "counts": lambda r, x, a: r.poisson(np.exp(a / 10 - 4)) + 9 * x * (r.random(len(x)) < 0.2),
}


@both
@pytest.mark.filterwarnings("ignore:Some outcomes lie far")
@pytest.mark.parametrize("noise", NOISES)
def test_an_effect_is_that_on_the_mean(noise, tasks):
    table = trial(NOISES[noise])
    fit = estimator("normal", tasks).fit(table, "y", "site")
    assert_like_least_squares(fit, table)
    predicted = pd.Series(fit.predict(table)).groupby(table["x"]).mean()
    error = sandwich(table)[1]
    np.testing.assert_allclose(predicted, table.groupby("x")["y"].mean(), atol=1.5 * error)


@both
def test_a_small_noisy_arm_gets_its_due_width(tasks):
    table = trial(lambda r, x, a: x + r.normal(0, 1 + 3 * x), treated=0.1)
    fit = estimator("normal", tasks).fit(table, "y", "site")
    assert_like_least_squares(fit, table)
    interval = fit.predict_interval(table)
    widths = (interval["upper"] - interval["lower"]).to_series().groupby(table["x"]).mean()
    np.testing.assert_allclose(widths, 2 * 1.645 * np.array([1, 4]), rtol=0.25)


def test_noise_that_grows_at_both_ends_of_a_predictor_widens_only_its_effect():
    table = trial(lambda r, x, a: x + r.normal(0, 0.2 + ((a - 50) / 10) ** 2), rows=2000)
    fit = estimator("normal", nonlinear=False).fit(table, "y", "site")
    for term in ("x", "age"):
        assert_like_least_squares(fit, table, term)


def test_sites_without_noise_do_not_decide_the_effect():
    table = trial(lambda r, x, a: 0 * x)
    table["y"] = table["site"] + 10.0 * table["x"] * (table["site"] < 3) * (table["age"] > 55)
    fit = estimator("normal", interactions=False).fit(table, "y", "site")
    found, slope = fit.effects().loc["x"], sandwich(table)[0]
    assert (
        found["mean"] == pytest.approx(slope, rel=0.15) and found["lower"] < slope < found["upper"]
    )


def test_outcomes_follow_the_skew_stay_possible_and_keep_the_mean():
    table = trial(lambda r, x, a: (r.random(len(x)) < 0.7) * r.lognormal(0, 1, len(x)) * 2 + 0 * a)
    fit = estimator("normal", family="normal").fit(table, "y", "site")
    drawn = fit.predict_draws(table[:200])
    assert drawn["outcome"].min() == 0
    assert float(drawn["outcome"].mean()) == pytest.approx(
        float(drawn["expected"].mean()), rel=0.02
    )
    levels = [0.5, 0.75, 0.95]
    np.testing.assert_allclose(drawn["outcome"].quantile(levels), table["y"].quantile(levels), 0.25)


@both
def test_a_strange_outcome_is_kept_and_named_but_not_shared(tasks, tmp_path):
    table = trial(lambda r, x, a: x + r.normal(10, 1, len(x))).rename(index="patient{}".format)
    table.loc["patient77", "y"] = 312.25
    with pytest.warns(SuspectDataWarning, match="312.25 in row patient77"):
        fit = estimator("normal", tasks).fit(table, "y", "site")
    assert_like_least_squares(fit, table)
    assert "patient77" in fit.summary() and 312.25 in fit.idata_["observed_data"]["y"]
    fit.save(tmp_path / "fit.nc")
    fit.report(tmp_path / "report.html")
    for path in tmp_path.iterdir():
        assert b"patient77" not in path.read_bytes() and b"312.25" not in path.read_bytes()


def confounded(seed, sites=30, rows=12):
    """The predictor follows the site's level, and has no effect within a site."""
    rng, site = np.random.default_rng(seed), np.arange(sites * rows) % sites
    level = rng.normal(size=sites)[site]
    x, y = rng.normal(level, 0.5), rng.normal(2 * level)
    return pd.DataFrame({"x": x, "y": y, "site": site})


@both
@pytest.mark.parametrize(("sites", "rows"), [(30, 12), (150, 3), (6, 20)])
def test_effects_are_within_sites(sites, rows, tasks):
    table = confounded(0, sites, rows)
    found, (slope, error) = estimator("normal", tasks).fit(table, "y", "site"), sandwich(table)
    assert abs(found.effects().loc["x", "mean"] - slope) < 0.5 * error


def test_a_new_site_is_predicted_from_what_differs_between_sites():
    fit, new = estimator("normal").fit(confounded(0), "y", "site"), confounded(1, sites=200, rows=3)
    pooled = smf.ols("y ~ x", confounded(0)).fit().predict(new)
    predicted = fit.predict(new)
    assert np.mean((predicted - new["y"]) ** 2) < 1.05 * np.mean((pooled - new["y"]) ** 2)
    assert 0.85 < fit.validate(new.drop(columns="site"), "y")["coverage"].item() < 0.95
    assert fit.predict(new[7:8]) == pytest.approx(predicted[7])


def test_a_tasks_gain_does_not_stand_in_for_the_shared_effects():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-2, 2, (1200, 5)), columns=[*"abcdx"])
    table["y"] = np.sin(2 * table[[*"abcd"]]).sum(axis=1) + table["x"] + rng.normal(size=1200)
    fit = estimator("normal", True).fit(table, "y", np.arange(1200) % 3)
    assert fit.effects().loc["x", "mean"] == pytest.approx(1, abs=0.1)


def test_an_effect_on_a_curve_is_the_change_over_one_unit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.exponential(2, 3000), "share": rng.uniform(0, 0.1, 3000)})
    y = 3 * np.sqrt(X["dose"]) + 20 * X["share"] + rng.normal(0, 0.3, 3000)
    found = estimator("normal").fit(X, y, np.arange(3000) % 4).effects()["mean"]
    truth = np.mean(3 * np.sqrt(X["dose"] + 1) - 3 * np.sqrt(X["dose"]))
    np.testing.assert_allclose(found, [truth, 20], rtol=0.03)


@both
def test_what_the_rows_cannot_tell_is_marked(tasks, tmp_path):
    rng, site = np.random.default_rng(0), np.arange(900) % 9
    ward = rng.choice([*"abcd"], 900)
    X = pd.DataFrame({"age": rng.normal(size=900), "beds": np.sqrt(site + 1) % 0.7, "ward": ward})
    X["wing"], ill = np.where(X["ward"] < "c", "east", "west"), rng.random(900) < 0.3
    X["scan"] = np.where(ill, np.nan, rng.normal(size=900))
    fit = estimator("bernoulli", tasks).fit(X, ill, site)
    found = fit.effects()
    unknown = ["ward[c]", "ward[d]", "wing[west]", "scan"]
    assert found.index[found["note"] == "not estimable"].tolist() == unknown
    assert found.index[found["note"] == "between sites"].tolist() == ["beds"]
    assert found["lower"].isna().tolist() == found.index.isin(unknown).tolist()
    assert "not estimable" in " ".join(fit.summary().paragraphs)
    with pytest.raises(ValueError, match="not estimable"):
        fit.plot_effect("scan")
    fit.report(tmp_path / "report.html")
    assert ">nan" not in (tmp_path / "report.html").read_text("utf-8")
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bt.load(tmp_path / "fit.nc").effects(), found)


@both
def test_a_predictor_that_never_meets_a_target_is_refused(tasks):
    table = trial(lambda r, x, a: x + r.normal(size=len(x))).assign(person=np.arange(600) % 150)
    first = table.index < 150
    table = table.assign(x=table["x"].where(first), y=table["y"].mask(first))
    with pytest.raises(ValueError, match=r"\['x'\] have values only in rows without a target"):
        estimator("normal", tasks).fit(table, "y", "site", group="person")


@both
def test_effects_by_level_are_those_of_separate_regressions(tasks):
    table = trial(lambda r, x, a: r.normal(size=len(x)), seed=1, rows=1000)
    table["smoker"] = np.where(np.arange(1000) % 7 < 2, "yes", "no")
    table["y"] += table["x"] * np.where(table["smoker"] == "yes", 0.7, 0.4)
    fit = estimator("normal", tasks).fit(table, "y", "site")
    before, found = fit.effects(), fit.effects(by="smoker").xs("x", level="term")
    assert found.index.tolist() == ["no", "yes", "yes - no"] and fit.effects().equals(before)
    own = [sandwich(rows.drop(columns="smoker")) for _, rows in table.groupby("smoker")]
    slopes, errors = np.transpose([*own, (own[1][0] - own[0][0], np.hypot(own[0][1], own[1][1]))])
    np.testing.assert_allclose(found["mean"], slopes, atol=0.04)
    np.testing.assert_allclose(found["upper"] - found["lower"], 2 * 1.645 * errors, rtol=0.35)
    with pytest.raises(ValueError, match=r"\['x', 'smoker'\]; got 'age'"):
        fit.effects(by="age")


def test_a_clear_slope_allows_for_a_bend_too_slight_to_be_selected():
    """The mean of a censored outcome is convex, so its change over a unit exceeds its slope."""
    covered = {"auto": 0, False: 0}
    for seed, nonlinear in product(range(0, 16, 2), covered):
        X, y, site, truth = sites("censored", seed)
        fit = estimator("censored", family="normal", nonlinear=nonlinear, draws=300)
        effect = fit.fit(X, y, site).effects().loc["large"]
        covered[nonlinear] += effect["lower"] < truth[2] < effect["upper"]
    assert covered["auto"] >= 6 and covered[False] <= 4


def test_a_slope_that_a_long_tail_carries_stays_a_line():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.choice([9.0, 19, 29, 49, 99, 999], 400), "site": [*"abcd"] * 100}
    )
    table["y"] = 80 - 0.05 * table["x"] + rng.normal(0, 5, 400)
    assert_like_least_squares(estimator("normal").fit(table, "y", "site"), table)


def test_a_few_zeros_are_no_hurdle():
    X, y, site, _ = sites("gamma")
    assert estimator("gamma", draws=50).fit(X, y, site).family_ == "gamma"
    y[:3] = 0
    assert estimator("gamma", draws=50).fit(X, y, site).family_ == "normal"


@pytest.mark.parametrize(("outcome", "seed"), [("lognormal", 8), ("gamma", 1), ("hurdle", 19)])
def test_an_effect_allows_for_a_log_link_that_lost_by_chance(outcome, seed):
    X, y, site, truth = sites(outcome, seed, spread=0.15 * (seed % 2))
    fit = estimator(outcome).fit(X, y, site)
    assert fit.family_ == "normal"
    effects = fit.effects(0.9)
    assert effects.loc["large", "lower"] < truth[2] < effects.loc["large", "upper"]
    widths = effects["upper"] - effects["lower"]
    assert widths["none"] < 0.6 * widths["large"]
