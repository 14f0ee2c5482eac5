"""Priors from tables of counts, against quadrature on a fixed grid."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import special, stats

import bayes_transfer as bt
from bayes_transfer.priors.studies.model import Counts, build_model, model_data
from tests.priors.studies import references

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ARMS = Path(__file__).parents[4] / "shared" / "data" / "tables" / "spondylitis_placebo.csv"
RARE = pd.DataFrame({"events": [0, 2, 0, 1, 0, 4], "n": [80, 150, 40, 100, 200, 120]})
LEVELS, SLOW = [0.05, 0.25, 0.5, 0.75, 0.95], {"mode": "FAST_COMPILE"}


def learn(table, **options):
    priors = {"mean": pm.Normal.dist(0, 2), "spread": pm.HalfNormal.dist(1)}
    return bt.learn_prior(table, "x", vague=0, priors=priors, random_state=0, **options)


def assert_agrees(draws, likelihood, grid):
    exact = references.next_study(likelihood, stats.norm(0, 2), stats.halfnorm(), grid)
    ends = references.quantiles(exact, grid, LEVELS)
    np.testing.assert_allclose((ends > draws.to_numpy().T).mean(axis=0), LEVELS, atol=0.015)


@pytest.fixture(scope="module")
def rare():
    return learn(RARE)


@pytest.mark.skipif(not ARMS.exists(), reason="The placebo arms are in ../shared, which is absent.")
def test_the_placebo_arms_are_worth_what_rbest_says():
    table, grid = pd.read_csv(ARMS).rename(columns={"r": "events"}), np.linspace(-6, 4, 401)
    prior = learn(table)
    likelihood = references.binomial_likelihood(table["events"], table["n"], grid)
    assert_agrees(prior.sample(50_000)["x"], likelihood, grid)
    assert prior.summary()["ess_rows"].item() == pytest.approx(38, rel=0.1)


def test_rare_events_agree_with_quadrature(rare):
    grid = np.linspace(-14, 4, 361)
    likelihood = references.binomial_likelihood(RARE["events"], RARE["n"], grid)
    assert_agrees(rare.sample(50_000)["x"], likelihood, grid)


def test_events_in_an_exposure_give_the_rate():
    table, grid = RARE.assign(exposure=RARE["n"] / 7), np.linspace(-12, 6, 361)
    expected = np.outer(table["exposure"], np.exp(grid))
    likelihood = references.count_likelihood(stats.poisson.pmf(table[["events"]], expected), grid)
    rates = learn(table, support={"x": "positive"}).sample(50_000)["x"]
    assert_agrees(np.log(rates), likelihood, grid)


@pytest.mark.parametrize("binomial", [True, False])
def test_the_sampled_form_integrates_the_visible_one_at_any_spread(binomial):
    counts = Counts(np.array([0.0, 1, 3000]), np.array([1e3, 100, 1e4]), binomial)
    mean, variance = counts.moments()
    data = model_data(mean[:, None], variance[:, None, None]) | counts.data
    sampled, visible = build_model(**data), build_model(**data | {"geometry": None})
    inputs, form = [sampled["mean"], sampled["spread"]], sampled["count"]
    terms = visible.logp([visible["count"], visible["deviation"]], sum=False)
    joint = visible.compile_fn(terms, inputs=visible.value_vars, **SLOW)
    values, gaps = np.linspace(-3, 3, 4001) ** 5 * 3, []
    for at, spread in [(-1.5, 1), (-4, 3), (2, 10), (-100, 100)]:
        rows = mean + values[:, None]
        if binomial:
            exact = stats.binom.logpmf(counts.events, counts.totals, special.expit(rows))
        else:
            exact = stats.poisson.logpmf(counts.events, counts.totals * np.exp(rows.clip(max=50)))
        exact += stats.norm.logpdf((rows - at) / spread)
        point = {"mean": [at], "spread_log__": np.log([spread])}
        np.testing.assert_allclose(
            sum(joint(point | {"deviation": (mean - at) / spread})), exact[2000]
        )
        total = special.logsumexp(exact, 0, np.gradient(values)[:, None] / spread).sum()
        gaps.append(total - form.eval(dict(zip(inputs, [[at], [spread]], strict=True)), **SLOW))
    assert np.ptp(gaps) < 0.01


def test_by_default_studies_without_events_lower_the_prior():
    events = np.random.default_rng(1).binomial(100, 0.005, 14)
    table = pd.DataFrame({"events": events, "n": 100})
    row = bt.learn_prior(table, "p", support={"p": "unit"}, random_state=0).summary().iloc[0]
    assert row["lower"] < 0.005 < row["upper"]
    assert 0.6 < row["median"] / (events.mean() / 100) < 1


def test_no_events_at_all_need_a_prior_on_the_mean():
    row = learn(RARE.assign(events=0)).summary().iloc[0]
    assert special.expit(row["median"]) < 3 / RARE["n"].sum() and np.isfinite(row["ess_rows"])


def test_leaving_out_a_study_predicts_its_events():
    table = pd.DataFrame({"events": [0, 1, 2, 40], "n": 100}, index=[*"abcd"])
    check = learn(table, draws=1000).leave_one_out().droplevel("element")
    assert check["events"].tolist() == [0, 1, 2, 40] and check.loc["d", "quantile"] > 0.99
    assert check["inside"].tolist() == [True, True, True, False]
    assert check.loc["a", "quantile"] > 0 and check.loc["d", "median"] <= 2


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_a_saved_prior_keeps_its_counts(rare, tmp_path):
    rare.save(tmp_path / "prior.nc")
    loaded = bt.load(tmp_path / "prior.nc")
    pd.testing.assert_frame_equal(loaded.summary(), rare.summary())
    assert loaded.model_["count"].owner.op.name == "binomial"
    np.testing.assert_array_equal(loaded.model_["events"].get_value(), RARE["events"])
    medians = loaded.plot().axes[0].collections[1].get_offsets()[:6, 0]
    pyplot.close()
    jeffreys = stats.beta.median(RARE["events"] + 0.5, RARE["n"] - RARE["events"] + 0.5)
    np.testing.assert_allclose(medians, special.logit(jeffreys), atol=0.05)
