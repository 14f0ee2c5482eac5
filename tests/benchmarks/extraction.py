"""The speed of feature extraction beside a plain loop, and what each framing is worth."""

import tempfile
import time
from itertools import batched
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers
import typer
from PIL import Image, ImageFilter, ImageOps

import bayes_transfer as bt
from models.image_sets import scoring_sets, zipped

app = typer.Typer()


def plain_loop():
    """A function from image files to their features, as transformers' manual would have it."""
    source = "facebook/dinov2-small"
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source).eval()

    @torch.inference_mode()
    def features(paths):
        opened = ([Image.open(path).convert("RGB") for path in part] for part in batched(paths, 32))
        inputs = (processor(batch, return_tensors="pt") for batch in opened)
        return np.vstack([model(**batch).pooler_output for batch in inputs])

    return features


def accuracy(X, labels):
    """In percent, over the same 600 episodes of 5-way 5-shot for any features."""
    options = {"backbone": "dinov2-small", "shots": 5, "episodes": 600, "random_state": 0}
    results = bt.fewshot.evaluate(X, labels, "hierarchical", **options)
    return 100 * results["accuracy"].sel(estimate="mean").item()


@app.command()
def speed(images: Path, most: int = 600):
    """Images a second and accuracy, on each image set as files. Loading weights is left out."""
    loops = [plain_loop(), lambda paths: bt.extract_features(paths, cache=False).to_numpy()]
    bt.extract_features(np.zeros((1, 8, 8), np.uint8), cache=False)
    for data in scoring_sets(images):
        rows = [np.flatnonzero(data.labels == label) for label in np.unique(data.labels)]
        rows = [own for own in rows if len(own) >= 20][: most // 20]
        rows = np.concatenate([own[:: max(len(own) * len(rows) // most, 1)] for own in rows])
        cells = []
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch) / f"{row}.jpg" for row in rows]
            for path, image in zip(paths, (data.images[row] for row in rows), strict=True):
                Image.fromarray(np.asarray(image)).save(path, quality=95)
            for loop in loops:
                start = time.perf_counter()
                X = loop(paths)
                rate = len(paths) / (time.perf_counter() - start)
                cells += [f"{rate:.1f}", f"{accuracy(X, data.labels[rows]):.1f}"]
        print(f"| {data.name} | {len(rows)} |", " | ".join(cells), "|", flush=True)


def off_centre(photo, ratio, rng):
    """The photo at one end of a blurred background that is ``ratio`` times as wide as high."""
    ground = getattr(
        skimage.data, rng.choice(["brick", "grass", "gravel", "moon", "coffee", "rocket"])
    )()
    frame = Image.fromarray(ground).convert("RGB").resize((int(240 * ratio), 240))
    frame, small = frame.filter(ImageFilter.GaussianBlur(2)), ImageOps.fit(photo, (280, 240))
    frame.paste(small, (int(rng.choice([0, frame.width - small.width])), 0))
    return frame


@app.command()
def framing(images: Path, backbone: str = "resnet18", per_class: int = 30):
    """5-shot accuracy on flowers, labelled as they are and tested also in wide frames."""
    photos, parts = zipped(images / "flowers.zip")
    rows, rng = np.arange(500).reshape(5, 100)[:, :per_class].ravel(), np.random.default_rng(0)
    plain, y = [photos[row] for row in rows], parts[rows, 1]
    sets = [plain, *([off_centre(p, ratio, rng) for p in plain] for ratio in (16 / 9, 3))]
    ways = {
        "centre crop": ("crop", lambda photo: photo),
        "squeezed": ("whole", lambda photo: photo.resize((224, 224))),
        "padded": ("whole", lambda photo: ImageOps.pad(photo, (224, 224), color=(124, 116, 104))),
        "tiled": ("whole", lambda photo: photo),
    }
    for name, (setting, change) in ways.items():
        X = [bt.extract_features([*map(change, s)], backbone, framing=setting).values for s in sets]
        rng, scores = np.random.default_rng(0), []
        for _ in range(40):
            labelled = rng.permuted(np.tile(range(per_class), (5, 1)), axis=1).ravel() < 5
            clf = bt.FewShotClassifier(backbone, inference="map").fit(X[0][labelled], y[labelled])
            scores.append([clf.score(each[~labelled], y[~labelled]) for each in X])
        print(
            f"| {name} |", " | ".join(f"{100 * s:.0f}" for s in np.mean(scores, 0)), "|", flush=True
        )


if __name__ == "__main__":
    app()
