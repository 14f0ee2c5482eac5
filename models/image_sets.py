"""The public images that the shipped priors are fitted on, and those that they are scored on.

No image is on both sides. CIFAR-100 is split by superclass, Omniglot by alphabet and the groceries
by class, so their classes are disjoint too. The flowers and PACS are never fitted on. README.md
describes the files.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image
from sklearn.datasets import load_sample_images

from bayes_transfer.data.images.digits import digit_images

STAMPS = Path("/usr/share/tuxpaint/stamps")
_STAMP_CLASSES = (
    *("animals/mammals", "animals/birds", "animals/insects", "food/fruit", "food/vegetables"),
    *("plants/flowers", "seasonal/christmas", "seasonal/halloween", "town/houses", "symbols/money"),
)
_BRANDS = ("Alpro", "Arla", "Bravo", "Garant", "God-Morgon", "Oatly", "Tropicana", "Valio", "Yoggi")
_PHOTOGRAPHS = (
    *("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "moon", "rocket"),
)


@dataclass(frozen=True)
class LabelledImages:
    """Images with a class each; ``groups`` joins classes that are hard to tell apart.

    ``later`` marks those of a second occasion, and ``domains`` names each one's kind of picture.
    Labels that are numbers may be positions among ``class_names``.
    """

    name: str
    images: list[np.ndarray] | list[Image.Image] | list[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None
    later: np.ndarray | None = None
    domains: np.ndarray | None = None
    class_names: np.ndarray | None = None


def fitting_sets(folder: Path, stamps: Path) -> Iterator[LabelledImages]:
    """The sets that priors are fitted on."""
    yield _stamps(stamps, 20)
    cifar = np.load(folder / "cifar100-train-50.npz")
    yield subset("cifar100", cifar, 20, cifar["coarse_labels"] % 2 == 0, "coarse_labels")
    omniglot = np.load(folder / "omniglot-28.npz")
    keep = _some_characters(omniglot, ~omniglot["is_evaluation"].astype(bool))
    yield subset("omniglot", omniglot, 20, keep, "alphabet_labels")
    yield subset("mnist", np.load(folder / "mnist-train.npz"), 25)
    scans, digits = digit_images(for_priors=True)
    yield LabelledImages("digits", list(scans), digits)
    yield _photograph_patches(16)
    yield groceries(folder, 0)


def scoring_sets(folder: Path) -> Iterator[LabelledImages]:
    """The sets that priors are scored on."""
    photos, parts = zipped(folder / "flowers.zip")
    yield LabelledImages("flowers", photos, parts[:, 1])
    yield groceries(folder, 1)
    photos, parts = zipped(folder / "pacs.zip")
    yield LabelledImages("pacs", photos, parts[:, 1], domains=parts[:, 2])
    cifar = dict(np.load(folder / "cifar100-test.npz"))
    rows = np.flatnonzero(cifar["coarse_labels"] % 2 == 1).reshape(50, -1)[:, :25].ravel()
    yield LabelledImages("cifar100", list(cifar["images"][rows]), cifar["labels"][rows])
    mnist = np.load(folder / "mnist-test.npz")
    yield LabelledImages("mnist", list(mnist["images"][:400]), mnist["labels"][:400])
    omniglot = np.load(folder / "omniglot-28.npz")
    keep = omniglot["is_evaluation"].astype(bool)
    chosen = np.random.default_rng(0).choice(np.unique(omniglot["labels"][keep]), 30, replace=False)
    yield subset("omniglot", omniglot, 20, np.isin(omniglot["labels"], chosen))


def zipped(path: Path) -> tuple[list[Image.Image], np.ndarray]:
    """An archive's photos, and the parts of each one's path."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        photos = [Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in names]
    return photos, np.array([name.split("/") for name in names])


def groceries(folder: Path, half: int) -> LabelledImages:
    """Every other class, with the cartons as one group and the vegetables as another."""
    photos, parts = zipped(folder / "groceries.zip")
    rows = np.flatnonzero(np.unique(parts[:, 2], return_inverse=True)[1] % 2 == half)
    labels, later = parts[rows, 2], parts[rows, 1] == "test"
    cartons = np.array([name.startswith(_BRANDS) for name in labels])
    return LabelledImages("groceries", [photos[row] for row in rows], labels, cartons, later)


def subset(
    name: str,
    arrays: dict[str, np.ndarray],
    per_class: int,
    keep: np.ndarray | None = None,
    groups: str | None = None,
) -> LabelledImages:
    """A seeded choice of ``per_class`` images from each class that ``keep`` marks."""
    rng = np.random.default_rng(0)
    labels = arrays["labels"]
    classes = np.unique(labels if keep is None else labels[keep])
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == c))[:per_class] for c in classes]
    )
    grouping = None if groups is None else arrays[groups][rows]
    images, names = list(arrays["images"][rows]), arrays.get("class_names")
    return LabelledImages(name, images, labels[rows], grouping, class_names=names)


def _some_characters(omniglot: dict[str, np.ndarray], keep: np.ndarray) -> np.ndarray:
    """Mark five characters from each of five alphabets."""
    rng = np.random.default_rng(0)
    labels, alphabets = omniglot["labels"], omniglot["alphabet_labels"]
    chosen = [
        rng.choice(np.unique(labels[alphabets == alphabet]), 5, replace=False)
        for alphabet in rng.choice(np.unique(alphabets[keep]), 5, replace=False)
    ]
    return np.isin(labels, chosen)


def _stamps(folder: Path, per_class: int) -> LabelledImages:
    """Cut-out photographs in broad categories: a hard task at full resolution."""
    rng, paths, labels = np.random.default_rng(0), [], []
    for name in _STAMP_CLASSES:
        if not (files := sorted((folder / name).rglob("*.png"))):
            raise SystemExit(
                f"No stamps in {folder / name}. Install Debian's tuxpaint-stamps-default, or "
                "name Tux Paint's stamps folder with --stamps."
            )
        chosen = rng.permutation(len(files))[:per_class]
        paths += [files[i] for i in chosen]
        labels += [name] * len(chosen)
    return LabelledImages("stamps", paths, np.array(labels))


def _photograph_patches(per_class: int) -> LabelledImages:
    """Sharp crops of photographs, each photograph a class: an easy task at full resolution."""
    rng = np.random.default_rng(0)
    photographs = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS]
    photographs += load_sample_images().images
    patches = []
    for photograph in photographs:
        height, width = photograph.shape[:2]
        for _ in range(per_class):
            side = int(min(height, width) * rng.uniform(0.2, 0.45))
            top, left = rng.integers(height - side), rng.integers(width - side)
            patches.append(photograph[top : top + side, left : left + side])
    return LabelledImages("patches", patches, np.repeat(np.arange(len(photographs)), per_class))
