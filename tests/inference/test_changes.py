import json

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayes_transfer as bt
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes, describe

X, Y = np.array([[1.0, 0], [0, 1], [1, 1]]), np.array([1.0, 2, 4])
POINT = {"slope": np.array([0.5, 1.0]), "noise": 2.0}


def default():
    with pm.Model(coords={"term": ["a", "b"]}) as model:
        model.add_coord("row", length=len(X))
        x = pm.Data("x", X, dims=("row", "term"))
        expected = pm.Deterministic("expected", x @ pm.Normal("slope", dims="term"), dims="row")
        noise, target = pm.HalfNormal("noise"), pm.Data("target", Y, dims="row")
        pm.Normal("y", expected, noise, observed=target, dims="row")
    return model


def log_density(model):
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    return plain.compile_logp(mode="FAST_COMPILE")(POINT)


def likelihood(distribution=stats.norm):
    return distribution.logpdf(Y, loc=X @ POINT["slope"], scale=2).sum()


@pytest.mark.parametrize("saved", [False, True])
def test_priors_replace_the_named_variables_and_survive_a_file(saved):
    priors = {"slope": pm.Laplace.dist([0, 1], 3), "noise": pm.Gamma.dist(mu=1, sigma=0.5)}
    changes = Changes.of(priors, None)
    if saved:
        changes = Changes.from_json(json.loads(json.dumps(changes.to_json())))
    model = changes.apply(default())
    prior = stats.laplace.logpdf(POINT["slope"], [0, 1], 3).sum()
    prior += stats.gamma.logpdf(2, 4, scale=0.25)
    assert log_density(model) == pytest.approx(prior + likelihood())
    assert describe(model).loc["slope", "distribution"] == "Laplace(0 to 1, 3)"
    assert not describe(model).query("role == 'likelihood'")["distribution"].str.count(r"f\(").any()
    assert model.named_vars_to_dims["slope"] == ("term",)


def test_a_prior_brings_its_own_support():
    model = Changes.of({"slope": pm.Uniform.dist(5, 6)}, None).apply(default())
    slopes = bt.sample(model, inference="laplace", random_state=0)["posterior"]["slope"]
    assert 5 < slopes.min() < slopes.max() < 6


def test_another_likelihood_predicts_for_new_rows():
    def heavy_tails(model):
        noise = pm.StudentT.dist(4, mu=model["expected"], sigma=model["noise"])
        return bt.replace_distribution(model, "y", noise)

    model = Changes.of(None, heavy_tails).apply(default(), needs=["expected", "y"])
    prior = stats.norm.logpdf(POINT["slope"]).sum() + stats.halfnorm.logpdf(2)
    student = stats.t.logpdf(Y, 4, X @ POINT["slope"], 2).sum()
    assert log_density(model) == pytest.approx(prior + student)

    posterior = bt.sample(model, inference="laplace", random_state=0)["posterior"].to_dataset()
    new = {"x": np.eye(2).repeat(2, axis=0), "target": np.zeros(4)}
    drawn = forward.evaluate(model, posterior, ["expected", "y"], new, 0)
    np.testing.assert_allclose(drawn["expected"], posterior["slope"][0].to_numpy() @ new["x"].T)
    errors = (drawn["y"] - drawn["expected"]) / posterior["noise"][0].to_numpy()[:, None]
    assert stats.kstest(errors.ravel(), stats.t(4).cdf).pvalue > 0.01


def test_a_discrete_likelihood_can_replace_a_continuous_one():
    model = default()
    model = bt.replace_distribution(model, "y", pm.Poisson.dist(pm.math.exp(model["expected"])))
    prior = stats.norm.logpdf(POINT["slope"]).sum() + stats.halfnorm.logpdf(2)
    counts = stats.poisson.logpmf(Y, np.exp(X @ POINT["slope"])).sum()
    assert log_density(model) == pytest.approx(prior + counts)


def test_the_log_prior_is_that_of_each_draw():
    posterior = bt.sample(default(), inference="laplace", random_state=0)["posterior"].to_dataset()
    groups = forward.prior_groups(default(), posterior, 0)
    expected = stats.norm.logpdf(posterior["slope"]).sum(axis=-1)
    np.testing.assert_allclose(groups["log_prior"]["slope"], expected)
    assert float(groups["prior"]["slope"].std()) == pytest.approx(1, abs=0.1)


def test_a_prior_that_is_code_is_asked_for_again():
    priors = {"noise": pm.Truncated.dist(pm.Cauchy.dist(0, 1), lower=0)}
    loaded = Changes.from_json(Changes.of(priors, None).to_json())
    with pytest.raises(ValueError, match=r"set_params\(priors=...\)"):
        loaded.apply(default())
    model = loaded.completed_by(priors, None).apply(default())
    prior = stats.norm.logpdf(POINT["slope"]).sum() + stats.halfcauchy.logpdf(2)
    assert log_density(model) == pytest.approx(prior + likelihood())


@pytest.mark.parametrize(
    ("priors", "function", "message"),
    [
        ({"slopes": pm.Normal.dist()}, None, r"slopes.*\['slope', 'noise'\]"),
        ({"noise": 3.0}, None, r"\.dist"),
        ({"slope": pm.Normal.dist(shape=3)}, None, r"shape \(2,\)"),
        ({"noise": pm.Poisson.dist(1)}, None, "continuous"),
        ([pm.Normal.dist()], None, "dict"),
        (None, "robust", "function"),
        (None, lambda model: None, "returned NoneType"),
        (None, lambda model: pm.Model(model=None), r"lacks \['y'\]"),
        (None, lambda model: pm.do(model, {"y": Y}), "observes nothing"),
    ],
)
def test_bad_changes_name_their_cause(priors, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Changes.of(priors, function).apply(default(), needs=["y"])
