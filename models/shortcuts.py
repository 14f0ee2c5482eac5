"""Fit what ``environment=`` brings to a task: ``python -m models.shortcuts cues|odds IMAGES``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
import xarray as xr
from scipy import linalg
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from bayes_transfer import storage
from bayes_transfer.backbones.networks import load_backbone
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.scatter import within
from bayes_transfer.fewshot.model.hyperpriors import shipped_priors
from bayes_transfer.fewshot.shortcuts import evidence, search
from bayes_transfer.runtime.files import MODELS
from models import effects
from models.image_sets import STAMPS, fitting_sets

app = typer.Typer(add_completion=False)
_FAMILIES = [effects.cast, effects.frame] * 5 + [effects.exposure, effects.optics] * 2
_FAMILIES += [effects.mark]
_CUES, _IMAGES_PER_EFFECT = 24, 4

type Embed = Callable[[list[np.ndarray]], np.ndarray]


@app.command("cues")
def build_cues(images: Path, backbone: str = "dinov2-small", stamps: Path = STAMPS) -> None:
    """Write models/BACKBONE/cues.nc."""
    filters = fit_filters(embedder(backbone, backbone), images, stamps, 300)
    cues = xr.Dataset({"filters": (("feature", "cue"), filters.astype("f4"))})
    storage.write(MODELS / backbone / "cues.nc", storage.Saved("ShortcutCues", {}, {"cues": cues}))


@app.command("odds")
def print_odds(images: Path, stamps: Path = STAMPS, episodes: int = 1200) -> None:
    """Print the two logistic regressions of `fewshot.shortcuts.evidence`."""
    embed, rng = embedder(QuickResNet(), "resnet18"), np.random.default_rng(0)
    filters, groups = fit_filters(embed, images, stamps, 300), list(planted(embed, images))
    for name, used in (("odds", filters[:, :0]), ("odds_with_cues", filters)):
        cases = [judged(*episode(groups[i % len(groups)], rng), used) for i in range(episodes)]
        signs, real = (np.concatenate(part) for part in zip(*cases, strict=True))
        fit = LogisticRegression(alpha=3e-5, max_iter=5000).fit(signs[:, 1:], real)
        print(name, "=", np.r_[fit.intercept_, fit.coef_[0]].round(1).tolist())


class QuickResNet(torch.nn.Module):
    """resnet18 on 128 x 128 pixels in bfloat16: the odds need many images, and no precision."""

    def __init__(self) -> None:
        super().__init__()
        self.network = load_backbone("resnet18").network.to(memory_format=torch.channels_last)
        self.pretrained_cfg = {"input_size": (3, 128, 128), "crop_pct": 1.0}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.network(images.contiguous(memory_format=torch.channels_last))


def embedder(backbone: Any, card: str) -> Embed:
    """From pictures to the rows that the hierarchical prior compares."""

    def embed(pictures: list[np.ndarray]) -> np.ndarray:
        features = bt.extract_features(pictures, backbone).to_numpy().astype(float)
        return Embedding.fit(features, shipped_priors(card).nuisance)(features)

    return embed


def fit_filters(embed: Embed, folder: Path, stamps: Path, count: int) -> np.ndarray:
    """The directions in which ``count`` effects move images most, against their natural spread."""
    rng = np.random.default_rng(0)
    sets = [s for s in fitting_sets(folder, stamps) if s.name in ("stamps", "cifar100", "patches")]
    sources: list[Any] = [image for images in sets for image in images.images[::2]]
    sides = [
        32 if images.name == "cifar100" and rng.random() < 0.7 else 160
        for images in sets
        for _ in images.images[::2]
    ]
    plain = embed([effects.apply(None, *pair) for pair in zip(sources, sides, strict=True)])
    chosen = rng.integers(len(sources), size=(count, _IMAGES_PER_EFFECT))
    drawn = [_FAMILIES[i % len(_FAMILIES)](rng) for i in range(count)]
    altered = [
        effects.apply(effect, sources[i], sides[i])
        for effect, rows in zip(drawn, chosen, strict=True)
        for i in rows
    ]
    moves = embed(altered) - plain[chosen.ravel()]

    # Products of two different images' moves leave out what is peculiar to each image.
    sums = moves.reshape(*chosen.shape, -1).sum(axis=1)
    shared = (sums.T @ sums - moves.T @ moves) / (chosen.size * (_IMAGES_PER_EFFECT - 1))
    natural = np.cov(plain.T)
    ratios, filters = linalg.eigh(shared, natural + np.eye(len(shared)) * natural.trace() / 1024)
    filters = filters[:, -_CUES:] * np.sqrt(ratios[-_CUES:] / (1 + ratios[-_CUES:]))
    return filters * np.sqrt(natural.trace() / (filters.T @ natural @ filters).trace())


def planted(embed: Embed, folder: Path) -> Iterator[np.ndarray]:
    """Groups of four classes under eight effects and none: (effect, class, image, feature)."""
    rng, cifar = np.random.default_rng(1), dict(np.load(folder / "cifar100-test.npz"))
    even = cifar["coarse_labels"] % 2 == 0
    mnist = np.load(folder / "mnist-train.npz")
    fine, coarse = ((cifar["images"][even], cifar[k][even]) for k in ("labels", "coarse_labels"))
    for images, labels in (fine, fine, coarse, coarse, (mnist["images"], mnist["labels"])):
        classes = rng.choice(np.unique(labels), 4, replace=False)
        rows = np.ravel([rng.permutation(np.flatnonzero(labels == c))[:100] for c in classes])
        families = [effects.cast] * 4 + [effects.frame] * 2 + [effects.oddity, effects.optics]
        drawn = [None, *(family(rng) for family in families)]
        pictures = [effects.apply(effect, images[i], 32) for effect in drawn for i in rows]
        yield embed(pictures).reshape(len(drawn), len(classes), 100, -1)


def episode(group: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Rows, labels, environments, and (row, trait) the shortcuts that half of the episodes have."""
    classes, shots = rng.choice([2, 2, 2, 3, 4]), rng.choice([10, 15, 25, 35, 50])
    labels = np.repeat(np.arange(classes), 2 * shots)
    environment = np.tile(np.repeat([0, 1], shots), classes)
    image = np.concatenate([rng.permutation(100)[: 2 * shots] for _ in range(classes)])
    levels = classes if rng.random() < 0.7 else 2
    looks = 1 + rng.permutation(len(group) - 1)[:levels]
    looks[0] *= rng.random() < 0.6

    def sometimes_other(values: np.ndarray, kept: Any, count: Any) -> np.ndarray:
        other = values + rng.integers(1, count, len(values))
        return np.where(rng.random(len(values)) < kept, values, other) % count

    kind = rng.choice(["shortcut", "plain", "unrelated"], p=[0.5, 0.35, 0.15])
    rates = rng.uniform(0.88, 1) - np.array([0, rng.uniform(0.08, 0.3)])
    level = sometimes_other(
        labels, rates[environment] if kind == "shortcut" else 1 / levels, levels
    )
    shown = sometimes_other(labels, rng.choice([1, 1, 1, 0.9]), classes)
    rows = group[looks[level] * (kind != "plain"), rng.permutation(4)[shown], image]
    return rows, labels, environment, np.eye(levels)[level] * (kind == "shortcut")


def judged(*task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The signs of an episode's candidates, and whether each is one of its shortcuts."""
    rows, labels, environment, traits, filters = task
    found = search.find_traits(rows, labels, rows @ filters)
    instability = evidence.instability(found.presence, labels, environment)
    guessed, true = (unit_rows(within(v, labels).T) for v in (found.presence, traits))
    real = np.abs(guessed @ true.T).max(axis=1) > 0.6
    return evidence.signs(rows, labels, rows @ filters, found, instability), real


if __name__ == "__main__":
    app()
