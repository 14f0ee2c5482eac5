"""The model that the user sees is the one that is fitted, predicted from and reported."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import special
from sklearn.base import clone

import bayes_transfer as bt
from tests.fewshot.shortcuts.worlds import World
from tests.samples import embeddings
from tests.weight_priors import base_weights

QUICK = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 0}


def noisy_labels(model):
    noise = pm.Beta("noise", 2, 8)
    chances = (1 - noise) * model["expected"] + noise / len(model.coords["class"])
    return bt.replace_distribution(model, "label", pm.Categorical.dist(chances))


def each_kind():
    X, y, new, _ = embeddings(np.random.default_rng(0), [4, 3, 5], width=40, queries=3)
    prior = bt.fewshot.GaussianPrior().fit(base_weights(width=40)[0])
    world = World(width=40)
    rows, labels, sites, _ = world.labelled()
    return new, {
        "default": ({"class_frequencies": "observed"}, (X, y), {}),
        "copies": ({}, (np.r_[X, X[:3]], np.r_[y, y[:3]]), {}),
        "unlabelled": ({"inference": "laplace"}, (X, y), {"unlabelled": new}),
        "map": ({"inference": "map"}, (X, y), {}),
        "environments": ({"inference": "laplace"}, (rows, labels), {"environment": sites}),
        "weight prior": ({"prior": prior}, (X, y), {}),
        "literal": ({"prior": prior, "literal": True, "inference": "laplace"}, (X, y), {}),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", each_kind()[1])
def test_pymc_alone_recomputes_the_predictions(kind):
    new, (settings, task, more) = each_kind()[0], each_kind()[1][kind]
    clf = bt.FewShotClassifier(None, draws=100, random_state=0, **settings).fit(*task, **more)
    ours, idata = clf.predict_draws(new), clf.idata_
    own = pm.compute_log_likelihood(
        idata,
        model=clf.model_,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs=QUICK["compile_kwargs"],
    )
    np.testing.assert_allclose(own["label"], idata["log_likelihood"]["label"], atol=1e-3)
    with clf.model_:
        pm.set_data(clf.model_data(new))
        theirs = pm.sample_posterior_predictive(
            idata, var_names=["expected"], predictions=True, **QUICK
        )
    expected = theirs["predictions"]["expected"].to_numpy().reshape(ours["expected"].shape)
    np.testing.assert_allclose(ours["expected"], expected, atol=1e-4)
    assert clf.predict_draws(new).identical(ours)


def with_copies():
    X, y, new, _ = embeddings(np.random.default_rng(0), [4, 3, 5], width=40, queries=3)
    return np.r_[X, X[:3], X[:3]], np.r_[y, y[:3], y[:3]], new


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("change", [None, noisy_labels])
def test_near_copies_share_a_likelihood_and_are_simulated_singly(change):
    X, y, new = with_copies()
    clf = bt.FewShotClassifier(None, model=change, inference="laplace", draws=200, random_state=0)
    model, idata = clf.fit(X, y).model_, clf.idata_
    weight = model["weight"].get_value()
    assert not model.potentials and weight.sum() == pytest.approx(12)

    drawn = pm.sample_posterior_predictive(idata, model, var_names=["expected", "label"], **QUICK)
    chances, labels = (drawn["posterior_predictive"][k].to_numpy() for k in ("expected", "label"))
    if change:
        rate = idata["posterior"]["noise"].to_numpy()[..., None, None]
        chances = (1 - rate) * chances + rate / 3
    own = np.log(chances[..., np.arange(len(y)), y])
    np.testing.assert_allclose(idata["log_likelihood"]["label"], weight * own, atol=1e-3)
    for simulated in (labels, idata["posterior_predictive"]["label"].to_numpy()):
        shares = np.eye(3)[simulated].mean(axis=(0, 1))
        np.testing.assert_allclose(shares, chances.mean(axis=(0, 1)), atol=0.12)

    before = clf.sample_prior_predictive(X, y, draws=20)["prior_predictive"]["label"]
    assert before.shape == (1, 20, len(y)) and set(np.unique(before)) == {0, 1, 2}
    np.testing.assert_allclose(clf.predict_proba(new).sum(axis=1), 1, atol=1e-4)
    assert clf.summary()["held_out_probability"].between(0, 1).all()
    assert "Weighted(Categorical" in clf._repr_mimebundle_()["text/html"]


def test_outcomes_follow_their_probabilities(fitted, task):
    draws = fitted.predict_draws(task[2])
    shares = (draws["outcome"] == draws["class"]).mean("draw").transpose("sample", "class")
    np.testing.assert_allclose(shares, draws["expected"].mean("draw"), atol=0.06)


def test_a_prior_by_name_is_fitted_shown_and_saved(fitted, task, tmp_path):
    X, y, new, _ = task
    clf = clone(fitted).set_params(priors={"temperature": pm.LogNormal.dist(0, 0.01)})
    assert float(clf.sample_prior_predictive(X, y)["prior"]["temperature"].max()) < 1.1
    clf.fit(X, y).save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert float(loaded.idata_["posterior"]["temperature"].mean()) == pytest.approx(1, abs=0.02)
    assert loaded.predict_proba(new).max(axis=1).mean() < 0.6
    assert "LogNormal(0, 0.01)" in loaded._repr_mimebundle_()["text/html"]
    with pytest.raises(ValueError, match=r"'heat'.*temperature"):
        clf.set_params(priors={"heat": pm.Normal.dist()}).fit(X, y)


def test_a_changed_model_is_predicted_from_and_asked_for_again(fitted, task, tmp_path):
    X, y, new, _ = task
    clf = clone(fitted).set_params(model=noisy_labels, draws=250, target_accept=0.9)
    draws = clf.fit(X, y).predict_draws(new[:5])["expected"].to_numpy()
    posterior, data = clf.idata_["posterior"], clf.model_data(new[:5])
    noise = (
        data["design"] @ posterior["deviation"].values
        + data["unseen_design"] @ posterior["unseen"].values
    )
    logits = posterior["temperature"].values[..., None, None] * data["scores"]
    logits += noise @ clf.model_["loadings"].get_value().T
    rate = posterior["noise"].values[..., None, None]
    expected = (1 - rate) * special.softmax(logits, axis=-1) + rate / 5
    np.testing.assert_allclose(draws, expected.reshape(draws.shape), atol=1e-4)
    assert (clf.summary()["held_out_probability"] < 0.95).all()

    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert "noise" in loaded.idata_["posterior"]
    with pytest.raises(ValueError, match=r"set_params\(model="):
        loaded.predict(new)
    loaded.set_params(model=noisy_labels)
    np.testing.assert_array_equal(loaded.predict_draws(new[:5])["expected"], draws)
    loaded.report(tmp_path / "report.html")
    assert "the model" in (tmp_path / "report.html").read_text("utf-8")


def test_an_intervention_reaches_the_predictions(fitted, task):
    clf = clone(fitted).set_params(model=lambda m: pm.do(m, {"temperature": 0.0}), inference="map")
    with pytest.raises(ValueError, match="no free variable"):
        clf.fit(*task[:2])
    probabilities = clf.set_params(inference="laplace").fit(*task[:2]).predict_proba(task[2])
    assert (
        probabilities.max(axis=1).mean() < fitted.predict_proba(task[2]).max(axis=1).mean() - 0.25
    )


@pytest.mark.filterwarnings("ignore")
def test_arviz_compares_the_prior_and_perturbs_it(fitted):
    plt.switch_backend("agg")
    az.plot_prior_posterior(fitted.idata_, var_names=["temperature"])
    plt.close("all")
    table = az.psense_summary(fitted.idata_, var_names=["temperature"])
    assert 0 < table.loc["temperature", "prior"] < 1
