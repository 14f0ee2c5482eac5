"""Accuracy and calibration beside the usual heads, on identical features and episodes."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from bayes_transfer.fewshot.episodes import baselines
from bayes_transfer.fewshot.episodes.sampling import Episodes
from tests.benchmarks.episodes import scoring_features


def class_means(X, y):
    return np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])


def peer_probabilities(X, y, new):
    centre, rows = X.mean(axis=0), np.arange(len(X) + len(new))
    means = normalize(class_means(normalize(X - centre), y))
    logits = {
        "prototypes": -np.linalg.norm(new[:, None] - class_means(X, y), axis=-1),
        "SimpleShot": normalize(new - centre) @ means.T,
    }
    found = {name: special.softmax(values, axis=1) for name, values in logits.items()}
    found["logistic"] = LogisticRegression(max_iter=1000).fit(X, y).predict_proba(new)
    if len(y) > y.max() + 1:
        parts = rows[: len(X)].reshape(1, y.max() + 1, -1), rows[None, None, len(X) :]
        episode = Episodes(*parts, np.zeros(1))
        found["logistic, CV"] = baselines.cross_validated_logistic(np.r_[X, new], episode)[0]
    return found


def run(data, ways, shots, episodes, settings, unlabelled, peers):
    rng, truths, found = np.random.default_rng(1), [], defaultdict(list)
    for seed in range(episodes):
        X, y, new, truth = data.episode(rng, [shots] * ways)
        clf = bt.FewShotClassifier(**settings, random_state=seed)
        with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
            clf.fit(X, y, unlabelled=new if unlabelled else None)
        others = peer_probabilities(X, y, new) if peers else {}
        for name, probabilities in {"ours": clf.predict_proba(new), **others}.items():
            found[name].append(probabilities)
        truths.append(truth)
    scores = {name: measures(np.vstack(p), np.concatenate(truths)) for name, p in found.items()}
    ours = scores.pop("ours")
    cell = f"{100 * ours['accuracy']:.0f}%, {ours['nll']:.3f}, {ours['ece']:.3f}"
    return cell + (f" ({min(peer['nll'] for peer in scores.values()):.3f})" if peers else "")


def main(
    images: Path,
    backbone: str = "dinov2-small",
    card: bool = True,
    prior: str = "hierarchical",
    inference: str = "auto",
    draws: int = 100,
    episodes: int = 40,
    tasks: str = "5x1,5x5,5x15",
    sets: str = "",
    unlabelled: bool = False,
    peers: bool = True,
):
    """Per image set and task (ways x shots): accuracy, NLL, ECE and the best peer's NLL.

    One-shot tasks get twice the episodes. With --unlabelled, the queries are given as such.
    """
    settings = {"prior": prior, "inference": inference, "draws": draws}
    settings["backbone"] = backbone if card else None
    sizes = [tuple(map(int, task.split("x"))) for task in tasks.split(",")]
    for data in scoring_features(images, backbone, sets):
        cells = [
            run(data, ways, shots, episodes * (1 + (shots == 1)), settings, unlabelled, peers)
            for ways, shots in sizes
        ]
        print(f"| {data.name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
