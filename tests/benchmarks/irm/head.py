"""The few-shot head on real images with planted shortcuts."""

import io
import warnings
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import expected_calibration_error

# Each shortcut's look in each class, as positions in `looks`.
SHORTCUTS = {"tint": (1, 2), "border": (0, 4), "stripes": (0, 5), "three tints": (1, 2, 3)}
RATES = ((0.9, 0.8), (0.95, 0.7))
TEST_IMAGES = 30


def looks(images):
    """As they are, with a red, green or blue tint, with a border, and with diagonal stripes."""
    side = images.shape[1]
    y, x = np.mgrid[:side, :side, :1][:2] * 32 // side
    tinted = [0.6 * images + 0.4 * 255 * colour for colour in np.eye(3)]
    border = np.where((np.minimum(x, y) < 3) | (np.maximum(x, y) > 28), (255, 220, 0), images)
    stripes = np.where((x + y) % 8 == 0, images / 2, images)
    return np.stack([images, *tinted, border, stripes]).astype(np.uint8)


def image_sets(folder):
    """Three classes each, as (class, image, height, width, 3). No constant was fitted on them."""
    cifar, rng = dict(np.load(folder / "cifar100-test.npz")), np.random.default_rng(0)
    odd = cifar["coarse_labels"] % 2 == 1
    for name, key, count in (
        ("CIFAR classes", "labels", 100),
        ("CIFAR groups", "coarse_labels", 130),
    ):
        classes = rng.choice(np.unique(cifar[key][odd]), 3, replace=False)
        rows = [rng.permutation(np.flatnonzero(cifar[key] == c))[:count] for c in classes]
        yield name, cifar["images"][np.array(rows)]
    with zipfile.ZipFile(folder / "flowers.zip") as archive:

        def photos(kind):
            names = sorted(n for n in archive.namelist() if f"/{kind}/" in n and n.endswith(".jpg"))
            opened = (Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in names)
            return [np.asarray(ImageOps.fit(photo, (224, 224))) for photo in opened]

        yield "flowers", np.array([photos(kind) for kind in ("daisy", "sunflowers", "tulips")])


def features_of(images):
    """(look, class, image, feature)."""
    flat = images.reshape(-1, *images.shape[2:])
    parts = [looks(part) for part in np.array_split(flat, 10)]
    features = [
        bt.extract_features(look, "resnet18").to_numpy() for look in np.concatenate(parts, axis=1)
    ]
    return np.reshape(features, (len(features), *images.shape[:2], -1))


class Episode:
    """Some classes of a set, with ``shots`` labelled images of each in each of two environments."""

    def __init__(self, features, classes, shots, rng):
        order = rng.permutation(features.shape[2])
        self.features, self.rng = features[:, rng.permutation(3)[:classes]], rng
        self.y, self.environment, image = np.mgrid[:classes, :2, :shots].reshape(3, -1)
        self.image = order[self.environment * shots + image]
        self.truth, test = np.mgrid[:classes, 2 * shots : len(order)].reshape(2, -1)
        self.test = order[test]

    def tied(self, y, rate):
        """The class whose look each image gets: its own at this rate, else any other."""
        classes = self.features.shape[1]
        other = (y + self.rng.integers(1, classes, len(y))) % classes
        return np.where(self.rng.random(len(y)) < rate, y, other)

    def fit(self, look, environments=False, backbone="resnet18"):
        model = bt.FewShotClassifier(backbone, inference="laplace", draws=100, random_state=0)
        environment = self.environment if environments else None
        return model.fit(self.features[look, self.y, self.image], self.y, environment=environment)

    def new(self, look):
        return self.features[look, self.truth, self.test]

    def accuracy(self, model, look):
        return 100 * model.score(self.new(look), self.truth)


def with_shortcut(episode, shortcut, rates):
    look = np.array(SHORTCUTS[shortcut])
    train = look[episode.tied(episode.y, np.array(rates)[episode.environment])]
    against, along = (look[episode.tied(episode.truth, rate)] for rate in (0.1, 0.9))
    head = episode.fit(train, True)
    return {
        "no shortcut": episode.accuracy(episode.fit(0), 0),
        "plain": episode.accuracy(episode.fit(train), against),
        "head": episode.accuracy(head, against),
        "no cues": episode.accuracy(episode.fit(train, True, None), against),
        "head, not reversed": episode.accuracy(head, along),
        "probabilities": head.predict_proba(episode.new(against)),
        "truth": episode.truth,
    }


def without_shortcut(episode, kind):
    def look(environment):
        unrelated = episode.rng.choice([1, 2], len(environment))
        return {"as they are": 0, "tint at random": unrelated, "tint by camera": environment}[kind]

    train, test = look(episode.environment), look(np.arange(len(episode.truth)) % 2)
    fits = {"plain": episode.fit(train), "head": episode.fit(train, True)}
    return {name: episode.accuracy(model, test) for name, model in fits.items()}


def head(images: Path, repeats: int = 4):
    """The accuracy that planted shortcuts cost, and how much of it environment= recovers."""
    warnings.simplefilter("ignore")
    rng, planted, harmless = np.random.default_rng(0), [], []
    for name, pictures in image_sets(images):
        features = features_of(pictures)
        for shots, _ in product((15, (features.shape[2] - TEST_IMAGES) // 2), range(repeats)):
            case = {"images": name, "shots": "15" if shots == 15 else "35-50"}
            for shortcut, rates in product(SHORTCUTS, RATES):
                episode = Episode(features, len(SHORTCUTS[shortcut]), shots, rng)
                scores = with_shortcut(episode, shortcut, rates)
                planted.append(case | {"shortcut": shortcut, "rates": str(rates)} | scores)
            for kind, classes in product(
                ("as they are", "tint at random", "tint by camera"), (2, 3)
            ):
                scores = without_shortcut(Episode(features, classes, shots, rng), kind)
                harmless.append(case | {"kind": kind} | scores)

    planted, harmless = pd.DataFrame(planted).assign(all="all"), pd.DataFrame(harmless)
    groups = ("shortcut", "images", "shots", "rates", "all")
    table = pd.concat(planted.groupby(by).mean(numeric_only=True) for by in groups)
    for column in ("head", "no cues"):
        cost = table["no shortcut"] - table["plain"]
        table[f"recovered %, {column}"] = 100 * (table[column] - table["plain"]) / cost
    print(f"{len(planted)} episodes with a shortcut", table.round(1).to_string(), sep="\n")
    two = planted[planted["shortcut"] != "three tints"]
    pooled = (np.concatenate(two[column].tolist()) for column in ("probabilities", "truth"))
    print(f"ECE of two classes, reversed: {expected_calibration_error(*pooled):.3f}")
    harmless["lost"] = harmless["plain"] - harmless["head"]
    losses = [harmless.groupby(by)["lost"].agg(["mean", "max"]) for by in ("kind", *groups[1:3])]
    print(f"{len(harmless)} episodes without", pd.concat(losses).round(1).to_string(), sep="\n")
