"""Counts, validation and accepted predictions."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.base import clone

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import validation_model
from tests.samples import embeddings, image_folder, tiny_network


def batch(rng, shares, separation=0.55):
    """A classifier of five examples a class, and 300 rows with their classes."""
    counts = rng.multinomial(300, shares)
    X, y, new, truth = embeddings(rng, [5] * 5, queries=counts, separation=separation)
    order = rng.permutation(300)
    return bt.FewShotClassifier(None, random_state=0).fit(X, y), new[order], truth[order]


def audit_of(truth, size):
    return np.where(np.arange(len(truth)) < size, truth, None)


@pytest.fixture(scope="module")
def rare():
    return batch(np.random.default_rng(0), [0.03, 0.67, 0.1, 0.1, 0.1], 0.7)


def test_counts_cover_and_an_audit_narrows_them_and_assures_the_precision():
    rng, covered, widths, precise, accepted = np.random.default_rng(1), [], [], [], []
    for _ in range(12):
        clf, new, truth = batch(rng, rng.dirichlet(np.ones(5)))
        counts, audit = np.bincount(truth, minlength=5), audit_of(truth, 40)
        found = [clf.count(new), clf.count(new, audit)]
        covered.append([((c["lower"] <= counts) & (counts <= c["upper"])).mean() for c in found])
        widths.append([(c["upper"] - c["lower"]).mean() for c in found])
        rows = clf.accept(new, 0.9, audit).to_numpy()[40:]
        precise.append((clf.predict(new) == truth)[40:][rows].sum() >= 0.9 * rows.sum())
        accepted.append(rows.mean())
    assert np.mean(covered, axis=0).min() > 0.84
    assert np.mean(widths, axis=0)[1] < 0.75 * np.mean(widths, axis=0)[0]
    assert np.mean(precise) >= 0.85 and np.mean(accepted) > 0.2


def test_a_rare_class_is_not_counted_by_its_predictions(rare):
    clf, new, truth = rare
    found, true = clf.count(new).sel({"class": 0}), (truth == 0).sum()
    assert found["lower"] <= true <= found["upper"]
    assert float(clf.count(new)["mean"].sum()) == pytest.approx(300)
    assert "prior" in clf.count(new).attrs["assumes"]


def test_without_information_or_an_audit_the_counts_follow_their_prior():
    rng = np.random.default_rng(0)
    clf = bt.FewShotClassifier(None, random_state=0)
    clf.fit(rng.normal(size=(100, 64)), np.arange(100) % 5)
    counts = clf.count_draws(rng.normal(size=(300, 64)))["predictions"]["count"].to_numpy()
    weights, ends = rng.standard_t(2, (20_000, 5)) ** 2, np.array([5, 36, 200])
    prior = rng.multinomial(300, weights / weights.sum(axis=1, keepdims=True))
    found, expected = ((x.reshape(-1, 1) <= ends).mean(axis=0) for x in (counts, prior))
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert 0.05 < (counts == 0).mean() < (prior == 0).mean()  # The shares have a floor.


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("source", ["classifier", "labels", "sure probabilities"])
def test_among_many_classes_one_may_fill_the_batch_and_the_others_remain(source):
    counts = np.r_[400, np.random.default_rng(0).integers(3, 15, 23)]
    X, y, new, _ = embeddings(np.random.default_rng(0), [5] * 24, queries=counts, separation=0.8)
    clf = bt.FewShotClassifier(None, inference="map", random_state=0).fit(X, y)
    if source == "classifier":
        found = clf.set_params(inference="auto").fit(X, y).count(new)
    else:
        sure = special.softmax(3 * np.log(clf.predict_proba(new)), axis=1)
        given = clf.predict(new) if source == "labels" else sure
        found = bt.PredictedLabels(random_state=0).fit(given).count()
    held = (found["lower"] <= counts) & (counts <= found["upper"])
    assert held[0] and held.mean() > 0.85
    assert found["mean"][0] == pytest.approx(400, rel=0.25)


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("hard", [True, False], ids=["labels", "sure probabilities"])
def test_among_many_classes_none_takes_a_batch_that_it_does_not_fill(hard):
    """The classifier is right on nine rows in ten."""
    rng = np.random.default_rng(0)
    truth = rng.choice(60, 1000, p=rng.dirichlet([0.4] * 60))
    scores = rng.normal(size=(1000, 60)) + 3.8 * np.eye(60)[truth]
    given = scores.argmax(axis=1) if hard else special.softmax(15 * scores, axis=1)
    drawn = bt.PredictedLabels(random_state=0).fit(given).count_draws()["predictions"]["count"][0]
    counts = np.bincount(truth, minlength=60)[drawn["class"]]
    lower, upper = np.quantile(drawn, [0.05, 0.95], axis=0)
    assert upper.max() < 500 and counts.max() < 200
    assert ((lower <= counts) & (counts <= upper)).mean() > 0.9


def third_party_counts(scores, hard, sureness):
    given = special.softmax(sureness * scores, axis=1)
    if hard:
        given = pd.Categorical(scores.argmax(axis=1), range(scores.shape[1]))
    return bt.PredictedLabels(random_state=0).fit(given).count()


@pytest.mark.parametrize("hard", [True, False], ids=["labels", "sure probabilities"])
def test_classes_that_are_never_predicted_do_not_take_the_rows_of_a_large_batch(hard):
    rng, counts = np.random.default_rng(0), [620, 200, 90, 40, 30, 12, 5, 3]
    scores = rng.normal(size=(1000, 40)) + 8 * np.eye(40)[np.repeat(range(8), counts)]
    found = third_party_counts(scores, hard, 3)
    assert found["mean"][8:].sum() < 20
    assert 310 < found["lower"][0] <= 620 <= found["upper"][0]


@pytest.mark.parametrize("hard", [True, False], ids=["labels", "calibrated probabilities"])
def test_classes_that_are_never_predicted_may_be_present_in_a_small_batch(hard):
    rng, estimated, true = np.random.default_rng(0), 0, 0
    for truth in rng.integers(12, size=(3, 12)):
        scores = rng.normal(size=(12, 12)) + 1.5 * np.eye(12)[truth]
        never = ~np.isin(range(12), scores.argmax(axis=1))
        estimated += float(third_party_counts(scores, hard, 1.5)["mean"][never].sum())
        true += never[truth].sum()
    assert true / 2 < estimated < 2 * true


def test_an_absent_class_is_seldom_reported_as_present():
    rng, lower = np.random.default_rng(0), []
    for _ in range(10):
        clf, new, _ = batch(rng, [0, 0, 0.85, 0.05, 0.1], 0.45)
        lower.append(clf.count(new)["lower"][:2])
    assert np.count_nonzero(lower) <= 8 and np.max(lower) <= 2


@pytest.mark.filterwarnings("ignore:The audit names")
def test_audited_rows_of_another_class_find_more_like_them(tmp_path):
    rng = np.random.default_rng(2)
    X, y, new, truth = embeddings(rng, [5] * 6, queries=[40] * 5 + [100], separation=0.7)
    order = rng.permutation(300)
    clf, new, truth = bt.FewShotClassifier(None, random_state=0), new[order], truth[order]
    clf.fit(X[y < 5], y[y < 5])
    audit, site = audit_of(truth, 50), np.arange(300) % 2
    found = clf.count(new, audit, 0.99)
    assert ((found["lower"] <= np.bincount(truth)) & (np.bincount(truth) <= found["upper"])).all()
    blind = bt.PredictedLabels(random_state=0).fit(clf.predict_proba(new), audit).count(0.99)
    assert (found["upper"] - found["lower"])[-1] < 0.8 * (blind["upper"] - blind["lower"])[-1]

    # Rows that are picked at random look like nothing, unless each is scored by its own label.
    chance = np.where(rng.random(300) < 1 / 3, 5, truth % 5)
    labels = clf.predicted_labels(new, audit_of(chance, 50), {"site": site})
    assert abs(labels.idata_["posterior"]["resemblance"].mean()) < 0.4
    assert labels.count(by="site")["mean"].sum("class").values.tolist() == pytest.approx([150] * 2)

    clf.report(tmp_path / "page.html", new, audit=audit, by=site)
    said = re.search(r"right about (\d+)%", (tmp_path / "page.html").read_text())[1]
    assert int(said) / 100 == pytest.approx(np.mean(clf.predict(new) == truth), abs=0.07)


def test_a_full_audit_leaves_no_doubt(rare):
    clf, new, truth = rare
    found = clf.count(new[:30], truth[:30])
    for name in ("mean", "lower", "upper"):
        np.testing.assert_array_equal(found[name], np.bincount(truth[:30], minlength=5))
    np.testing.assert_array_equal(
        clf.accept(new[:30], 0.9, truth[:30]), (clf.predict(new) == truth)[:30]
    )


def test_without_information_the_audit_alone_counts():
    """Rows that are all alike leave a Dirichlet-multinomial."""
    clf, new, truth = batch(np.random.default_rng(0), [0.5, 0.2, 0.1, 0.1, 0.1])
    found = clf.count(new[[0] * 300], audit_of(truth, 50))
    seen = np.bincount(truth[:50], minlength=5)
    rest = stats.betabinom(250, seen + 1, 54 - seen)
    np.testing.assert_allclose(found["mean"], seen + rest.mean(), atol=7)
    np.testing.assert_allclose(
        found["upper"] - found["lower"], rest.ppf(0.95) - rest.ppf(0.05), rtol=0.2
    )


def test_the_count_model_can_be_seen_and_changed(rare):
    clf, new, truth = rare
    audit = audit_of(truth, 20)
    ours = clf.count_draws(new, audit)["posterior"]["share"]
    plain = bt.sample(clf.count_model(new, audit), random_state=0)["posterior"]["share"]
    for statistic in ("mean", "std"):
        found, expected = (getattr(x, statistic)(["chain", "draw"]) for x in (ours, plain))
        np.testing.assert_allclose(found, expected, atol=0.006)


def test_an_unreachable_precision_accepts_nothing():
    clf, new, truth = batch(np.random.default_rng(0), [0.2] * 5, separation=0.05)
    assert not clf.accept(new, 0.99, closed_set=True).any()
    assert not clf.accept(new, 0.9, audit_of(truth, 30))[30:].any()


def test_shares_can_be_changed_or_inferred_after_the_fit(rare, tmp_path):
    clf, new, truth = rare
    clf.save(tmp_path / "fit.nc")
    loaded, shares = bt.load(tmp_path / "fit.nc"), dict(enumerate([1, 20, 3, 3, 3]))
    expected = clone(clf).set_params(class_frequencies=shares)
    expected.fit(clf._state.arrays.features, clf._state.arrays.labels)
    found = loaded.set_params(class_frequencies=shares).predict_proba(new)
    np.testing.assert_allclose(found, expected.predict_proba(new), atol=1e-6)
    inferred = loaded.set_params(class_frequencies="batch").predict_proba(new)
    assert metrics.log_loss(truth, inferred) < 0.8 * metrics.log_loss(truth, clf.predict_proba(new))


def test_an_audit_is_matched_by_file_name(tmp_path):
    clf = bt.FewShotClassifier(tiny_network(), inference="map").fit(image_folder(tmp_path / "a"))
    new = image_folder(tmp_path / "b", seed=1)
    audit = {"red/0.png": "Blue", "red/1.png": "blue", "green/0.png": None}
    found = clf.count(new, audit)
    assert found.attrs["audited"] == 2 and found["lower"].sel({"class": "blue"}) >= 2
    assert not clf.accept(new, 0.5, audit).sel(sample=["red/0.png", "red/1.png"]).any()
    for wrong, message in [
        (audit | {"red/9.png": "red"}, r"red/9\.png"),
        ({"red/0.png": "reed"}, "nearly 'red'"),
        (["red"] * 9, "no order of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            clf.count(new, wrong)


def test_bad_batches_name_their_cause(rare):
    clf, new, truth = rare
    with pytest.raises(ValueError, match="empty"):
        clf.count(new[:0])
    with pytest.raises(ValueError, match="each of the 300"):
        clf.count(new, truth[:40])
    with pytest.raises(ValueError, match="precision must lie"):
        clf.accept(new, 95)
    with pytest.raises(ValueError, match="not among the classes"):
        clf.validate(new, truth + 1)


def test_validation_agrees_with_scikit_learn_and_with_its_model(rare):
    clf, new, truth = rare
    found, guesses = clf.validate(new, truth), clf.predict(new)
    observed = found.sel(estimate="mean")
    np.testing.assert_array_equal(found["counts"], metrics.confusion_matrix(truth, guesses))
    np.testing.assert_allclose(
        observed["recall"], metrics.recall_score(truth, guesses, average=None)
    )
    np.testing.assert_allclose(
        observed["precision"], metrics.precision_score(truth, guesses, average=None)
    )
    assert float(observed["nll"]) == pytest.approx(metrics.log_loss(truth, clf.predict_proba(new)))
    losses = -np.log(clf.predict_proba(new)[np.arange(300), truth])
    assert np.ptp(found["nll"].values) == pytest.approx(2 * 1.645 * stats.sem(losses), rel=0.15)
    drawn = bt.sample(validation_model(found["counts"]), random_state=0)["posterior"]
    for name in ("accuracy", "recall", "precision"):
        ends = drawn[name].quantile([0.05, 0.95], ["chain", "draw"]).to_numpy().T
        np.testing.assert_allclose(found[name][..., 1:], ends, atol=0.03)
