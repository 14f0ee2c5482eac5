"""What the intervals cover, how unequal shots are treated, and how well novelty is flagged."""

from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

import bayes_transfer as bt
from tests.benchmarks.episodes import draw_episode, scoring_features


def interval_coverage(fit, rng, X, labels, shots):
    """For the predicted class: whether the interval holds the probability from 15 shots; width."""
    labelled, y, new, _ = draw_episode(rng, X, labels, [15] * 5, queries=5)
    few = np.arange(len(y)) % 15 < shots
    interval = fit(labelled[few], y[few]).predict_interval(new)
    top = (np.arange(len(new)), interval["mean"].to_numpy().argmax(axis=1))
    settled = fit(labelled, y).predict_proba(new)[top]
    lower, upper = interval["lower"].to_numpy()[top], interval["upper"].to_numpy()[top]
    return np.mean((lower <= settled) & (settled <= upper)), np.mean(upper - lower)


def large_class_share(fit, rng, X, labels):
    """The share of balanced queries given to the large class, which has 20 shots if it can."""
    large = min(20, np.unique(labels, return_counts=True)[1].min() - 5)
    labelled, y, new, _ = draw_episode(rng, X, labels, [large, 1, 1, 1, 1], queries=5)
    return np.mean(fit(labelled, y).predict(new) == 0)


def novelty(fit, rng, X, labels, shots, foreign):
    """False alarms at 0.95; AUROC for a fifth class of the same set, and for another set."""
    labelled, y, new, truth = draw_episode(rng, X, labels, [shots] * 5)
    clf = fit(labelled[y < 4], y[y < 4])
    known = clf.novelty_score(new[truth < 4]).to_numpy()
    areas = []
    for others in (new[truth == 4], rng.choice(foreign, 30)):
        scores = np.append(known, clf.novelty_score(others))
        areas.append(roc_auc_score(np.arange(len(scores)) >= len(known), scores))
    return np.mean(known > 0.95), *areas


def main(images: Path, backbone: str = "resnet18", inference: str = "nuts", episodes: int = 50):
    """Print one line per image set and measure."""
    rng = np.random.default_rng(2)
    sets = list(scoring_features(images, backbone))

    def fit(X, y):
        clf = bt.FewShotClassifier(backbone, inference=inference, random_state=0, progressbar=False)
        return clf.fit(X, y)

    def mean(measure, *args):
        return np.mean([measure(fit, rng, *args) for _ in range(episodes)], axis=0).round(3)

    for name, X, labels in sets:
        foreign = np.concatenate([other for other_name, other, _ in sets if other_name != name])
        print(name, "large class's share", mean(large_class_share, X, labels))
        for shots in (1, 5):
            print(
                name, shots, "interval coverage, width", mean(interval_coverage, X, labels, shots)
            )
            print(
                name,
                shots,
                "false alarms, AUROC near, far",
                mean(novelty, X, labels, shots, foreign),
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
