"""How a picture of any shape becomes the fixed-size input of a network."""

import io
from itertools import pairwise
from typing import TypedDict

import numpy as np
from PIL import Image

from bayes_transfer.data.images import decoding

FRAMINGS = ("whole", "crop")
# A picture that would be squeezed by more than this is cut into tiles. A 3:2 photo stays whole.
_MOST_SQUEEZE = 1.55
_MAX_TILES = 8
_THUMBNAIL = 160


class Preprocessing(TypedDict):
    """How a network wants its input, under timm's names."""

    input_size: tuple[int, int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str


def views(image: Image.Image, framing: str, settings: Preprocessing) -> np.ndarray:
    """What the network sees of a picture, as uint8 (view, height, width, channel).

    ``"whole"`` squeezes the frame to the input's shape, in several tiles if it is long. ``"crop"``
    is the centre crop with which the network was published.
    """
    channels, height, width = settings["input_size"]
    image = image.convert("L") if channels == 1 else image
    resample = Image.Resampling[settings["interpolation"].upper()]
    if framing == "crop":
        return _centre_crop(image, settings)[None]
    parts = [image.resize((width, height), resample, box) for box in _tiles(image, width / height)]
    return np.array(parts).reshape(-1, height, width, channels)


def thumbnail(source: decoding.ImageSource, framing: str) -> bytes:
    """A small JPEG of the part of a picture that the network saw, with none of its metadata."""
    image = decoding.decode(source, least_side=_THUMBNAIL)
    small = _trimmed(image, 1) if framing == "crop" else image.copy()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL))
    small.info = {}
    small.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _tiles(image: Image.Image, shape: float) -> list[tuple[float, float, float, float]]:
    ratio = image.width / image.height / shape
    count = min(int(np.ceil(max(ratio, 1 / ratio) / _MOST_SQUEEZE)), _MAX_TILES)
    edges = pairwise(np.linspace(0, image.width if ratio > 1 else image.height, count + 1))
    return [(a, 0, b, image.height) if ratio > 1 else (0, a, image.width, b) for a, b in edges]


def _centre_crop(image: Image.Image, settings: Preprocessing) -> np.ndarray:
    import timm

    if settings["crop_mode"] == "center":  # Trimming a long strip first saves only memory.
        image = _trimmed(image, 16)
    cropped = timm.data.create_transform(**settings, use_prefetcher=True)(image)
    return np.asarray(cropped).transpose(1, 2, 0).copy()


def _trimmed(image: Image.Image, ratio: int) -> Image.Image:
    """The middle of a picture, at most ``ratio`` times as long as it is wide."""
    left, top = (max(side - ratio * min(image.size), 0) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))
