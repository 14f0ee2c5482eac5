"""Arrays that no backbone of the zoo made."""

import numpy as np
import pytest
from sklearn.base import clone

import bayes_transfer as bt
from tests.samples import embeddings


def test_an_array_of_another_width_gets_the_generic_prior(task, tmp_path):
    X, y, new, _ = task
    clf = bt.FewShotClassifier(inference="map", random_state=0).fit(X, y)
    expected = clone(clf).set_params(backbone=None).fit(X, y).predict_proba(new)
    clf.save(tmp_path / "fit.nc")
    grown = clone(clf).partial_fit(X[:12], y[:12]).partial_fit(X[12:], y[12:])
    for other in (clf, bt.load(tmp_path / "fit.nc"), grown):
        np.testing.assert_allclose(other.predict_proba(new), expected, atol=1e-5)
        assert other.backbone == "auto"
    with pytest.raises(ValueError, match="holds images"):
        clf.predict(np.zeros((2, 8, 8), np.uint8))
    with pytest.raises(ValueError, match="64 features, but the backbone dinov2-small gives 384"):
        clf.set_params(backbone="dinov2-small").fit(X, y)


def test_an_array_of_the_default_width_gets_the_default_prior():
    X, y, new, _ = embeddings(np.random.default_rng(0), [3, 3], width=384)
    fits = (bt.FewShotClassifier(name, inference="map") for name in ("auto", "dinov2-small"))
    np.testing.assert_allclose(*(clf.fit(X, y).predict_proba(new) for clf in fits))


def test_episodes_of_another_width(task):
    settings = {"methods": "hierarchical", "shots": 2, "episodes": 4, "random_state": 0}
    results = [bt.fewshot.evaluate(*task[2:], backbone=b, **settings) for b in ("auto", None)]
    assert results[0].identical(results[1])
