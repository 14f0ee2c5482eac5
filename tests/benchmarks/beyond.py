"""How new classes fare beside old ones."""

from pathlib import Path

import numpy as np
import typer

import bayes_transfer as bt
from bayes_transfer.backbones.features import softmax_layer
from models.image_sets import zipped
from tests.benchmarks.episodes import scoring_features

app = typer.Typer()
WAYS = 5


def old_classes(images):
    """resnet18's features of one photo of every other ImageNet class, and their classes' names."""
    photos, parts = zipped(images / "imagenet-500.zip")
    by_synset = {name.split()[0]: name for name in softmax_layer("resnet18").classes}
    names = [by_synset[file.split("_")[0]] for file in parts[:, -1]]
    return bt.extract_features(photos, "resnet18").values, np.array(names)


@app.callback()
def main():
    """Keep `online` a subcommand, which Typer would not for a lone one."""


@app.command()
def online(images: Path, episodes: int = 10, inference: str = "auto"):
    """Five classes beside ImageNet's: their accuracy, and the points that the old ones lose."""
    layer, (old, names) = softmax_layer("resnet18"), old_classes(images)
    before = np.mean(layer.classes[(old @ layer.weights.T + layer.bias).argmax(axis=1)] == names)
    clf = bt.fewshot.OnlineClassifier(inference=inference, random_state=0)
    table = {}
    for data in scoring_features(images, "resnet18"):
        rng, scores = np.random.default_rng(0), np.zeros((episodes, 2, 2))
        for row in scores:
            for figures, shots in zip(row, (1, 5), strict=True):
                X, y, new, truth = data.episode(rng, [shots] * WAYS)
                clf.fit(X, y.astype(str))
                figures[:] = clf.score(new, truth.astype(str)), before - clf.score(old, names)
        table[data.name] = 100 * scores.mean(axis=0).ravel()
    for name, row in (table | {"mean": np.mean([*table.values()], axis=0)}).items():
        print(f"| {name} |", "{:.0f} | {:.1f} | {:.0f} | {:.1f} |".format(*row))


if __name__ == "__main__":
    app()
