"""Accuracy and calibration beside the usual heads, on identical features and episodes."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from scipy import special
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler, normalize

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from tests.benchmarks.episodes import blind_features, scoring_features

# Cosines are multiplied by 10 in Meta-Baseline (Chen et al., 2021), and by 20 in the loss of
# sentence-transformers. Centred ones spread further, so 5 is tried as well.
FIXED_SCALES, SCALES, PENALTIES = (5, 10, 20), np.geomspace(1, 100, 41), np.logspace(4, -4, 17)


def class_means(X, y):
    return np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])


def cosines(X, y, new, centred):
    """With each class's mean. SimpleShot (Wang et al., 2019) centres the rows first."""
    centre = centred * X.mean(axis=0)
    return normalize(new - centre) @ normalize(class_means(normalize(X - centre), y)).T


def cross_validated_scale(X, y, centred, folds):
    loss = 0
    for kept, held in folds.split(X, y):
        logits = np.multiply.outer(SCALES, cosines(X[kept], y[kept], X[held], centred))
        loss -= special.log_softmax(logits, axis=2)[:, np.arange(len(held)), y[held]].sum(axis=1)
    return SCALES[loss.argmin()]


def peer_probabilities(X, y, new):
    """Each at its usual settings and, given two examples a class, cross-validated on log loss."""
    shots = np.bincount(y).min()
    folds = StratifiedKFold(min(shots, 5)) if shots > 1 else None
    logits = {"prototypes": -np.linalg.norm(new[:, None] - class_means(X, y), axis=-1)}
    for name, centred in (("cosine", False), ("SimpleShot", True)):
        scales = {f"x {scale}": scale for scale in FIXED_SCALES}
        scales |= {"CV": cross_validated_scale(X, y, centred, folds)} if folds else {}
        logits |= {f"{name} {k}": s * cosines(X, y, new, centred) for k, s in scales.items()}
    found = {name: special.softmax(values, axis=1) for name, values in logits.items()}

    models = {"logistic": LogisticRegression(max_iter=1000)}
    if folds:
        search = {"alphas": PENALTIES, "scoring": "neg_log_loss"}
        models["logistic CV"] = LogisticRegressionCV(cv=folds, max_iter=1000, **search)
    for form, scaled in (("", False), (" standardised", True)):
        rows, queries = map(StandardScaler(with_std=scaled).fit(X).transform, (X, new))
        span = np.linalg.qr(rows.T).Q  # The weights lie in it, so this only saves time.
        for name, model in models.items():
            found[name + form] = model.fit(rows @ span, y).predict_proba(queries @ span)
    return found


def cells(found, truth, own):
    """Accuracy, NLL and ECE of the methods ``own``, and of the best of the others in hindsight."""
    scores = {name: measures(np.vstack(each), truth) for name, each in found.items()}
    shown, peers = [name for name in own if name in scores], sorted(scores.keys() - own)
    if peers:
        least_loss = min(peers, key=lambda name: scores[name]["nll"])
        shown += dict.fromkeys([least_loss, max(peers, key=lambda name: scores[name]["accuracy"])])
    form = "{} {accuracy:.1%}, {nll:.3f}, {ece:.3f}"
    return " | ".join(form.format(name, **scores[name]) for name in shown)


def run(data, ways, shots, episodes, settings, unlabelled, peers):
    rng, truths, found, missed = np.random.default_rng(1), [], defaultdict(list), 0
    for seed in range(episodes):
        X, y, new, truth = data.episode(rng, [shots] * ways)
        clf = bt.FewShotClassifier(**settings, random_state=seed)
        with warnings.catch_warnings(record=True, action="always") as caught:
            clf.fit(X, y, unlabelled=new if unlabelled else None)
        missed += any(each.category is bt.ConvergenceWarning for each in caught)
        others = peer_probabilities(X, y, new) if peers else {}
        for name, probabilities in {"ours": clf.predict_proba(new), **others}.items():
            found[name].append(probabilities)
        truths.append(truth)
    return f"{cells(found, np.concatenate(truths), ['ours'])} | {missed} missed checks"


def main(
    images: Path,
    backbone: str = "dinov2-small",
    card: bool = True,
    prior: str = "hierarchical",
    inference: str = "auto",
    episodes: int = 40,
    tasks: str = "5x1,5x5,5x15",
    sets: str = "",
    unlabelled: bool = False,
    peers: bool = True,
    blind: bool = False,
):
    """Per set and task (ways x shots): ours, the peer of least NLL and the most accurate one.

    One-shot tasks get twice the episodes. With --unlabelled, the queries are given as such.
    """
    settings = {"prior": prior, "inference": inference}
    settings["backbone"] = backbone if card else None
    sizes = [tuple(map(int, task.split("x"))) for task in tasks.split(",")]
    for data in (blind_features if blind else scoring_features)(images, backbone, sets):
        for ways, shots in sizes:
            line = run(
                data, ways, shots, episodes * (1 + (shots == 1)), settings, unlabelled, peers
            )
            print(f"{data.name}, {ways} x {shots} | {line}", flush=True)


if __name__ == "__main__":
    typer.run(main)
