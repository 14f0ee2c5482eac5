"""The PyMC model, and the user's changes to it."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import bayes_transfer as bt
from tests.regression.simulations import estimator, sites

X, Y, SITE, _ = sites("normal", count=4, rows=40, spread=0.2)
X = X[["small", "large"]]


def test_plain_pymc_recomputes_the_stacks_predictions():
    fit, new = estimator("normal", draws=300).fit(X, Y, SITE), X[:5].assign(small=np.nan)
    assert len(fit.members_) > 1 and sum(m.weight for m in fit.members_) == pytest.approx(1)
    means, squares = 0, 0
    for i, member in enumerate(fit.members_):
        with member.model:
            pm.set_data(fit.model_data(new, member=i))
            y = pm.sample_posterior_predictive(
                member.posterior,
                random_seed=0,
                progressbar=False,
                compile_kwargs={"mode": "FAST_COMPILE"},
            )["posterior_predictive"]["y"]
        means += member.weight * y.mean(("chain", "draw")).to_numpy()
        squares += member.weight * (y**2).mean(("chain", "draw")).to_numpy()
    drawn = fit.predict_draws(new)["outcome"]
    np.testing.assert_allclose(means, drawn.mean("draw"), atol=0.15)
    np.testing.assert_allclose(np.sqrt(squares - means**2), drawn.std("draw"), rtol=0.12)


def test_priors_are_those_that_the_user_names(tmp_path):
    priors = {"slope": pm.Normal.dist(3, 0.01), "intercept_spread": pm.Uniform.dist(2, 3)}
    fit = estimator("normal", priors=priors, inference="auto", draws=300)
    prior = fit.sample_prior_predictive(X, Y, SITE, draws=50)
    assert (
        prior["prior"]["intercept_spread"].min() > 2
        and prior["prior_predictive"]["y"].sizes["row"] == 160
    )
    with pytest.warns(bt.ConvergenceWarning, match="ESS"):
        posterior = fit.set_params(draws=60).fit(X, Y, SITE).idata_["posterior"]
    np.testing.assert_allclose(posterior["slope"].mean(), 3, atol=0.01)
    assert 2 < posterior["intercept_spread"].min() < posterior["intercept_spread"].mean() < 2.5
    assert "Uniform(2, 3)" in fit._repr_mimebundle_()["text/plain"]
    fit.save(tmp_path / "fit.nc")
    assert bt.load(tmp_path / "fit.nc").priors.keys() == priors.keys()
    with pytest.raises(ValueError, match=r"priors names \['slopes'\].*'slope_spread'"):
        estimator("normal", priors={"slopes": pm.Normal.dist()}).fit(X, Y, SITE)


def test_a_normal_prior_on_one_term_is_in_its_own_units(tmp_path):
    table = X.assign(**{"mg/kg": 50 * X["large"]}).drop(columns="large")
    settings = {"invariant": table.columns, "inference": "variational"}
    wide = estimator("normal", True, **settings).fit(table, Y, SITE).effects().loc["mg/kg"]
    error = (wide["upper"] - wide["lower"]) / 3.29
    priors = {"slope[mg/kg]": pm.Normal.dist(wide["mean"] - error, error / 3)}
    fit = estimator("normal", True, priors=priors, **settings).fit(table, Y, SITE)
    found = fit.effects().loc["mg/kg"]
    assert found["mean"] == pytest.approx(wide["mean"] - 0.87 * error, abs=0.1 * error)
    assert found["upper"] - found["lower"] == pytest.approx(3.29 * error / 10**0.5, rel=0.1)
    drawn = fit.idata_["prior"]["slope[mg per kg]"]
    assert float(drawn.std()) == pytest.approx(error / 3, rel=0.15)
    fit.save(tmp_path / "fit.nc")
    assert bt.load(tmp_path / "fit.nc").priors.keys() == priors.keys()
    with pytest.raises(ValueError, match=r"slope\[mg\]'\], which is none of .*slope\[small\]"):
        fit.set_params(priors={"slope[mg]": pm.Normal.dist()}).fit(table, Y, SITE)


@pytest.mark.filterwarnings("ignore:The chains did not pass")
def test_any_other_prior_on_one_term_goes_to_nuts():
    priors = {"slope[small]": pm.Uniform.dist(-0.5, -0.4)}
    fit = estimator("normal", True, priors=priors, invariant=X.columns, inference="auto", draws=200)
    found = fit.fit(X, Y, SITE).effects()
    assert -0.5 < found.loc["small", "lower"] < found.loc["small", "upper"] < -0.4
    assert found.loc["large", "lower"] > 0


@pytest.mark.filterwarnings("ignore:The chains did not pass")
def test_predictions_are_the_mean_of_a_changed_likelihood():
    def shifted(model):
        return bt.replace_distribution(model, "y", pm.Normal.dist(model["expected"] + 3, 1))

    def floored(model):
        chance = 0.2 + 0.8 * model["expected"][:, 1]
        return bt.replace_distribution(model, "y", pm.Bernoulli.dist(chance))

    settings = {"invariant": X.columns, "inference": "nuts", "draws": 200}
    fit = estimator("normal", True, model=shifted, **settings).fit(X, Y, SITE)
    assert fit.predict(X, SITE).mean() == pytest.approx(Y.mean(), abs=0.1)
    fit = estimator("bernoulli", True, model=floored, **settings).fit(X, Y > 0, SITE)
    assert fit.predict_proba(X, SITE)[:, 1].mean() == pytest.approx((Y > 0).mean(), abs=0.04)


def test_a_changed_model_fits_predicts_and_reports(tmp_path):
    def wide_and_alike(model):
        model = bt.replace_distribution(model, "y", pm.Normal.dist(model["expected"], 5))
        return pm.do(model, {"slope_spread": 1e-3})

    fit = estimator("normal", True, model=wide_and_alike, invariant=X.columns, draws=200)
    interval = fit.fit(X, Y, SITE).predict_interval(X[:20], task=0)
    np.testing.assert_allclose(interval["upper"] - interval["lower"], 2 * 1.645 * 5, rtol=0.12)
    effects = fit.effects()
    np.testing.assert_allclose(
        effects["upper"] - effects["lower"], 2 * 1.645 * 5 / 160**0.5, rtol=0.3
    )
    assert (fit.check_tasks()["coverage"] == 1).all()
    fit.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert "slope" in loaded.idata_["posterior"] and loaded.effects().equals(effects)
    with pytest.raises(ValueError, match=r"set_params\(model="):
        loaded.predict(X, task=0)
    np.testing.assert_allclose(
        loaded.set_params(model=wide_and_alike).predict(X[:20], 0), interval["mean"]
    )


def test_idata_has_the_users_rows_and_identified_slopes():
    X, y, site, _ = sites("normal")
    order = np.random.default_rng(0).permutation(len(X))
    X, y, site = X.iloc[order].rename(index="p{}".format), y.iloc[order].to_numpy(), site[order]
    X.iloc[::7, 0] = np.nan
    fits = [estimator("normal", tasks, draws=300).fit(X, y, site) for tasks in (False, True)]
    for idata in (fit.idata_ for fit in fits):
        assert idata["log_likelihood"]["row"].values.tolist() == X.index.tolist()
        np.testing.assert_array_equal(idata["observed_data"]["y"], y)
        slopes = idata["posterior"]["slope"].std(("chain", "draw")).to_series()
        assert (
            slopes.index.tolist() == [*X.columns[:3], "ward[b]", "ward[c]"] and slopes.max() < 0.2
        )
        assert {"prior", "log_prior"} <= idata.children.keys()
    assert az.compare(dict(zip("ab", (fit.idata_ for fit in fits), strict=True)))["dse"].max() < 2.5


def test_the_samplers_settings_are_passed_on():
    fit = estimator(
        "normal",
        True,
        inference="variational",
        draws=50,
        chains=2,
        tune=40,
        target_accept=0.99,
        device="cpu",
    )
    with pytest.warns(bt.ConvergenceWarning) as caught:
        statistics = fit.fit(X, Y, SITE).members_[0].idata["sample_stats"]
    assert fit.members_[0].posterior.attrs["inference"] == "variational"
    assert not any("NUTS" in str(warning.message) for warning in caught)
    assert statistics["lp"].shape == (2, 50) and statistics["acceptance_rate"].mean() > 0.85
