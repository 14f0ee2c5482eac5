"""Whether the classifier is honest on random labels, copies and other occasions."""

import io
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from scipy import stats

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from models.image_sets import zipped
from tests.benchmarks.episodes import scoring_features

app = typer.Typer()
DEFAULT = "dinov2-small"


def fit(backbone, X, y, **arguments):
    return bt.FewShotClassifier(backbone, random_state=0).fit(X, y, **arguments)


def pooled(results):
    probabilities, truth = map(np.concatenate, zip(*results, strict=True))
    return measures(probabilities, truth) | {"confidence": probabilities.max(axis=1).mean()}


@app.command()
def null(images: Path, backbone: str = DEFAULT, episodes: int = 30, sets: str = ""):
    """Five images to each of 2 or 12 classes that are drawn at random."""
    for data in scoring_features(images, backbone, sets):
        rng, found = np.random.default_rng(0), {}
        for classes in (2, 12):
            y, results = np.arange(classes).repeat(5), []
            for _ in range(episodes):
                X, new = np.split(rng.permutation(data.X)[: len(y) + 100], [len(y)])
                truth = rng.integers(classes, size=len(new))
                results.append((fit(backbone, X, y).predict_proba(new), truth))
            found[classes] = pooled(results)
        print(f"{data.name}: confidence {found[2]['confidence']:.3f} with 2 classes;", end=" ")
        print(f"sets cover {found[12]['coverage']:.3f} with 12", flush=True)


def saved_again(photo, quality, scale):
    photo.resize([int(scale * side) for side in photo.size]).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    return Image.open(file).convert("RGB")


@app.command()
def copies(images: Path, backbone: str = DEFAULT, episodes: int = 30):
    """Confidence on flowers, without and with three copies of each labelled photo, saved again."""
    photos, parts = zipped(images / "flowers.zip")
    X, y = (
        bt.extract_features(photos, backbone).values,
        np.unique(parts[:, 1], return_inverse=True)[1],
    )
    ways = [(90, 1), (60, 2 / 3), (40, 1)]
    again = [[saved_again(photo, *way) for photo in photos[::10]] for way in ways]
    versions = np.stack([X[::10], *(bt.extract_features(each, backbone) for each in again)])
    new = np.delete(X, slice(None, None, 10), axis=0)
    for shots in (1, 2, 5):
        rng, found = np.random.default_rng(0), []
        for _ in range(episodes):
            rows = rng.permuted(np.arange(50).reshape(5, 10), axis=1)[:, :shots].ravel()
            tasks = ((np.vstack(versions[:n, rows]), np.tile(y[::10][rows], n)) for n in (1, 4))
            found.append([fit(backbone, *t).predict_proba(new).max(axis=1).mean() for t in tasks])
        print(f"{shots} shot(s):", np.mean(found, axis=0).round(3), flush=True)


@app.command()
def occasions(images: Path, backbone: str = DEFAULT, episodes: int = 15):
    """A dozen cartons, labelled on one occasion and tested on another."""
    [data] = scoring_features(images, backbone, ["cartons"])
    for shots in (1, 5, 15):
        rng = np.random.default_rng(0)
        drawn = [data.episode(rng, [shots] * 12) for _ in range(episodes)]
        found = pooled((fit(backbone, X, y).predict_proba(new), t) for X, y, new, t in drawn)
        print(shots, {name: round(float(value), 3) for name, value in found.items()}, flush=True)


@app.command()
def domains(images: Path, backbone: str = DEFAULT, repeats: int = 5, ways: int = 7, shots: int = 5):
    """PACS with one domain left out: accuracy without and with ``environment=``.

    The features are a plain array, whose backbone is named in one run and unknown in the other.
    """
    [data] = scoring_features(images, backbone, ["pacs"])
    cell = np.unique(np.char.add(data.labels, data.domains), return_inverse=True)[1]
    for named in (backbone, None):
        clf, rng, found = bt.FewShotClassifier(named, random_state=0), np.random.default_rng(0), []
        for left_out in np.unique(data.domains).repeat(repeats):
            used = np.isin(data.labels, rng.choice(np.unique(data.labels), ways, replace=False))
            cells = np.unique(cell[used & (data.domains != left_out)])
            rows = np.ravel([rng.permutation(np.flatnonzero(cell == c))[:shots] for c in cells])
            test = used & (data.domains == left_out)
            fits = (
                clf.fit(data.X[rows], data.labels[rows], environment=e)
                for e in (None, data.domains[rows])
            )
            found.append([100 * fit.score(data.X[test], data.labels[test]) for fit in fits])
        change = np.diff(found).ravel()
        print(
            f"backbone={named}: {np.mean(found, axis=0).round(1)}%, change {change.mean():+.2f}",
            f"(standard error {stats.sem(change):.2f}, worst episode {change.min():+.1f})",
            flush=True,
        )


if __name__ == "__main__":
    app()
