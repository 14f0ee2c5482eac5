"""`partial_fit`, unlabelled rows, suggestions and label checks."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from bayes_transfer.fewshot.review import mistakes, suggestions
from tests.samples import embeddings, image_folder, picture, tiny_network


def classifier(inference="laplace", **settings):
    return bt.FewShotClassifier(
        **{"backbone": None, "random_state": 0, **settings}, inference=inference
    )


def test_partial_fits_equal_one_fit_across_a_save(task, tmp_path):
    X, y, new, _ = task
    first = (np.arange(25) % 5 < 3) & (y != "fir")
    classifier().partial_fit(X[first], y[first], unlabelled=new[:50]).save(tmp_path / "fit.nc")
    clf = bt.load(tmp_path / "fit.nc").partial_fit(X[~first], y[~first], unlabelled=new[50:])
    expected = classifier().fit(X, y, unlabelled=new)
    assert clf.classes_.tolist() == expected.classes_.tolist()
    np.testing.assert_allclose(clf.predict_proba(new), expected.predict_proba(new), atol=1e-3)


def test_a_partial_fit_that_fails_leaves_the_last_one(task):
    X, y, new, _ = task
    clf = classifier().fit(X, y)
    expected = clf.predict_proba(new)
    with pytest.raises(ValueError, match="expecting 64"):
        clf.partial_fit(X[:, :9], y)
    np.testing.assert_array_equal(clf.predict_proba(new), expected)


def test_a_folder_of_one_new_class_joins_by_name(tmp_path):
    images = [picture([c, i], tint=100 * np.eye(3)[c]) for c in (1, 2) for i in range(3)]
    clf = classifier(backbone=tiny_network()).fit(images, [1, 1, 1, 2, 2, 2])
    clf.partial_fit(image_folder(tmp_path / "a", ["red"]))
    assert clf.classes_.tolist() == ["1", "2", "red"]
    assert clf.summary()["examples"].tolist() == [3, 3, 3]
    assert clf.score(image_folder(tmp_path / "b", ["red", "1", "2"], seed=1)) == 1
    clf.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("image/jpeg") == 9


@pytest.mark.parametrize(
    ("sizes", "gain"), [([15] * 5, 0.04), ([35, 20, 10, 7, 3], 0), ([12] * 5 + [15], 0)], ids=str
)
def test_unlabelled_rows_help_at_one_shot(sizes, gain):
    rng, found, plain, truths = np.random.default_rng(0), [], [], []
    for _ in range(60):
        X, y, pool, truth = embeddings(rng, [1] * len(sizes), queries=sizes)
        clf, own = classifier(), truth < 5
        plain.append(clf.fit(X[:5], y[:5]).predict_proba(pool[own]))
        found.append(clf.fit(X[:5], y[:5], unlabelled=pool).predict_proba(pool[own]))
        truths.append(truth[own])
    after, before = (measures(np.concatenate(p), np.concatenate(truths)) for p in (found, plain))
    assert after["accuracy"] > before["accuracy"] + gain
    assert after["nll"] < before["nll"]


def test_the_pool_counts_as_a_set(task):
    X, y, new, _ = task
    expected = classifier().fit(X, y, unlabelled=new)
    shuffled = np.random.default_rng(0).permutation(np.concatenate([new, new[:9], X]))
    found = classifier().fit(X, y, unlabelled=shuffled)
    np.testing.assert_allclose(found.predict_proba(new), expected.predict_proba(new), atol=1e-4)
    np.testing.assert_allclose(
        found.predict_proba(new[3:4]), found.predict_proba(new)[3:4], atol=1e-6
    )
    plain = classifier().fit(X, y).predict_proba(new)
    np.testing.assert_array_equal(
        classifier().fit(X, y, unlabelled=new[:0]).predict_proba(new), plain
    )
    assert abs(classifier().fit(X, y, unlabelled=new[:1]).predict_proba(new) - plain).max() < 0.1


def test_unlabelled_rows_of_a_table_are_matched_by_name():
    X, y = load_wine(return_X_y=True, as_frame=True)
    gains = []
    for seed in range(12):
        rows = X.groupby(y).sample(2, random_state=seed).index
        before = classifier().fit(X.loc[rows], y[rows]).score(X, y)
        clf = classifier().fit(X.loc[rows], y[rows], unlabelled=X.iloc[:, ::-1])
        gains.append(clf.score(X, y) - before)
    assert np.mean(gains) > 0


def test_unlabelled_rows_that_cannot_be_used(task):
    X, y, new, _ = task
    with pytest.raises(ValueError, match="unlabelled has 9 features"):
        classifier().fit(X, y, unlabelled=new[:, :9])
    with pytest.raises(ValueError, match="Only prior='hierarchical'"):
        classifier(prior="isotropic").fit(X, y, unlabelled=new)


def test_expected_information_matches_a_simulation():
    """With no labels and weak weights, the Gaussian approximation becomes exact."""
    rng, variance = np.random.default_rng(0), 0.04
    pool = rng.normal(size=(6, 3)) / 2
    chosen, gains = suggestions.most_informative(
        pool, np.full((6, 3), 1 / 3), pool[:0], variance, 1
    )
    weights = variance**0.5 * rng.normal(size=(200_000, 3, 3))
    draws = special.softmax(weights @ pool.T, axis=1)
    joint, marginal = np.einsum("dai,dbj->ijab", draws, draws) / len(draws), draws.mean(axis=0).T
    information = special.rel_entr(joint, marginal[:, None, :, None] * marginal[:, None]).sum(
        (2, 3)
    )
    np.fill_diagonal(information, 0)
    assert chosen[0] == information.mean(axis=1).argmax()
    assert gains[0] == pytest.approx(information.mean(axis=1).max(), rel=0.15)


def test_suggestions_beat_random_choice():
    rng, gains = np.random.default_rng(0), []
    for _ in range(50):
        X, y, rows, truth = embeddings(rng, [1] * 5, queries=60)
        pool, test = np.split(rng.permutation(300), [150])
        suggested = classifier().fit(X, y).suggest(rows[pool], 10)["position"]
        scores = [
            classifier().fit([*X, *rows[new]], [*y, *truth[new]]).score(rows[test], truth[test])
            for new in (pool[suggested], pool[:10])
        ]
        gains.append(scores[0] - scores[1])
    assert stats.ttest_1samp(gains, 0, alternative="greater").pvalue < 0.05


def test_suggestions_are_named_and_pass_over_copies_and_labelled_rows(fitted, task):
    X, _, new, _ = task
    pool = pd.DataFrame(np.concatenate([X[:3], new[:4], new[:4]]), list("abcdefghijk"))
    found = fitted.suggest(pool, 4)
    assert sorted(found.index) == list("defg")
    assert pool.index[found["position"]].tolist() == found.index.tolist()
    with pytest.raises(ValueError, match="4 distinct"):
        fitted.suggest(pool, 5)


def test_mistake_probabilities_are_calibrated_under_their_model():
    rng, found, wrong = np.random.default_rng(0), [], []
    for _ in range(400):
        scores = 0.25 * rng.normal(size=(25, 4))
        truth = (rng.lognormal(np.log(12), 0.5) * scores + rng.gumbel(size=(25, 4))).argmax(axis=1)
        wrong.append(rng.random(25) < rng.beta(1, 19))
        found.append(
            mistakes.mistake_probabilities(scores, (truth + wrong[-1] * rng.integers(1, 4, 25)) % 4)
        )
    found, wrong = np.concatenate(found), np.concatenate(wrong)
    for low, high in ((0, 0.2), (0.2, 0.7), (0.7, 1)):
        own = (found >= low) & (found <= high)
        assert wrong[own].mean() == pytest.approx(found[own].mean(), abs=0.06)


def test_wrong_labels_are_flagged_and_shown(tmp_path):
    rng, tables = np.random.default_rng(0), []
    for _ in range(15):
        X, y, *_ = embeddings(rng, [6] * 4 + [1], separation=1.0)
        y[0] = 1
        clf = classifier().fit(X, np.array(["<b>", "b", "c", "d", "e"])[y])
        tables.append(clf.check_labels().sort_values("position"))
    table = pd.concat(tables)
    assert table.loc[24, "mistake"].isna().all() and not table.loc[24, "flagged"].any()
    assert roc_auc_score(table.drop(24).index == 0, table.drop(24)["mistake"]) > 0.98
    assert table.loc[0, "flagged"].mean() > 0.8 and table.drop(0)["flagged"].mean() < 0.02
    assert (table.loc[0, "suggested"] == "<b>").mean() > 0.9
    clf.report(tmp_path / "report.html")
    assert "more like &lt;b&gt;" in (tmp_path / "report.html").read_text("utf-8")
