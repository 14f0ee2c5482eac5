"""The learnt prior against quadrature and closed forms, and inside a new study's model."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import stats

import bayes_transfer as bt
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer
from bayes_transfer.priors.studies.density import approximate
from bayes_transfer.priors.studies.model import build_model, model_data
from bayes_transfer.priors.studies.reading import read_studies
from tests.priors.studies import references
from tests.priors.studies.references import regression_fit, regression_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HERE = Path(__file__).parent
TABLE = pd.DataFrame({"mean": [-1.3, -0.4, -1.1, -0.9, -1.9], "sd": [0.2, 0.3, 0.4, 0.2, 0.35]})
GRID, LEVELS = np.linspace(-12, 10, 1101), [0.05, 0.25, 0.5, 0.75, 0.95]
SLOW = {"mode": "FAST_COMPILE"}


def levels_of(draws, density):
    """The exact probabilities below the quantiles of ``draws`` at `LEVELS`."""
    return np.interp(np.quantile(draws, LEVELS), GRID + 0.01, density.cumsum() / density.sum())


@pytest.fixture(scope="module")
def stated():
    priors = {"mean": pm.Normal.dist(0, 0.5), "spread": pm.HalfNormal.dist(1)}
    return bt.learn_prior(TABLE.assign(n=50), ["x"], vague=0, priors=priors, random_state=0)


@pytest.fixture(scope="module")
def fits():
    """The level at the age of 50 is the same in all studies, and the slope is not."""
    rng = np.random.default_rng(0)
    slopes = [0.9, 1.5, 0.6, 1.2, 1.8, 1.0]
    return [regression_fit(rng, *regression_rows(rng, 200, 10, slope)) for slope in slopes]


@pytest.fixture(scope="module")
def prior(fits):
    return bt.learn_prior(fits, ["b", "sigma"], random_state=0)


@pytest.fixture(scope="module")
def new_study(prior):
    """From a level to the fit of 40 rows under the learnt prior, and that under a flat one."""

    def build(age, y):
        with pm.Model(coords={"term": ["age", "one"]}) as model:
            v = prior.variables()
            mean = v["b"][0] * pm.Data("age", age) + v["b"][1]
            pm.Normal("outcome", mean, v["sigma"], observed=pm.Data("y", y))
        return model

    def fit(level):
        rng = np.random.default_rng(1)
        age, noise = regression_rows(rng, 40, 0, 0)
        y = level + age - 50 + 2 * stats.zscore(noise)  # The noise is that of the earlier studies.
        idata = infer(Recipe(build, {"age": age, "y": y}), Options(progressbar=False), rng)
        return idata, regression_fit(rng, age, y)

    return fit


def level(draws):
    return (draws["b"].sel(term="one") + 50 * draws["b"].sel(term="age")).to_numpy()


def test_one_quantity_agrees_with_quadrature(stated):
    likelihood = references.normal_likelihood(TABLE["mean"], TABLE["sd"])
    exact = references.next_study(likelihood, stats.norm(0, 0.5), stats.halfnorm(), GRID)
    np.testing.assert_allclose(levels_of(stated.sample(50_000)["x"], exact), LEVELS, atol=0.015)
    information = np.average(np.gradient(np.log(exact), GRID) ** 2, weights=exact)
    rows = 50 * information / np.mean(TABLE["sd"] ** -2)
    assert stated.summary()["ess_rows"].item() == pytest.approx(rows, rel=0.1)
    assert {v.name for v in stated.model_.free_RVs} == {"mean", "spread"}


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_default_agrees_with_quadrature_in_any_unit(unit):
    likelihood = references.normal_likelihood(TABLE["mean"], TABLE["sd"])
    scatter = TABLE["mean"].std()
    exact = references.next_study(likelihood, stats.norm(0, 50), stats.halfcauchy(0, scatter), GRID)
    draws = bt.learn_prior(TABLE * unit, "x", vague=0, random_state=0).sample(50_000)["x"] / unit
    np.testing.assert_allclose(levels_of(draws, exact), LEVELS, atol=0.015)


def test_one_study_leaves_the_spread_to_its_prior():
    with pytest.warns(UserWarning, match="says nothing of the spread"):
        lone = bt.learn_prior(TABLE[:1], ["x"], vague=0, random_state=0)
    row = lone.summary().iloc[0]
    assert row["spread"] == pytest.approx(5 * 0.2, rel=0.1)
    assert row["upper"] - row["lower"] > 40 * 0.2
    assert "says nothing of the spread" in lone._repr_html_()
    with pytest.raises(ValueError, match="at least two"):
        lone.leave_one_out()


def test_leaving_out_a_study_finds_the_odd_one():
    table = pd.DataFrame({"mean": [0.1, 0, -0.1, 3], "sd": 0.1}, index=[*"abcd"])
    check = bt.learn_prior(table, ["x"], random_state=0).leave_one_out().droplevel("element")
    assert check["inside"].to_dict() == {"a": True, "b": True, "c": True, "d": False}
    assert check.loc["d", "quantile"] > 0.99


def test_the_visible_model_is_the_documented_one(prior):
    """Any weighted sum has a half-Cauchy spread, and the sampled form has the same density."""
    model = prior.model_
    data = model_data(model["estimates"].get_value(), model["covariances"].get_value())
    spread, correlation = pm.draw([model["spread"], model["correlation"]], 600, 0, **SLOW)
    weights = spread * [1, 50, 0]
    spreads = np.sqrt(np.vecdot(weights, np.matvec(correlation, weights)))
    scale = np.linalg.norm([1, 50, 0] @ data["unit"])
    assert stats.kstest(spreads, stats.halfcauchy(0, scale).cdf).pvalue > 0.01

    sampled, rng = build_model(**data), np.random.default_rng(0)
    values = sampled.replace_rvs_by_values([sampled["mean"], sampled["wishart_below"]])
    outputs = sampled.compile_fn([sampled.logp(), *values], inputs=sampled.value_vars, **SLOW)
    plain, gaps = model.compile_logp(**SLOW), []
    for _ in range(3):
        point = {v.name: rng.normal(size=(3,) * v.ndim) for v in sampled.value_vars}
        density, mean, below = outputs(point)
        jacobian = 0
        for name, place, at in (("white_mean", 1, mean), ("white_below", 2, below)):
            moved = [outputs(point | {name: point[name] + e})[place] - at for e in np.eye(3)]
            jacobian += np.linalg.slogdet(moved)[1]
        own = {name: x for name, x in point.items() if not name.startswith("white")}
        gaps.append(plain(own | {"mean": mean, "wishart_below": below}) + jacobian - density)
    assert np.ptp(gaps) < 1e-5


def test_correlations_between_studies_are_kept(prior):
    """The intercepts range over 60, so independent spreads would lose the common level."""
    draws = prior.sample(20_000)
    assert 9 < np.quantile(level(draws), 0.1) < np.quantile(level(draws), 0.9) < 11
    lower, upper = draws["b"].sel(term="age").quantile([0.1, 0.9])
    assert lower < 0.7 and upper > 1.6
    assert draws["b"].sel(term="age").min() < 0 < draws["sigma"].min()


@pytest.mark.parametrize("density", ["mixture", "gaussian", "laplace"])
def test_each_density_keeps_the_correlation_and_has_a_far_wider_vague_part(density):
    rng = np.random.default_rng(0)
    truth = stats.multivariate_t([5, 0], [[1, 0.09], [0.09, 0.01]], df=5, seed=0).rvs(5000)
    fitted = approximate(truth, density, 0.0, rng)
    learnt, vague = fitted.sample(20_000, rng), replace(fitted, vague=1.0).sample(20_000, rng)
    assert np.corrcoef(learnt.T)[0, 1] == pytest.approx(0.9, abs=0.02)
    np.testing.assert_allclose(learnt.std(axis=0), truth.std(axis=0), rtol=0.1)
    for middle in ((25, 75), (2.5, 97.5)):
        assert (stats.iqr(vague, 0, middle) > 10 * stats.iqr(learnt, 0, middle)).all()


def test_a_new_study_borrows_if_it_agrees_and_gets_away_if_not(new_study):
    idata, alone = (fit["posterior"] for fit in new_study(10))
    assert level(idata).std() < 0.7 * level(alone).std()
    idata, alone = (fit["posterior"] for fit in new_study(30))
    assert abs(level(idata).mean() - level(alone).mean()) < 0.3 * level(alone).std()
    assert level(idata).std() == pytest.approx(level(alone).std(), rel=0.15)


def test_a_fit_that_used_the_prior_stands_for_its_own_data(new_study):
    idata, alone = new_study(10)
    with pytest.warns(UserWarning, match="study 2 used a learnt prior"):
        studies = read_studies([alone, idata["posterior"].to_dataset()], ["b", "sigma"], None, None)
    at_50 = np.array([[1, 50, 0], [0, 1, 0], [0, 0, 1]])
    errors = np.sqrt((at_50 @ studies.covariances @ at_50.T).diagonal(0, 1, 2))
    np.testing.assert_allclose(errors[1], errors[0], rtol=0.2)
    assert (np.abs(np.diff(studies.estimates @ at_50.T, axis=0)) < 0.4 * errors[0]).all()


def test_pymc_draws_and_samples_the_same_prior(prior):
    with pm.Model() as model:
        prior.variables()
        drawn = pm.sample_prior_predictive(300, random_seed=0, compile_kwargs=SLOW)["prior"]
        settings = {"nuts_sampler": "pymc", "compute_convergence_checks": False, "chains": 1}
        idata = pm.sample(5, tune=5, compile_kwargs=SLOW, progressbar=False, **settings)
        with pytest.raises(ValueError, match=r"already has \['b', 'sigma'\]"):
            prior.variables()
    assert idata["posterior"]["b"].dims == ("chain", "draw", "term")
    assert stats.ks_2samp(level(drawn)[0], level(prior.sample())[0]).pvalue > 0.01

    # The density in which the chains move is the prior's, times the transform's Jacobian.
    (white,), value = model.free_RVs, np.array([0.5, -2.0, 1.0])
    transform, density = model.rvs_to_transforms[white], model.compile_logp(**SLOW)
    moved = transform.backward(value + np.r_[np.zeros((1, 3)), 1e-6 * np.eye(3)]).eval(**SLOW)
    expected = (
        prior._density._log_density(moved[:1]) + np.linalg.slogdet((moved[1:] - moved[0]) / 1e-6)[1]
    )
    assert density({model.value_vars[0].name: value}) == pytest.approx(expected.item(), abs=1e-4)
    np.testing.assert_allclose(transform.forward(moved[0]).eval(**SLOW), value)


def test_a_model_with_other_labels_is_refused(prior):
    with pytest.raises(ValueError, match="'term' lacks one, and adds sex"):
        prior.variables(pm.Model(coords={"term": ["age", "sex"]}))
    with pytest.raises(TypeError, match="inside a `with pm"):
        prior.variables()


def test_a_saved_prior_is_the_same(prior, stated, tmp_path):
    for each in (prior, stated):
        each.save(tmp_path / "prior.nc")
        loaded = bt.load(tmp_path / "prior.nc")
        pd.testing.assert_frame_equal(loaded.summary(), each.summary())
        assert loaded.model_.str_repr() == each.model_.str_repr()
    kept = bt.load(HERE.parent / "fixtures" / "learnt-prior-5.nc").summary()
    np.testing.assert_allclose(
        kept.loc["x", ["median", "upper"]].tolist(), [-1.11, 0.82], atol=0.03
    )


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_the_guide(tmp_path, monkeypatch):
    page, names = (HERE.parents[2] / "docs" / "earlier-studies.md").read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, names)
    assert [ax.get_xlabel() for ax in pyplot.gcf().axes] == ["intercept", "slope", "sigma"]
    pyplot.close()
    # The 15 rows alone would give the slope a standard deviation of about 0.27.
    slope = names["idata"]["posterior"]["slope"]
    assert abs(slope.mean() - 0.5) < 0.2 and slope.std() < 0.2
