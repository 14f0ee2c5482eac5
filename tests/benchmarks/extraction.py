"""The speed of feature extraction beside a plain loop, and what each framing is worth."""

import tempfile
import time
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers
import typer
from PIL import Image, ImageFilter, ImageOps

import bayes_transfer as bt
from models.image_sets import zipped

app = typer.Typer()


@app.command()
def speed(images: Path, count: int = 100):
    """Flower photos as files. Loading the weights is left out on both sides."""
    source = "facebook/dinov2-small"
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source).eval()
    bt.extract_features(np.zeros((1, 8, 8), np.uint8), cache=False)

    @torch.inference_mode()
    def plain(paths):
        for start in range(0, len(paths), 32):
            batch = [Image.open(path).convert("RGB") for path in paths[start : start + 32]]
            model(**processor(batch, return_tensors="pt"))

    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch) / f"{number}.jpg" for number in range(count)]
        for path, photo in zip(
            paths, zipped(images / "flowers.zip")[0][:: 500 // count], strict=False
        ):
            photo.save(path)
        for name, run in {
            "plain": plain,
            "ours": lambda p: bt.extract_features(p, cache=False),
        }.items():
            start = time.perf_counter()
            run(paths)
            print(f"{name}: {count / (time.perf_counter() - start):.1f} images/s")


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
