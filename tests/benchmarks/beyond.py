"""What suggestions and label checks are worth, and how new classes fare beside old ones."""

import warnings
from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

import bayes_transfer as bt
from bayes_transfer.backbones.features import softmax_layer
from models.image_sets import zipped
from tests.benchmarks.episodes import scoring_features

app = typer.Typer()
WAYS = 5


def members_of(rng, labels):
    classes = rng.permutation(np.unique(labels))[:WAYS]
    return [rng.permutation(np.flatnonzero(labels == label)) for label in classes]


def classifier(inference, seed):
    return bt.FewShotClassifier(inference=inference, random_state=seed, progressbar=False)


def interval(values, scale=100):
    return (
        f"{scale * np.mean(values):+.1f} ± {scale * 1.96 * np.std(values) / len(values) ** 0.5:.1f}"
    )


def labelling_run(X, labels, rng, batches, size, by_information):
    """Accuracy on images outside the pool, after each batch of labels; it starts from one shot."""
    members = members_of(rng, labels)
    spare = min(len(rows) // 3 for rows in members)
    test = np.concatenate([rows[-spare:] for rows in members])
    pool = rng.permutation(np.concatenate([rows[1:-spare] for rows in members]))
    first = [rows[0] for rows in members]
    clf, accuracies = classifier("map", 0).fit(X[first], labels[first]), []
    for _ in range(batches):
        chosen = clf.suggest(X[pool], size)["position"] if by_information else np.arange(size)
        clf.partial_fit(X[pool[chosen]], labels[pool[chosen]])
        pool = np.delete(pool, chosen)
        accuracies.append(clf.score(X[test], labels[test]))
    return accuracies


@app.command()
def suggest(images: Path, episodes: int = 40, sets: str = "flowers,pacs,cifar100"):
    """Points of accuracy over random choice, after 5, 10 and 20 more labels in batches of five."""
    for data in scoring_features(images, "dinov2-small", sets):
        name, X, labels = data.name, data.X, data.labels
        ours, random = (
            np.array(
                [
                    labelling_run(X, labels, np.random.default_rng(seed), 4, 5, informed)
                    for seed in range(episodes)
                ]
            )
            for informed in (True, False)
        )
        cells = [
            f"{interval((ours - random)[:, i])} (on {100 * random[:, i].mean():.1f})"
            for i in (0, 1, 3)
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


@app.command()
def mistakes(images: Path, shots: int = 5, episodes: int = 40, sets: str = "flowers,pacs,cifar100"):
    """With a twelfth of the labels changed at random: AUROC, the share of these that is flagged,
    the share of flags that are right, and the share flagged when all labels are right.
    """
    for data in scoring_features(images, "dinov2-small", sets):
        name, X, labels = data.name, data.X, data.labels
        rng, wrong, tables, clean = np.random.default_rng(0), [], [], []
        for _ in range(episodes):
            rows = X[np.concatenate([own[:shots] for own in members_of(rng, labels)])]
            y = np.arange(WAYS).repeat(shots)
            wrong.append(rng.permutation(len(y)) < len(y) // 12)
            noisy = (y + wrong[-1] * rng.integers(1, WAYS, len(y))) % WAYS
            tables.append(
                classifier("map", 0).fit(rows, noisy).check_labels().sort_values("position")
            )
            clean.append(classifier("map", 0).fit(rows, y).check_labels()["flagged"])
        wrong = np.concatenate(wrong)
        chance, flagged = (np.concatenate([t[c] for t in tables]) for c in ("mistake", "flagged"))
        shares = flagged[wrong].mean(), wrong[flagged].mean(), np.mean(clean)
        cells = [f"{roc_auc_score(wrong, chance):.2f}", *(f"{100 * s:.1f}" for s in shares)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def old_classes(images):
    """resnet18's features of one photo of every other ImageNet class, and their classes' names."""
    photos, parts = zipped(images / "imagenet-500.zip")
    by_synset = {name.split()[0]: name for name in softmax_layer("resnet18").classes}
    names = [by_synset[file.split("_")[0]] for file in parts[:, -1]]
    return bt.extract_features(photos, "resnet18").values, np.array(names)


@app.command()
def online(images: Path, episodes: int = 10, inference: str = "auto", draws: int = 100):
    """Five classes beside ImageNet's: their accuracy, and the points that the old ones lose."""
    layer, (old, names) = softmax_layer("resnet18"), old_classes(images)
    before = np.mean(layer.classes[(old @ layer.weights.T + layer.bias).argmax(axis=1)] == names)
    clf = bt.fewshot.OnlineClassifier(inference=inference, draws=draws, random_state=0)
    table = {}
    for data in scoring_features(images, "resnet18"):
        rng, scores = np.random.default_rng(0), np.zeros((episodes, 2, 2))
        for row in scores:
            for figures, shots in zip(row, (1, 5), strict=True):
                X, y, new, truth = data.episode(rng, [shots] * WAYS)
                with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
                    clf.fit(X, y.astype(str))
                figures[:] = clf.score(new, truth.astype(str)), before - clf.score(old, names)
        table[data.name] = 100 * scores.mean(axis=0).ravel()
    for name, row in (table | {"mean": np.mean([*table.values()], axis=0)}).items():
        print(f"| {name} |", "{:.0f} | {:.1f} | {:.0f} | {:.1f} |".format(*row))


if __name__ == "__main__":
    app()
