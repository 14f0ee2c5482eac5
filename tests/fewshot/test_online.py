import numpy as np
import pytest
from scipy import optimize, special
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from bayes_transfer.fewshot import OnlineClassifier
from tests.samples import embeddings, image_folder

NAMES = np.array([f"{'old' if c < 20 else 'new'} {c}" for c in range(23)])


@pytest.fixture(scope="module")
def world():
    """A layer trained on 20 classes; eight examples of each of three more; test rows of all."""
    X, y, new, truth = embeddings(np.random.default_rng(0), [40] * 20 + [8] * 3, 16, separation=1.5)
    layer = LogisticRegression(alpha=0.5).fit(X[y < 20], NAMES[y[y < 20]])
    base = {
        "base_weights": layer.coef_,
        "base_bias": layer.intercept_,
        "base_classes": layer.classes_,
    }
    clf = OnlineClassifier(None, **base, random_state=0)
    return clf, layer, X[y >= 20], NAMES[y[y >= 20]], new, NAMES[truth]


def test_map_is_the_mode_of_a_softmax_over_all_classes(world):
    clf, layer, X, y, new, truth = world
    X, y = np.concatenate([X[2:], new[:2]]), np.concatenate([y[2:], truth[:2]])
    classes = np.concatenate([layer.classes_, NAMES[20:]])
    mean, variance = layer.coef_.mean(axis=0), layer.coef_.var(axis=0).mean()

    def log_probabilities(flat, rows):
        fresh = rows @ flat.reshape(3, -1).T + layer.intercept_.mean()
        return special.log_softmax(np.column_stack([layer.decision_function(rows), fresh]), axis=1)

    def energy(flat):
        likelihood = log_probabilities(flat, X)[y[:, None] == classes].sum()
        return np.square(flat.reshape(3, -1) - mean).sum() / variance / 2 - likelihood

    expected = np.exp(log_probabilities(optimize.minimize(energy, np.zeros(48)).x, new))
    fitted = clone(clf).set_params(inference="map", literal=True).fit(X, y)
    assert fitted.classes_.tolist() == sorted(classes)
    np.testing.assert_allclose(fitted.predict_proba(new), expected[:, classes.argsort()], atol=1e-3)


def test_new_classes_are_learnt_and_old_ones_kept(world, tmp_path):
    clf, layer, X, y, new, truth = world
    clf = clone(clf).fit(X, y)
    table, old = clf.accuracy(new, truth), np.char.startswith(truth, "old")
    hits = clf.predict(new) == truth
    assert table["accuracy"].tolist() == [hits[old].mean(), hits[~old].mean(), hits.mean()]
    assert table["samples"].tolist() == [400, 60, 460]
    assert table.loc["old", "accuracy"] > layer.score(new[old], truth[old]) - 0.05
    assert table.loc["new", "accuracy"] > 0.6

    interval = clf.predict_interval(new[::9])
    labels = clf.sample_posterior_predictive(new[::9])["posterior_predictive"]["label"].values[0]
    np.testing.assert_allclose(
        (labels[..., None] == np.arange(23)).mean(axis=0), interval["mean"], atol=0.06
    )
    assert (interval["lower"] <= interval["mean"]).all() and (
        interval["mean"] <= interval["upper"]
    ).all()

    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert loaded.predict_interval(new[::9]).identical(interval)
    np.testing.assert_array_equal(
        clone(loaded).fit(X, y).predict_proba(new), clf.predict_proba(new)
    )
    assert loaded.summary()["examples"].to_dict() == dict.fromkeys(NAMES[20:], 8)
    loaded.report(tmp_path / "report.html", new, truth)
    assert "3 new, beside 20 old" in (tmp_path / "report.html").read_text("utf-8")


def test_the_new_share_follows_bayes_rule(world):
    clf, _, X, y, new, _ = world
    clf = clone(clf).set_params(inference="map")
    expected = clf.fit(X, y).predict_proba(new) * np.repeat([0.7 / 3, 0.3 / 20], [3, 20])
    found = clf.set_params(new_share=0.7).predict_proba(new)
    np.testing.assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-5)


def test_classes_can_come_one_at_a_time(world):
    clf, _, X, y, new, _ = world
    clf = clone(clf).set_params(inference="map")
    expected = clone(clf).fit(X, y).predict_proba(new)
    assert clf.partial_fit(X[:8], y[:8]).new_classes_.tolist() == ["new 20"]
    np.testing.assert_allclose(
        clf.partial_fit(X[8:], y[8:]).predict_proba(new), expected, atol=1e-5
    )


def test_imagenet_gains_classes(resnet18, tmp_path):
    clf = OnlineClassifier(inference="map").fit(
        image_folder(tmp_path, ["crane", "green"], shots=12)
    )
    assert len(clf.classes_) == 1002 and "n02123045 tabby" in clf.classes_
    assert clf.new_classes_.tolist() == ["crane", "green"]
    features = bt.extract_features(tmp_path, "resnet18").values
    old = clf.predict_proba(features)[:, ~np.isin(clf.classes_, clf.new_classes_)]
    expected = special.softmax(features @ resnet18.layer.weights.T + resnet18.layer.bias, axis=1)
    np.testing.assert_allclose(old / old.sum(axis=1, keepdims=True), expected, atol=1e-5)


def test_one_photo_of_each_new_class_is_enough_beside_imagenet(resnet18, flowers):
    one_each = [sorted(folder.iterdir())[0] for folder in sorted((flowers / "labelled").iterdir())]
    task = one_each, [path.parent.name for path in one_each]
    centred, literal = (
        OnlineClassifier(literal=flag, inference="map").fit(*task).score(flowers / "new")
        for flag in (False, True)
    )
    assert centred > 0.25 and literal < 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_weights": None}, "softmax weights"),
        ({"base_weights": np.eye(20, 7)}, r"16 features.*\(20, 7\)"),
        ({"base_bias": np.zeros(3)}, "3 biases"),
        ({"base_classes": ["a"] * 20}, "1 distinct names"),
        ({"base_classes": NAMES[3:]}, "no class to add"),
        ({"new_share": 50}, "between 0 and 1"),
        ({"prior": "hierarchical"}, "weight prior"),
    ],
)
def test_bad_input_names_its_cause(world, settings, message):
    with pytest.raises(ValueError, match=message):
        clone(world[0]).set_params(**settings).fit(*world[2:4])
