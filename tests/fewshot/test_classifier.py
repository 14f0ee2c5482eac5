import copy
import pickle

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import timm
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from tests.samples import embeddings, image_folder, tiny_network


def classifier(inference="laplace", **settings):
    return bt.FewShotClassifier(
        **{"backbone": None, "inference": inference, "random_state": 0, **settings}
    )


@parametrize_with_checks([classifier("map")])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_predictions_are_labelled_and_consistent(fitted, task):
    new = task[2]
    probabilities, interval = fitted.predict_proba(new), fitted.predict_interval(new, prob=0.9)
    assert interval["mean"].dims == fitted.predict_set(new).dims == ("sample", "class")
    assert interval["class"].to_numpy().tolist() == fitted.classes_.tolist()
    np.testing.assert_array_equal(interval["mean"], probabilities)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    narrow = fitted.predict_interval(new, prob=0.5)
    assert (
        np.diff(
            [interval["lower"], narrow["lower"], probabilities, narrow["upper"], interval["upper"]],
            axis=0,
        )
        >= 0
    ).all()
    np.testing.assert_allclose(fitted.predict_proba(new[7:8]), probabilities[7:8], atol=1e-6)
    assert fitted.predict_interval(new[:0]).sizes == {"sample": 0, "class": 5}


def test_intervals_are_quantiles_of_the_draws(fitted, task):
    draws = fitted.predict_draws(task[2])["expected"].transpose(..., "draw").to_numpy()
    interval = fitted.predict_interval(task[2], prob=0.8)
    np.testing.assert_allclose(interval["mean"], draws.mean(axis=2), atol=1e-5)
    middling = ((interval["mean"] > 0.2) & (interval["mean"] < 0.8)).to_numpy()
    for end, level in (("lower", 0.1), ("upper", 0.9)):
        below = (draws < interval[end].to_numpy()[..., None]).mean(axis=2)
        np.testing.assert_allclose(below[middling], level, atol=0.003)


def test_one_seed_gives_one_result(fitted, task):
    again, other = (classifier("auto", random_state=seed).fit(*task[:2]) for seed in (0, 1))
    assert again.idata_["posterior"].identical(fitted.idata_["posterior"])
    np.testing.assert_array_equal(again.predict_proba(task[2]), fitted.predict_proba(task[2]))
    assert not other.idata_["posterior"].equals(fitted.idata_["posterior"])


@pytest.mark.parametrize("inference", ["laplace", "map"])
def test_the_approximations_stay_near_nuts(fitted, task, inference):
    approximate = classifier(inference).fit(*task[:2]).predict_proba(task[2])
    assert np.abs(approximate - fitted.predict_proba(task[2])).mean() < 0.025


def test_map_says_that_it_has_no_intervals(task):
    with pytest.warns(UserWarning, match="no width"):
        interval = classifier("map").fit(*task[:2]).predict_interval(task[2])
    np.testing.assert_allclose(interval["lower"], interval["upper"], atol=1e-6)


@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(st.integers(0, 10**6), st.integers(-8, 8), st.sampled_from([[5] * 5, [9, 8, 5, 2, 1]]))
def test_order_units_and_names_do_not_matter(seed, exponent, shots):
    rng = np.random.default_rng(seed)
    X, y, new, _ = embeddings(rng, shots)
    rows, columns, names = rng.permutation(25), rng.permutation(64), rng.permutation(5)
    expected = classifier().fit(X, y).predict_proba(new)
    changed = classifier().fit(X[rows][:, columns] * 10.0**exponent, names[y[rows]])
    found = changed.predict_proba(new[:, columns] * 10.0**exponent)
    np.testing.assert_allclose(found[:, names], expected, atol=1e-3)


@pytest.mark.parametrize("shots", [1, 5])
def test_calibrated_and_as_accurate_as_logistic_regression(shots):
    rng, ours, theirs, truths = np.random.default_rng(1), [], [], []
    for _ in range(200 if shots == 1 else 60):
        X, y, new, truth = embeddings(rng, [shots] * 5)
        ours.append(classifier().fit(X, y).predict_proba(new))
        theirs.append(LogisticRegression().fit(X, y).predict_proba(new))
        truths.append(truth)
    found, peer = (measures(np.concatenate(p), np.concatenate(truths)) for p in (ours, theirs))
    assert found["accuracy"] > peer["accuracy"] - 0.005
    assert found["nll"] < peer["nll"]
    assert found["ece"] < (0.08 if shots == 1 else 0.05)
    assert found["coverage"] > 0.88


def test_intervals_narrow_with_more_examples():
    widths = []
    for shots in (1, 5, 40):
        X, y, new, _ = embeddings(np.random.default_rng(0), [shots] * 5, separation=0.5)
        interval = classifier().fit(X, y).predict_interval(new)
        widths.append(float((interval["upper"] - interval["lower"]).mean()))
    assert widths[0] > 1.3 * widths[1] > 1.3**2 * widths[2]


def test_a_large_class_does_not_swallow_the_rest():
    rng, shares = np.random.default_rng(0), []
    for _ in range(30):
        X, y, new, _ = embeddings(rng, [20, 1, 1, 1, 1])
        shares.append(np.mean(classifier().fit(X, y).predict(new) == 0))
    assert 0.12 < np.mean(shares) < 0.3


@pytest.mark.parametrize(
    ("shots", "lengths", "most"),
    [([5] * 5, [1] + [0.35] * 4, 0.22), ([1] + [5] * 4, [0.3] * 5, 0.42)],
    ids=["tight", "one example"],
)
def test_a_class_unlike_the_rest_does_not_draw_their_rows(shots, lengths, most):
    rng, shares = np.random.default_rng(0), []
    y, truth = np.repeat(range(5), shots), np.repeat(range(5), 100)
    for _ in range(20):
        means = rng.normal(size=(5, 64)) * np.c_[lengths]
        X, new = (rng.normal(means[c]) for c in (y, truth))
        shares.append(np.mean(classifier("map").fit(X, y).predict(new) == 0))
    assert 0.18 < np.mean(shares) < most


def test_class_frequencies_follow_bayes_rule_and_are_matched_by_name(task):
    X, y, new, _ = task
    frequencies = {"fir": 6, "ash": 1, "elm": 1, "cedar": 1, "beech": 1}
    expected = classifier("map").fit(X, y).predict_proba(new) * [1, 1, 1, 1, 6]
    found = classifier("map", class_frequencies=frequencies).fit(X, y).predict_proba(new)
    np.testing.assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-6)
    observed = classifier("map", class_frequencies="observed").fit(
        X, np.repeat([0, 1, 2, 3, 4], [21, 1, 1, 1, 1])
    )
    assert observed.summary()["frequency"].tolist() == [0.84, 0.04, 0.04, 0.04, 0.04]


def test_novelty_flags_other_classes_and_few_of_its_own():
    rng, scores, novel = np.random.default_rng(0), [], []
    for _ in range(20):
        X, y, new, truth = embeddings(rng, [5] * 7, separation=1.0)
        scores.append(classifier("map").fit(X[y < 5], y[y < 5]).novelty_score(new))
        novel.append(truth >= 5)
    scores, novel = np.concatenate(scores), np.concatenate(novel)
    assert roc_auc_score(novel, scores) > 0.9
    assert 0.005 < np.mean(scores[~novel] > 0.95) < 0.08


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_takes_the_result_as_it_is(fitted):
    summary = az.summary(fitted.idata_, round_to="none")
    assert summary["r_hat"].max() <= 1.01
    assert "temperature" in summary.index
    assert -25 * np.log(5) < az.loo(fitted.idata_).elpd < 0
    plt.switch_backend("agg")
    assert (
        len(az.plot_ppc_pava(fitted.idata_, data_type="categorical").viz["figure"].item().axes) >= 5
    )
    az.plot_ppc_rootogram(fitted.sample_posterior_predictive())
    plt.close("all")


def test_replicated_labels_match_pymc(fitted):
    expected = pm.sample_posterior_predictive(
        fitted.idata_, model=fitted.model_, random_seed=0, progressbar=False
    )
    for label in range(5):
        ours, theirs = (
            (tree["posterior_predictive"]["label"] == label).mean(("chain", "draw"))
            for tree in (fitted.idata_, expected)
        )
        np.testing.assert_allclose(ours, theirs, atol=0.04)


def test_simulated_labels_follow_the_probabilities(fitted, task):
    labels = fitted.sample_posterior_predictive(task[2])["posterior_predictive"]["label"]
    shares = (labels.to_numpy()[0, :, :, None] == np.arange(5)).mean(axis=0)
    np.testing.assert_allclose(shares, fitted.predict_proba(task[2]), atol=0.06)


def test_copies_and_pipelines(fitted, task):
    X, y, new, truth = task
    assert isinstance(fitted.model_, pm.Model)
    for twin in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(twin.predict_proba(new), fitted.predict_proba(new))
    assert make_pipeline(StandardScaler(), classifier()).fit(X, y).score(new, truth) > 0.7


def test_a_table_in_mixed_units_is_matched_by_column_name():
    X, y = load_wine(return_X_y=True, as_frame=True)
    labelled = X.groupby(y).head(5).index
    expected = classifier().fit(X.loc[labelled], y[labelled])
    rescaled = X * np.geomspace(1e-8, 1e8, 13)
    clf = classifier().fit(rescaled.loc[labelled], y[labelled])
    np.testing.assert_allclose(
        clf.predict_proba(rescaled.iloc[:, ::-1]), expected.predict_proba(X), atol=1e-3
    )
    assert clf.score(rescaled, y) > 0.8
    with pytest.raises(ValueError, match=r"missing \['ash'\]"):
        clf.predict(rescaled.drop(columns="ash"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda X: X.astype("float32"),
        lambda X: np.column_stack([X, X, np.ones(len(X))]),
        lambda X: np.round(X),
        lambda X: X + 1e4,
        lambda X: X * (np.arange(len(X)) > 0)[:, None],
    ],
    ids=["float32", "duplicate and constant columns", "ties", "offset", "a row of zeros"],
)
def test_awkward_numbers(task, spoil):
    X, y, new, truth = task
    clf = classifier().fit(spoil(X), y)
    assert clf.score(spoil(new), truth) > 0.6
    assert np.isfinite(clf.novelty_score(spoil(new))).all()


def test_numeric_folders_are_matched_by_name(tmp_path):
    clf = classifier(backbone=tiny_network()).fit(image_folder(tmp_path / "a", ("2", "10", "1")))
    new = image_folder(tmp_path / "b", ("2",), seed=1)
    assert clf.classes_.tolist() == ["1", "10", "2"]
    assert clf.score(new) == clf.score(sorted(new.rglob("*.png")), [2, 2, 2]) == 1


def test_the_thesis_prior_is_learnt_from_any_timm_model(tmp_path):
    network = timm.create_model("test_resnet")
    clf = classifier("map", backbone=network, prior="isotropic").fit(image_folder(tmp_path))
    expected = network.get_classifier().weight.detach().numpy().var(axis=0).mean()
    np.testing.assert_allclose(clf.prior_.parameters_["sd"] ** 2, expected, rtol=1e-5)


def test_real_photos(flowers, dinov2):
    clf = bt.FewShotClassifier(random_state=0).fit(flowers / "labelled")
    assert clf.n_features_in_ == 384 and clf.score(flowers / "new") > 0.8
    features = bt.extract_features(flowers / "new")
    assert clf.predict_interval(features).identical(clf.predict_interval(flowers / "new"))
    text = np.random.default_rng(0).integers(0, 2, (4, 12, 40), dtype=np.uint8) * 255
    assert (clf.novelty_score(text) > 0.95).all()


@pytest.mark.parametrize(
    ("settings", "spoil", "message"),
    [
        ({"prior": "flat"}, None, "'hierarchical', 'isotropic'"),
        ({"inference": "vi"}, None, "'nuts', .*'laplace', 'map'"),
        ({"prior": "isotropic"}, None, "softmax weights"),
        ({"backbone": "resnet18"}, None, "64 features.*512.*backbone=None"),
        ({"backbone": "resnet81"}, None, "Unknown backbone"),
        ({"class_frequencies": {"ash": 1}}, None, "give one for.*beech"),
        ({"class_frequencies": {"oak": 1}}, None, "oak"),
        ({"class_frequencies": [1] * 5}, None, "dict from class"),
        ({}, lambda X, y: (np.where(np.eye(25, 64, -3), np.nan, X), y), "row 3, column 0"),
        ({}, lambda X, y: (pd.DataFrame(X).assign(note="a"), y), "note"),
        ({}, lambda X, y: (X, y[1:]), "each of the 25"),
        ({}, lambda X, y: (X, [np.nan, *y[1:]]), r"rows \[0\]"),
        ({}, lambda X, y: (X, ["ash"] * 25), "at least 2"),
        ({}, lambda X, y: (X * 0 + 0.1, y), "identical"),
        ({}, lambda X, y: (np.ones((1001, 2)), np.arange(1001)), "1,000 classes"),
        ({}, lambda X, y: (np.zeros((25, 8, 8), np.uint8), y), "Name a backbone"),
    ],
)
def test_bad_input_names_its_cause(task, settings, spoil, message):
    X, y = spoil(*task[:2]) if spoil else task[:2]
    clf = classifier(**settings)
    with pytest.raises((ValueError, TypeError), match=message):
        clf.fit(X, y)
    with pytest.raises(NotFittedError):
        clf.predict(X)


def test_prob_is_a_probability(fitted, task):
    with pytest.raises(ValueError, match=r"0\.9 for 90%"):
        fitted.predict_set(task[2], prob=90)


@pytest.mark.parametrize(
    ("inference", "ways", "shots", "width", "separation"),
    [("laplace", 20, 5, 32, 0.7), ("map", 20, 15, 64, 0.5), ("map", 50, 10, 512, 0.3)],
)
def test_it_stays_calibrated_with_many_classes(inference, ways, shots, width, separation):
    rng, gaps = np.random.default_rng(0), []
    for _ in range(3):
        X, y, new, truth = embeddings(rng, [shots] * ways, width, separation=separation)
        probabilities = classifier(inference).fit(X, y).predict_proba(new)
        gaps.append(probabilities.max(axis=1) - (probabilities.argmax(axis=1) == truth))
    # A held-out example meets a fit to fewer examples, which errs on the side of doubt.
    assert -0.08 < np.mean(gaps) < 0.03
