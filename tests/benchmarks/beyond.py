"""What unlabelled images, suggestions and label checks are worth, on images that fitted nothing."""

from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from tests.benchmarks.episodes import scoring_features

app = typer.Typer()
WAYS, POOL = 5, 75
# The Dirichlet concentration of the pool's classes, and its share of images of no class.
POOLS = {
    "even": (None, 0),
    "uneven": (2, 0),
    "very uneven": (0.5, 0),
    "a fifth strangers": (None, 0.2),
}


def members_of(rng, labels):
    classes = rng.permutation(np.unique(labels))[:WAYS]
    return [rng.permutation(np.flatnonzero(labels == label)) for label in classes]


def classifier(inference, seed):
    return bt.FewShotClassifier(inference=inference, random_state=seed, progressbar=False)


def interval(values, scale=100):
    return (
        f"{scale * np.mean(values):+.1f} ± {scale * 1.96 * np.std(values) / len(values) ** 0.5:.1f}"
    )


def pool_row(X, labels, foreign, shots, concentration, strangers, episodes, inference):
    """Strangers are of the set's other classes or, if it has none, of another set."""
    rng, gains, found, truths = np.random.default_rng(0), [], [], []
    for seed in range(episodes):
        members, outside = members_of(rng, labels), int(POOL * strangers)
        counts = np.full(WAYS, (POOL - outside) // WAYS)
        if concentration:
            counts = rng.multinomial(POOL, rng.dirichlet([concentration] * WAYS))
        own = [rows[shots : shots + n] for rows, n in zip(members, counts, strict=True)]
        others = np.delete(X, np.concatenate(members), axis=0)
        others = rng.permutation(others if len(others) else foreign)[:outside]
        new, truth = X[np.concatenate(own)], np.repeat(np.arange(WAYS), list(map(len, own)))
        task = X[np.concatenate([rows[:shots] for rows in members])], np.arange(WAYS).repeat(shots)
        clf = classifier(inference, seed)
        before = clf.fit(*task).score(new, truth)
        found.append(clf.fit(*task, unlabelled=np.concatenate([new, others])).predict_proba(new))
        gains.append(np.mean(found[-1].argmax(axis=1) == truth) - before)
        truths.append(truth)
    after = measures(np.concatenate(found), np.concatenate(truths))
    return f"{interval(gains)} ({after['ece']:.3f})"


@app.command()
def unlabelled(images: Path, shots: int = 1, episodes: int = 200, inference: str = "nuts"):
    """Points of accuracy that a pool of 75 gains on its own images, and the ECE with it."""
    sets = list(scoring_features(images, "resnet18"))
    print("| Images |", " | ".join(POOLS), "|")
    for name, X, labels in sets:
        foreign = next(rows for other, rows, _ in sets if other != name)
        cells = [
            pool_row(X, labels, foreign, shots, *p, episodes, inference) for p in POOLS.values()
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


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
def suggest(images: Path, episodes: int = 200):
    """Points of accuracy over random choice, after 5, 10 and 20 more labels in batches of five."""
    for name, X, labels in scoring_features(images, "resnet18"):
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
def mistakes(images: Path, shots: int = 5, episodes: int = 200):
    """With a twelfth of the labels changed at random: AUROC, the share of these that is flagged,
    the share of flags that are right, and the share flagged when all labels are right.
    """
    for name, X, labels in scoring_features(images, "resnet18"):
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


@app.command()
def online(images: Path, episodes: int = 20):
    """Accuracy among ImageNet's classes and five new ones, on the new ones, at 1 / 5 / 10 shots."""
    for name, X, labels in scoring_features(images, "resnet18", ["flowers", "cifar100"]):
        for share in (None, 0.5):
            rng, scores = np.random.default_rng(0), np.zeros((episodes, 3))
            clf = bt.fewshot.OnlineClassifier(new_share=share, inference="map")
            for row in scores:
                members = np.array(members_of(rng, labels))
                test = members[:, 10:].ravel()
                for i, shots in enumerate((1, 5, 10)):
                    labelled = members[:, :shots].ravel()
                    row[i] = clf.fit(X[labelled], labels[labelled]).score(X[test], labels[test])
            print(
                f"| {name} | {share} |", " / ".join(f"{100 * s:.0f}" for s in scores.mean(0)), "|"
            )


if __name__ == "__main__":
    app()
