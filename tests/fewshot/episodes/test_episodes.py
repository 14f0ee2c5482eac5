"""Episodes: batched methods against single fits, baselines against peers, measures by hand."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from easyfsl.methods import MatchingNetworks, PrototypicalNetworks, SimpleShot
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from bayes_transfer.fewshot import GaussianPrior, LaplacePrior, evaluate
from bayes_transfer.fewshot.episodes import baselines, evaluation, methods
from bayes_transfer.fewshot.episodes.sampling import Episodes
from tests.samples import embeddings, image_folder, tiny_network
from tests.weight_priors import base_weights

X, Y, *_ = embeddings(np.random.default_rng(0), [24] * 8, separation=0.5)
WEIGHTS = base_weights(80, 64)[0]


def episodes(shots, count=4):
    return Episodes.draw(Y, 5, shots, 3, count, np.random.default_rng(0))


def batch(method, drawn, rows=X):
    return methods.prepare(method, rows, None, "map")(drawn)


def one_by_one(classifier, drawn, rows=X):
    pairs = zip(*drawn.take(rows), strict=True)
    return np.array([classifier.fit(own, drawn.labels).predict_proba(new) for own, new in pairs])


def test_an_episode_has_distinct_classes_and_rows():
    drawn = episodes(5, count=200)
    rows = np.concatenate([drawn.labelled, drawn.new], axis=2)
    assert (Y[rows] == Y[rows[..., :1]]).all()
    assert all(len(set(e.ravel())) == 40 and len(set(Y[e[:, 0]])) == 5 for e in rows)
    assert len(set(drawn.labelled.ravel())) == len(X)


@pytest.mark.parametrize(
    ("prior", "shots"),
    [
        ("hierarchical", 1),
        ("hierarchical", 5),
        (GaussianPrior("full", "map").fit(WEIGHTS), 5),
        (GaussianPrior("full", "integrated").fit(WEIGHTS), 5),
        (LaplacePrior().fit(WEIGHTS), 5),
    ],
    ids=str,
)
def test_batches_give_what_the_classifier_gives(prior, shots):
    drawn, rows = episodes(shots), X.copy()
    if shots > 1:  # Copies are held out together, and a row of zeros has no direction.
        rows[drawn.labelled[0, 0, 0]], rows[drawn.labelled[1, 0, 0]] = (
            rows[drawn.labelled[0, 0, 1]],
            0,
        )
    expected = one_by_one(bt.FewShotClassifier(None, prior=prior, inference="map"), drawn, rows)
    assert expected.max(axis=2).mean() > 0.3
    np.testing.assert_allclose(batch(prior, drawn, rows), expected, atol=2e-4)


def test_prototypes_simpleshot_and_nearest_neighbour_match_easyfsl():
    drawn, identity = episodes(3), torch.nn.Identity()
    centred = {"feature_centering": torch.tensor(X.mean(axis=0)), "feature_normalization": 2}
    peers = {
        "prototypes": PrototypicalNetworks(identity, use_softmax=True),
        "simpleshot": SimpleShot(identity, use_softmax=True, **centred),
    }
    for name, peer in peers.items():
        for found, own, new in zip(batch(name, drawn), *drawn.take(X), strict=True):
            peer.process_support_set(torch.tensor(own), torch.tensor(drawn.labels))
            np.testing.assert_allclose(found, peer(torch.tensor(new)), atol=1e-9)

    # At one shot, matching networks without their encoders are a softmax of cosines.
    peer = MatchingNetworks(identity, feature_dimension=64)
    peer.encode_support_features = peer.encode_query_features = torch.nn.functional.normalize
    drawn = episodes(1)
    for found, own, new in zip(batch("nearest-neighbour", drawn), *drawn.take(X), strict=True):
        peer.process_support_set(torch.tensor(own).float(), torch.tensor(drawn.labels))
        np.testing.assert_allclose(found, peer(torch.tensor(new).float()).exp(), atol=1e-5)
    expected = one_by_one(KNeighborsClassifier(1, metric="cosine"), episodes(5)).argmax(axis=2)
    np.testing.assert_array_equal(batch("nearest-neighbour", episodes(5)).argmax(axis=2), expected)


@pytest.mark.parametrize("width", [64, 6])
def test_logistic_regression_matches_scikit_learn(width):
    drawn, rows = episodes(5, count=2), X[:, :width]
    peer = LogisticRegression(alpha=1 / 0.7, fit_intercept=False, tol=1e-9, max_iter=1000)
    np.testing.assert_allclose(
        baselines.logistic(np.sqrt(0.7) * rows, np.inf, drawn),
        one_by_one(peer, drawn, rows),
        atol=1e-4,
    )
    grid = {"alpha": 1 / baselines.CANDIDATE_VARIANCES}
    search = GridSearchCV(peer, grid, scoring="accuracy", cv=PredefinedSplit(np.arange(25) % 5))
    np.testing.assert_allclose(
        batch("logistic-cv", drawn, rows), one_by_one(search, drawn, rows), atol=1e-3
    )


def test_unregularised_logistic_regression_is_scikit_learns_on_all_features():
    peer = LogisticRegression(alpha=0, fit_intercept=False, solver="lbfgs")
    found, expected = batch("logistic-unregularised", episodes(5)), one_by_one(peer, episodes(5))
    assert abs(found - expected).mean() < 0.02


def test_measures_are_those_of_the_pooled_predictions():
    drawn = episodes(5, count=40)
    probabilities = batch("hierarchical", drawn)
    tallies = evaluation.tally(probabilities, drawn.truth, 0.8)[None, None]
    found = evaluation.summarise(tallies, ["m"], [5], np.random.default_rng(0)).sel(estimate="mean")
    pooled, truth = probabilities.reshape(-1, 5), np.tile(drawn.truth, 40)
    expected = measures(pooled, truth, 0.8)
    assert expected["nll"] == pytest.approx(log_loss(truth, pooled))
    assert expected["brier"] == pytest.approx(brier_score_loss(truth, pooled))
    assert {name: found[name].item() for name in expected} == pytest.approx(expected)


def test_intervals_cover_and_pairing_narrows_them():
    def run(count, seed):
        names = ["prototypes", "simpleshot"]
        return evaluate(X, Y, names, backbone=None, shots=2, episodes=count, random_state=seed)

    def accuracy_and_gain(results):
        gain = results["difference"].sel(
            measure="accuracy", classifier="simpleshot", versus="prototypes"
        )
        return np.array([results["accuracy"][0, 0], gain[0]])

    truth = accuracy_and_gain(run(3000, 999))[:, 0]
    runs = np.array([accuracy_and_gain(run(20, seed)) for seed in range(100)])
    covered = ((runs[..., 1] < truth) & (truth < runs[..., 2])).mean(axis=0)
    assert (covered > 0.88).all() and (covered < 1).all()
    alone, paired = (runs[..., 2] - runs[..., 1]).mean(axis=0)
    assert paired < 0.7 * alone


def test_any_classifier_takes_part_and_the_result_is_drawn():
    named = {"$own": KNeighborsClassifier(1, metric="cosine"), "nn": "nearest-neighbour"}
    named |= {"cv": "logistic-cv", "pool": "hierarchical+unlabelled", "plain": "hierarchical"}
    results = evaluate(X, Y, named, backbone=None, episodes=12, random_state=0)
    accuracy = results["accuracy"].sel(estimate="mean")
    np.testing.assert_array_equal(accuracy.sel(classifier="$own"), accuracy.sel(classifier="nn"))
    assert accuracy.sel(classifier="cv").isnull().values.tolist() == [True, False]
    assert accuracy.sel(classifier="pool", shots=1) > accuracy.sel(classifier="plain", shots=1)
    plt.switch_backend("agg")
    figure = bt.fewshot.plot_evaluation(results)
    figure.canvas.draw()
    assert figure.axes[4].lines[1].get_xdata()[0] == accuracy.sel(classifier="nn", shots=5)
    plt.close(figure)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": 10}, r"10 \+ 15 samples.*0 has 24"),
        ({"ways": 9}, "9 classes cannot be drawn from the 8"),
        ({"shots": [1, 2.5]}, "whole number"),
        ({"episodes": 1}, "at least 2"),
        ({"methods": ["protonet"]}, "'prototypes'"),
        ({"methods": ["simpleshot"] * 2}, "names that differ"),
        ({"methods": [len]}, "predict_proba"),
        ({"methods": "logistic-variance"}, "softmax weights"),
        ({"methods": GaussianPrior().fit(WEIGHTS[:, :9])}, "X has 64 features"),
        ({"backbone": "resnet18"}, "backbone=None"),
        ({"client": "tcp"}, "Client"),
    ],
)
def test_bad_input_names_its_cause(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(X, Y, **{"backbone": None, **settings})


def test_dask_workers_give_the_same_features_and_results(tmp_path, empty_cache):
    folder, network = image_folder(tmp_path / "photos", shots=12), tiny_network()
    named = ["hierarchical", "logistic-cv", GaussianPrior("full", "map").fit(WEIGHTS)]
    options = {"backbone": None, "episodes": 120, "random_state": 0}
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        features = bt.extract_features(folder, network, cache=False, batch_size=2, client=client)
        results = evaluate(X, Y, named, client=client, **options)
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        (folder / "red" / "bad.png").write_text("text")
        with pytest.raises(ValueError, match=r"bad\.png"):
            bt.extract_features(folder, network, client=client)
    assert sum(done.values()) == 18 + 3 * 2 * 3 and min(done.values()) > 0
    (folder / "red" / "bad.png").unlink()
    np.testing.assert_allclose(features, bt.extract_features(folder, network), atol=1e-6)
    for name, expected in evaluate(X, Y, named, **options).items():
        np.testing.assert_allclose(results[name], expected, atol=1e-6)
