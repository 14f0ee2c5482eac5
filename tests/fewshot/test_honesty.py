"""Labels that mean nothing, and examples that are not independent."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from bayes_transfer.fewshot.centres.groups import Groups
from tests.samples import embeddings

pytestmark = pytest.mark.filterwarnings("ignore::bayes_transfer.ConvergenceWarning")


def fit(X, y, inference="auto", **arguments):
    clf = bt.FewShotClassifier(None, inference=inference, draws=100, random_state=0)
    return clf.fit(X, y, **arguments)


def confidence(clf, new):
    return clf.predict_proba(new).max(axis=1).mean()


def test_random_labels_give_probabilities_near_the_base_rates():
    rng, two, twelve = np.random.default_rng(0), [], []
    for episode in range(40):
        X = rng.permutation(embeddings(rng, [30] * 5)[0])
        two.append(confidence(fit(X[:10], np.arange(10) % 2), X[60:]))
        if episode < 8:
            twelve.append(fit(X[:60], np.arange(60) % 12).predict_proba(X[60:]))
    assert np.mean(two) < 0.62
    assert measures(np.vstack(twelve), rng.integers(12, size=8 * 90))["coverage"] > 0.88


@pytest.mark.parametrize("prior", ["hierarchical", bt.fewshot.GaussianPrior()], ids=type)
def test_a_class_of_one_example_is_no_evidence_that_the_features_tell_classes_apart(prior):
    rng, y, found = np.random.default_rng(0), np.repeat(np.arange(6), [5, 5, 1, 1, 1, 1]), []
    prior = prior if isinstance(prior, str) else prior.fit(0.01 * rng.normal(size=(50, 64)))
    clf = bt.FewShotClassifier(None, prior=prior, draws=100, random_state=0)
    for _ in range(20):
        X = rng.permutation(embeddings(rng, [30] * 5)[0])
        found.append(confidence(clf.fit(X[: len(y)], y), X[60:]))
    assert np.mean(found) < 1 / 6 + 0.07


def test_two_examples_a_class_are_not_timid():
    rng, probabilities, truths = np.random.default_rng(0), [], []
    for _ in range(60):
        X, y, new, truth = embeddings(rng, [2] * 5)
        probabilities.append(fit(X, y).predict_proba(new))
        truths.append(truth)
    assert measures(np.vstack(probabilities), np.concatenate(truths))["ece"] < 0.07


def test_a_fit_that_can_hold_nothing_out_says_so(recwarn):
    X, y, *_ = embeddings(np.random.default_rng(0), [3] * 3)
    for rows, group in ((slice(None, None, 3), None), (slice(None), ["Monday"] * 9)):
        with pytest.warns(UserWarning, match="nothing has checked"):
            clf = fit(X[rows], y[rows], "map", group=group)
        assert "nothing has checked" in clf._repr_mimebundle_()["text/html"]
    recwarn.clear()
    assert "nothing has checked" not in fit(X, y, "map")._repr_mimebundle_()["text/html"]
    bt.fewshot.evaluate(
        X,
        y,
        ways=3,
        shots=[1],
        queries=2,
        episodes=2,
        methods=[clf.set_params(inference="laplace")],
        backbone=None,
    )
    assert not any("nothing has checked" in str(w.message) for w in recwarn)


@pytest.mark.parametrize("shots", [1, 3])
def test_near_copies_add_no_confidence(shots):
    rng, gains = np.random.default_rng(0), []
    for _ in range(8):
        X, y, new, _ = embeddings(rng, [shots] * 5)
        copies = np.tile(X, (4, 1)) * rng.normal(1, 0.1, (4 * len(X), X.shape[1]))
        clf = fit(copies, np.tile(y, 4))
        gains.append(confidence(clf, new) - confidence(fit(X, y), new))
        assert clf.summary()["independent"].tolist() == [shots] * 5
    assert abs(np.mean(gains)) < 0.02


def test_a_distant_class_does_not_turn_similar_ones_into_copies():
    rng, y = np.random.default_rng(0), np.arange(60) % 3
    centres = rng.normal(size=(3, 64))
    centres[1] = centres[0] + 0.2 * rng.normal(size=64)
    X = centres[y] + 0.1 * rng.normal(size=(60, 64))
    clf = fit(X[:30], y[:30], "map")
    assert clf.summary()["independent"].tolist()[:2] == [10, 10]
    assert confidence(clf, X[30:]) > 0.95


def test_named_groups_are_held_out_together_and_outlast_a_file(tmp_path):
    rng = np.random.default_rng(0)
    burst, y = np.arange(60) // 4, np.arange(60) // 20
    X = rng.normal(size=(15, 64))[burst] + 0.7 * rng.normal(size=(60, 64))
    names = np.array([f"secret {number}" for number in burst])
    alone, grouped = (fit(X, y, "map", group=given).summary() for given in (None, names))
    assert alone["held_out_accuracy"].mean() > 0.9 > 0.6 > grouped["held_out_accuracy"].mean()

    fit(X[:-2], y[:-2], "map", group=names[:-2]).save(tmp_path / "fit.nc")
    assert b"secret" not in (tmp_path / "fit.nc").read_bytes()
    loaded = bt.load(tmp_path / "fit.nc").partial_fit(X[-2:], y[-2:], group=names[-2:])
    assert loaded.summary().equals(grouped)
    with pytest.raises(ValueError, match="one name for each of the 60"):
        fit(X, y, group=names[1:])


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 30))
def test_no_group_is_split_and_no_fold_empties_a_class(seed, named):
    rng = np.random.default_rng(seed)
    labels, group = rng.permutation(np.arange(30) % 4), rng.integers(named + 1, size=30)
    groups = Groups.find(rng.normal(size=(30, 50)), labels, True, group)
    for out in groups.splits():
        assert set(labels[~out]) == {0, 1, 2, 3}
        stayed = ~out & np.isin(labels, labels[out])
        assert not set(group[out]) & set(group[stayed]) - {0}
    np.testing.assert_allclose(np.bincount(labels, groups.weight), groups.shots(labels))
