"""Saved fits, reports and plots."""

import re
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from matplotlib import pyplot

import bayes_transfer as bt
from tests.invariance.simulations import clinic, quick
from tests.regression.test_files import first_log_density

FIXTURES = Path(__file__).parent / "fixtures"
# What `first_log_density` gave in the release that wrote these files.
RELEASED = {"regressor": -168.683712, "classifier": -51.693609}


def elpd(fit):
    """Of a few rows, since ArviZ is slow."""
    few = fit.idata_.map_over_datasets(lambda x: x.isel(row=slice(5), missing_dims="ignore"))
    return az.loo(few, reff=1.0).elpd


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_a_saved_fit_is_the_same_fit(name, tmp_path):
    X, y, site = clinic(rows=60, binary=name == "classifier")
    kind = bt.InvariantClassifier if name == "classifier" else bt.InvariantRegressor
    fitted = quick(X, y, site, kind, draws=200)
    fitted.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert loaded.get_params() == fitted.get_params() and loaded.summary() == fitted.summary()
    xr.testing.assert_identical(loaded.predict_interval(X), fitted.predict_interval(X))
    assert loaded.effects().equals(fitted.effects())
    with pytest.warns(UserWarning, match="data=True"):
        assert not {"observed_data", "log_likelihood"} & set(loaded.idata_.children)
    assert "rows" not in xr.open_datatree(tmp_path / "fit.nc", phony_dims="sort").load().children
    assert (loaded.check_environments() == fitted.check_environments()).all(axis=None)
    with pytest.raises(ValueError, match="data=True"):
        loaded.sample_posterior_predictive()
    fitted.save(tmp_path / "rows.nc", data=True)
    with pytest.warns(UserWarning, match="loaded with its training data"):
        bt.load(tmp_path / "rows.nc").save(tmp_path / "again.nc")
    assert elpd(bt.load(tmp_path / "again.nc")) == pytest.approx(elpd(fitted))
    again = bt.load(tmp_path / "again.nc").sample_posterior_predictive()
    xr.testing.assert_equal(again, fitted.sample_posterior_predictive())
    content = (tmp_path / "fit.nc").read_bytes()
    (tmp_path / "fit.nc").write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match="truncated"):
        bt.load(tmp_path / "fit.nc")


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_the_first_files_still_open(name, tmp_path):
    loaded, expected = bt.load(FIXTURES / f"{name}.nc"), np.load(FIXTURES / f"{name}.npz")
    X = np.array([[0.5, -1, "b", 2, 0], [np.nan, 3, None, -1, 1]], dtype=object)
    np.testing.assert_allclose(loaded.predict_interval(X).to_dataarray(), expected["interval"])
    np.testing.assert_allclose(loaded.inclusion_, expected["inclusion"])
    loaded.report(tmp_path / "report.html")
    assert loaded.verdict_ in (tmp_path / "report.html").read_text("utf-8")
    assert loaded.summary().coefficients.empty and "invariant" in loaded.summary().weights
    assert first_log_density(loaded) == pytest.approx(RELEASED[name])
    assert len(loaded.plot_coefficients().axes) == 7
    assert np.isfinite(loaded.idata_["log_likelihood"]["y"]).all()
    with pytest.raises(ValueError, match="needs a refit"):
        loaded.effects()
    drawn = loaded.predict_draws(X)["expected"].mean("draw")
    np.testing.assert_allclose(drawn, expected["interval"][0], atol=0.02)
    loaded.save(tmp_path / "again.nc")
    again = bt.load(tmp_path / "again.nc")
    xr.testing.assert_identical(again.predict_interval(X), loaded.predict_interval(X))
    assert again.sample_posterior_predictive()["observed_data"]["y"].size


def test_a_fit_that_uses_no_predictor_is_saved_and_reported(tmp_path):
    X, y, site = clinic()
    fitted = quick(X[["lucky"]], y - y.groupby(site).transform("mean"), np.arange(len(y)) % 3)
    assert fitted.sets_["predictors"][0] == ()
    fitted.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    loaded.report(tmp_path / "report.html")
    assert "slope" not in loaded.members_[-1].posterior and "lucky" in loaded.effects().index


def test_names_stay_text_in_the_report(tmp_path):
    X, y, site = clinic()
    X = X.rename(columns={"dose": "<script>alert(1)</script>", "age": r"$\cost^$"})
    fitted = quick(X, y, site.replace("site 0", "<b>NA</b>"), inference="nuts")
    fitted.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in (page, fitted.summary()._repr_html_(), fitted._repr_mimebundle_()["text/html"]):
        assert "&lt;script&gt;" in text and not re.search("<script|<b>|https?:", text)
    assert page.count("data:image/png") == 3 and "passed its convergence check" in page


def test_the_plots_show_the_fit(regressor):
    bars = regressor.plot_inclusion().containers[0]
    np.testing.assert_allclose(sorted(bars.datavalues), sorted(regressor.inclusion_))
    (panel,) = regressor.plot_coefficients(["marker"], prob=0.99).axes
    gains = np.array([1.5, 0.4, -0.8])
    slopes = panel.containers[0].lines[0].get_xdata().astype(float)
    np.testing.assert_allclose(slopes, gains / (1 + gains**2), atol=0.1)
    X, y, site = clinic()
    design = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))[site == "site 0"]
    lower, upper = panel.containers[0].lines[2][0].get_segments()[0][:, 0]
    expected = sm.OLS(y[site == "site 0"], design).fit().conf_int(0.01).loc["marker"]
    np.testing.assert_allclose([lower, upper], expected, atol=0.015)
    _, *curves = regressor.plot_coverage().lines
    at_90 = [curve.get_ydata()[90] for curve in curves]
    np.testing.assert_allclose(at_90, regressor.check_environments()["coverage"], atol=0.01)
    with pytest.raises(ValueError, match="terms must be"):
        regressor.plot_coefficients(["height"])
    drawn = [ax for number in pyplot.get_fignums()[-3:] for ax in pyplot.figure(number).axes]
    assert [bool(ax.get_xlabel() and ax.get_ylabel()) for ax in drawn] == [True] * 3
    pyplot.close("all")


def test_a_notebook_cell_shows_the_verdict(regressor):
    shown = regressor._repr_mimebundle_()["text/plain"]
    assert "Verdict: invariant. Given dose, age and ward" in shown
    assert re.search(r"marker +0 +0 +1$", shown, re.M)
    assert regressor.environments_ == ["site 0", "site 1", "site 2"]
