"""Effects, terms, repeated measures, mistyped cells and validation, against what is known."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from sklearn.metrics import roc_auc_score

import bayes_transfer as bt
from bayes_transfer.data.columns import SuspectDataWarning
from tests.invariance.simulations import clinic
from tests.regression.calibration import effect_coverage, ranks
from tests.regression.simulations import estimator, sites


@pytest.mark.parametrize("outcome", ["normal", "bernoulli"])
def test_effect_intervals_cover_zero_small_and_large_effects(outcome):
    covered = np.mean([effect_coverage(outcome, seed) for seed in range(12)], axis=0)
    assert covered.min() >= 0.75 and 0.86 <= covered.mean() < 0.99


def test_simulation_based_calibration():
    found = pd.DataFrame([ranks("poisson", seed) for seed in range(16)])
    assert 0.83 < found.stack().between(0.05, 0.95).mean() < 0.97


def test_permuted_targets_have_no_effects_and_give_the_base_rate():
    X, y, site, _ = sites("bernoulli", rows=150)
    X = X.join(pd.DataFrame(np.random.default_rng(1).normal(size=(900, 8))).add_prefix("x"))
    fit = estimator("bernoulli").fit(X, np.random.default_rng(2).permutation(y), site)
    assert (fit.effects().eval("lower * upper") > 0).mean() <= 0.25
    assert np.abs(fit.predict_proba(X)[:, 1] - y.mean()).mean() < 0.04


def test_effects_are_those_of_statsmodels_and_the_same_everywhere(tmp_path):
    X, y, site, _ = sites("bernoulli", rows=400)
    X = X.assign(large=50 + 10 * X["large"])
    fit = estimator("bernoulli").fit(X, y, site)
    design = pd.get_dummies(X.assign(site=site.astype(str)), drop_first=True, dtype=float)
    theirs = sm.Logit(y, sm.add_constant(design)).fit(disp=False)
    effects = fit.effects()
    np.testing.assert_allclose(effects["mean"][:3], theirs.get_margeff().margeff[:3], 0.05, 0.002)
    np.testing.assert_allclose(effects["odds_ratio"], np.exp(theirs.params[1:6]), 0.025)
    assert effects["reference"].tolist() == ["per unit"] * 3 + ["a"] * 2
    assert (
        (effects["new_lower"] < effects["lower"]) & (effects["upper"] < effects["new_upper"])
    ).all()
    assert fit.summary().coefficients.equals(effects)
    fit.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "{:.3g} to {:.3g}".format(*effects.loc["large", ["lower", "upper"]]) in page
    assert (
        page.index("Verdict")
        < page.index(f"y = True, with {y.sum():,} events")
        < page.index("Effects</h2>")
    )
    dose, change = fit.plot_effect("large").lines[-1].get_data()
    assert np.polyfit(dose, change, 1)[0] == pytest.approx(effects["mean"]["large"], rel=0.15)
    pyplot.close("all")


def test_interactions_and_curves_by_level_are_found():
    def table(seed):
        X, y, site, _ = sites("normal", seed, rows=250)
        return X, y + X["small"] * X["large"] + 2 * np.sin(2 * X["none"]) * (X["ward"] == "b"), site

    new, truth, _ = table(1)
    fits = [
        estimator("normal", interactions=x).fit(*table(0))
        for x in ("auto", [("small", "large")], False)
    ]
    found, named, none = (np.mean((fit.predict(new) - truth) ** 2) for fit in fits)
    assert found < 1.35 < named - 0.2 < none - 0.9
    assert (
        "small:large" in fits[0].summary().paragraphs[1]
        and "none:ward" in fits[0].summary().paragraphs[1]
    )


def test_a_site_level_predictor_has_the_uncertainty_of_its_sites():
    X, y, site, _ = sites("normal", count=20, rows=60)
    beds = np.random.default_rng(1).normal(size=20)
    effect = (
        estimator("normal")
        .fit(X.assign(beds=beds[site]), y + beds[site], site)
        .effects()
        .loc["beds"]
    )
    means = (y + beds[site] - 0.6 * X["large"]).groupby(site).mean()
    np.testing.assert_allclose(
        effect[["lower", "upper"]].astype(float),
        sm.OLS(means, sm.add_constant(beds)).fit().conf_int(0.1).iloc[1],
        atol=0.05,
    )


def test_repeated_measures_do_not_pass_for_differences_between_sites():
    verdicts, patient = [], np.arange(1200) // 10
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"age": rng.normal(size=120)[patient], "dose": rng.normal(size=1200)})
        y = X @ [1, 1] + 1.5 * rng.normal(size=120)[patient] + rng.normal(size=1200)
        fit = estimator("normal").fit(X, y, patient // 30, group=patient)
        verdicts.append(fit.verdict_)
    assert verdicts.count("invariant") >= 5
    theirs = sm.MixedLM(y, sm.add_constant(X), patient).fit()
    np.testing.assert_allclose(
        fit.effects().loc["age", ["lower", "upper"]].astype(float),
        theirs.conf_int(0.1).loc["age"],
        atol=0.1,
    )
    assert float(fit.members_[0].posterior["group_spread"].mean()) == pytest.approx(
        theirs.cov_re.iloc[0, 0] ** 0.5, rel=0.07
    )
    assert 0.87 < fit.validate(X, y)["coverage"].item() < 0.94


@pytest.mark.parametrize("tasks", [False, True])
@pytest.mark.parametrize("factor", [10, 0])
def test_one_mistyped_predictor_changes_neither_the_verdict_nor_the_error(tasks, factor):
    X, y, site = clinic(rows=660)
    table = X.assign(dose=20 + X["dose"], y=30 + y)
    mistyped = table.copy()
    mistyped.loc[77, "dose"] *= factor
    clean = estimator("normal", tasks).fit(table, "y", site)
    with pytest.warns(SuspectDataWarning, match="in row 77"):
        fit = estimator("normal", tasks).fit(mistyped, "y", site)
    errors = [1 - x.score(table[::5], table["y"][::5], *[site[::5]] * tasks) for x in (fit, clean)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)
    assert fit.sets_["predictors"][0] == clean.sets_["predictors"][0]
    assert tasks or fit.verdict_ == clean.verdict_ == "invariant"


def test_validation_agrees_with_scikit_learn_and_statsmodels():
    fit = estimator("bernoulli").fit(*sites("bernoulli")[:3])
    X, y, site, _ = sites("bernoulli", 1, rows=300)
    found, chance, own = fit.validate(X, y, site), fit.predict_proba(X)[:, 1], site == 2
    row, line = (
        found.loc["2"],
        sm.Logit(y[own], sm.add_constant(np.log(chance / (1 - chance))[own])).fit(disp=False),
    )
    assert row["auc"] == pytest.approx(roc_auc_score(y[own], chance[own]))
    assert row["observed_over_expected"] == pytest.approx(y[own].sum() / chance[own].sum())
    assert row["calibration_slope"] == pytest.approx(line.params.iloc[1], rel=0.01)
    np.testing.assert_allclose(
        row[["calibration_slope_lower", "calibration_slope_upper"]],
        line.conf_int(0.1).iloc[1],
        atol=0.08,
    )
    lower, upper = found.next_site.loc["auc", ["lower", "upper"]]
    assert 0.5 < lower < found["auc"].median() < upper < 0.85
    assert [label.get_text() for label in found.plot_forest().axes[0].get_yticklabels()].count(
        "next site"
    ) == 1
    pyplot.close("all")


def test_a_sites_mean_outcome_has_an_honest_interval():
    inside = []
    fit = estimator("normal").fit(*sites("normal", count=12)[:3])
    X, y, site, _ = sites("normal", 1, count=30, rows=60)
    outcome = fit.predict_draws(X)["outcome"]
    for k in range(30):
        lower, upper = outcome[:, site == k].mean("sample").quantile([0.05, 0.95])
        inside.append(lower < y[site == k].mean() < upper)
    assert np.mean(inside) >= 0.8


def test_thirty_local_rows_move_a_task_towards_its_own_base_rate():
    X, y, site, _ = sites("bernoulli", rows=200)
    y = y | ((site == 0) & (np.random.default_rng(0).random(1200) < 0.8))
    hidden = (site == 0) & (y.index >= 30)
    fit = bt.MultiTaskClassifier(inference="laplace", random_state=0).fit(
        X, y.astype(object).mask(hidden), site
    )
    moved = fit.predict_proba(X[hidden], 0)[:, 1].mean() - y[site > 0].mean()
    assert 0.4 < moved / (y[:30].mean() - y[site > 0].mean()) < 1
    assert fit.summary().tasks["unlabelled"]["0"] == 170 and fit.classes_.tolist() == [False, True]
