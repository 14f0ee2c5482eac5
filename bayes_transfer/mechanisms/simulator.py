"""The thesis's ten mechanisms (section 3.4.2), and a way to apply any others."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from bayes_transfer.data import validation
from bayes_transfer.mechanisms.pixels import read_pixels
from bayes_transfer.runtime.types import ImagesLike, Seed

type Mechanism = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _shift(down: int, right: int, images: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return ndimage.shift(images, (0, 4 * down, 4 * right, 0)[: images.ndim], order=0)


MECHANISMS: Mapping[str, Mechanism] = MappingProxyType(
    {
        "up": partial(_shift, -1, 0),
        "up right": partial(_shift, -1, 1),
        "right": partial(_shift, 0, 1),
        "down right": partial(_shift, 1, 1),
        "down": partial(_shift, 1, 0),
        "down left": partial(_shift, 1, -1),
        "left": partial(_shift, 0, -1),
        "up left": partial(_shift, -1, -1),
        "inversion": lambda images, _: 1 - images,
        "noise": lambda images, rng: images + 0.5 * rng.standard_normal(images.shape, np.float32),
    }
)


class Distorted(NamedTuple):
    """uint8 images in the order given, and the name of the mechanism that each went through."""

    images: np.ndarray
    mechanism: np.ndarray


def distort(
    images: ImagesLike,
    mechanisms: str | Iterable[str] | Mapping[str, Mechanism] = MECHANISMS,
    *,
    random_state: Seed = None,
) -> Distorted:
    """Put each image through one mechanism, chosen at random so that all are used equally.

    Parameters
    ----------
    images
        A folder, a list of paths or a uint8 array, all of one size.
    mechanisms
        Names from `MECHANISMS`: shifts by four pixels in eight directions, ``"inversion"``, and
        ``"noise"`` (Gaussian, of variance 0.25). Or your own by name, each a function of a batch
        of images on the scale 0 to 1 and a NumPy generator. Results are clipped to that scale.
    """
    if not isinstance(mechanisms, Mapping):
        names = [mechanisms] if isinstance(mechanisms, str) else list(mechanisms)
        for name in names:
            validation.one_of("A mechanism", name, MECHANISMS)
        mechanisms = {name: MECHANISMS[name] for name in names}
    if not mechanisms:
        raise ValueError("No mechanisms were given. Name at least one, or leave them out.")
    pixels, rng = read_pixels(images), validation.random_generator(random_state)
    chosen = rng.permutation(len(pixels)) % len(mechanisms)
    result = np.empty_like(pixels)
    for index, (name, mechanism) in enumerate(list(mechanisms.items())[: len(pixels)]):
        before = pixels[chosen == index] / np.float32(255)
        after = np.asarray(mechanism(before, rng))
        if after.shape != before.shape or np.isnan(after).any():
            raise ValueError(
                f"The mechanism {name!r} must return an array of the shape it was given, "
                f"{before.shape}, without NaN; it returned one of shape {after.shape}."
            )
        result[chosen == index] = np.rint(255 * after.clip(0, 1))
    return Distorted(result, np.array(list(mechanisms))[chosen])
