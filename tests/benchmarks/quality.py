"""Accuracy and calibration beside the usual heads, on identical features and episodes."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from tests.benchmarks.episodes import draw_episode, scoring_features


def class_means(X, y):
    return np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])


def peer_logits(X, y, new, set_mean):
    """SimpleShot comes with each usual centre: none, the labelled mean, the whole set's mean."""
    logits = {
        "logistic": LogisticRegression(max_iter=1000).fit(X, y).predict_log_proba(new),
        "prototypes": -np.square(new[:, None] - class_means(X, y)).sum(axis=-1),
    }
    for name, centre in (("none", 0), ("labelled", X.mean(axis=0)), ("set", set_mean)):
        means = normalize(class_means(normalize(X - centre), y))
        logits[f"simpleshot/{name}"] = normalize(new - centre) @ means.T
    return logits


def nll(logits, truth):
    return -special.log_softmax(logits, axis=1)[np.arange(len(truth)), truth].mean()


def tuned_nll(logits, truth):
    return optimize.minimize_scalar(lambda t: nll(np.exp(t) * logits, truth), bounds=(0, 6)).fun


def run(X, labels, ways, shots, episodes, settings):
    rng = np.random.default_rng(1)
    ours, truths, peers, missed = [], [], defaultdict(list), 0
    for seed in range(episodes):
        labelled, y, new, truth = draw_episode(rng, X, labels, [shots] * ways)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bt.ConvergenceWarning)
            clf = bt.FewShotClassifier(**settings, random_state=seed).fit(labelled, y)
        missed += any(w.category is bt.ConvergenceWarning for w in caught)
        ours.append(clf.predict_proba(new))
        truths.append(truth)
        for name, logits in peer_logits(labelled, y, new, X.mean(axis=0)).items():
            peers[name].append(logits)

    truth = np.concatenate(truths)
    pooled = {name: np.concatenate(logits) for name, logits in peers.items()}
    found = measures(np.concatenate(ours), truth)
    accuracy = max(np.mean(logits.argmax(axis=1) == truth) for logits in pooled.values())
    default = min(nll(logits, truth) for logits in pooled.values())
    tuned = min(tuned_nll(v, truth) for name, v in pooled.items() if name.startswith("simple"))
    return (
        f"{100 * found['accuracy']:.1f} | {100 * accuracy:.1f} | {found['nll']:.3f} | {default:.3f}"
        f" | {tuned:.3f} | {found['ece']:.3f} | {100 * found['coverage']:.1f} | {missed}"
    )


def main(
    images: Path,
    backbone: str = "resnet18",
    card: bool = True,
    prior: str = "hierarchical",
    inference: str = "nuts",
    draws: int = 1000,
    episodes: int = 200,
    tasks: str = "5x1,5x5,20x5",
    sets: str = "",
):
    """Print one table row per image set and task (ways x shots)."""
    settings = {"prior": prior, "inference": inference, "draws": draws, "progressbar": False}
    settings["backbone"] = backbone if card else None
    print(
        "| Images | Task | Accuracy | Best peer | NLL | Best peer | Tuned SimpleShot | ECE "
        "| Coverage | Fits that warned |"
    )
    for name, X, labels in scoring_features(images, backbone, sets):
        for task in tasks.split(","):
            ways, shots = map(int, task.split("x"))
            if len(np.unique(labels)) >= ways:
                row = run(X, labels, ways, shots, episodes, settings)
                print(f"| {name} | {task} | {row} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
