"""What a camera or a photographer can do to a picture, drawn at random.

Each function takes a generator and returns one effect: a map of H x W x 3 floats from 0 to 1.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from bayes_transfer.data.images.decoding import ImageSource, decode

type Effect = Callable[[np.ndarray], np.ndarray]


def cast(rng: np.random.Generator) -> Effect:
    """A colour that is mixed in, filtered for or added."""
    colour, strength = _colour(rng), rng.uniform(0.15, 0.6)
    while np.ptp(colour) < 0.3:
        colour = _colour(rng)
    offset = 0.8 * strength * (colour - rng.choice([0, colour.mean()]))
    ways: list[Effect] = [
        lambda x: (1 - strength) * x + strength * colour,
        lambda x: x * (1 - 1.6 * strength * (1 - colour)),
        lambda x: x + offset,
    ]
    return ways[rng.integers(len(ways))]


def frame(rng: np.random.Generator) -> Effect:
    """A border on all sides, or bars on two."""
    colour, width = _colour(rng), rng.uniform(0.04, 0.18)
    shape = rng.choice(["all", "rows", "columns"], p=[0.8, 0.1, 0.1])

    def effect(x: np.ndarray) -> np.ndarray:
        edge = np.abs(_axis(x)) > 1 - 2 * width
        covered = (edge[:, None] & (shape != "columns")) | (edge & (shape != "rows"))
        return np.where(covered[..., None], colour, x)

    return effect


def exposure(rng: np.random.Generator) -> Effect:
    """Other saturation, contrast and gamma."""
    saturation, contrast, gamma = rng.uniform(0, 1.6), rng.uniform(0.4, 1.4), rng.lognormal(0, 0.5)

    def effect(x: np.ndarray) -> np.ndarray:
        grey = x.mean(axis=-1, keepdims=True)
        return np.clip(0.5 + contrast * (grey + saturation * (x - grey) - 0.5), 0, 1) ** gamma

    return effect


def optics(rng: np.random.Generator) -> Effect:
    """Blur, noise or a vignette."""
    amount = rng.uniform(0.3, 1)
    ways: list[Effect] = [
        lambda x: ndimage.gaussian_filter(x, 0.03 * amount * len(x), axes=(0, 1)),
        lambda x: x + rng.normal(0, 0.12 * amount, x.shape),
        lambda x: x * (1 - amount * np.add.outer(_axis(x) ** 2, _axis(x) ** 2))[..., None],
    ]
    return ways[rng.integers(len(ways))]


def mark(rng: np.random.Generator) -> Effect:
    """A coloured patch in a corner."""
    colour, sides, corner = _colour(rng), rng.uniform(0.2, 0.7, 2), rng.choice([-1, 1], 2)

    def effect(x: np.ndarray) -> np.ndarray:
        rows, columns = corner[:, None] * _axis(x) > 1 - sides[:, None]
        return np.where(np.outer(rows, columns)[..., None], colour, x)

    return effect


def oddity(rng: np.random.Generator) -> Effect:
    """An effect that the cues are not fitted on: lines, few tones or a negative."""
    colour, period, tones = _colour(rng), rng.integers(4, 12), rng.integers(2, 5)
    ways: list[Effect] = [
        lambda x: np.where((np.arange(len(x)) % period == 0)[:, None], colour, x),
        lambda x: np.round(tones * x) / tones,
        lambda x: 1 - x,
    ]
    return ways[rng.integers(len(ways))]


def apply(effect: Effect | None, image: ImageSource, side: int) -> np.ndarray:
    """The image as a square of uint8, with the effect applied at that size."""
    pixels = np.asarray(ImageOps.fit(decode(image), (side, side), Image.Resampling.BICUBIC))
    if effect is None:
        return pixels
    return np.rint(255 * np.clip(effect(pixels / 255), 0, 1)).astype(np.uint8)


def _colour(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 2, 3).astype(float) if rng.random() < 0.5 else rng.random(3)


def _axis(x: np.ndarray) -> np.ndarray:
    return np.linspace(-1, 1, len(x))
