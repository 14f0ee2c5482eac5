"""How much of the change between two frames is diffusion, which cannot run backwards."""

from __future__ import annotations

import numpy as np
from PIL import Image
from scipy import ndimage

from bayes_transfer.causal.samples import standardised

_SIDE = 128


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """Small enough to average out a sensor's noise, and standardised to remove any fade."""
    small = np.asarray(Image.fromarray(frame.astype("f4")).reduce(-(-max(frame.shape) // _SIDE)))
    return standardised(small.ravel()).reshape(small.shape)


def diffusion_correlations(thumbnails: np.ndarray) -> np.ndarray:
    """For each step, the correlation between the change and the Laplacian half way through it.

    Under the heat equation the two are proportional, and reversing time flips the sign. Rigid
    motion keeps the squared gradient's total, and so has a correlation of zero in both directions.
    """
    change = np.diff(thumbnails, axis=0)
    laplacian = np.array([*map(ndimage.laplace, thumbnails[:-1] + change / 2)])
    first, second = (standardised(part.reshape(len(part), -1)) for part in (change, laplacian))
    return np.mean(first * second, axis=1)
