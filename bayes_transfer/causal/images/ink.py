"""A simulated clip of ink in water: a process that cannot run backwards (thesis, Figure 5.3)."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from bayes_transfer.data import validation
from bayes_transfer.runtime.types import Seed

_STEPS_PER_FRAME = 4
_DROPS = 12
# Of red, green and blue light, by a unit of ink.
_ABSORPTION = np.array([1.6, 1.3, 0.6])


def simulate_ink(
    n_frames: int = 8, size: int = 160, *, stirring: float = 0.01, random_state: Seed = None
) -> np.ndarray:
    """Frames of drops that spread in water, in the order of time, as uint8 (frame, y, x, colour).

    The concentration diffuses, and is carried by a steady, incompressible flow whose typical speed
    is ``stirring`` widths of the picture per frame. The amount of ink stays the same: what leaves
    at one edge comes in at the other. Light passes through it by the Beer-Lambert law.

    Examples
    --------
    >>> order_frames(simulate_ink(random_state=0)[::-1]).order  # doctest: +SKIP
    """
    n_frames = validation.positive_integer("n_frames", n_frames, least=2)
    size = validation.positive_integer("size", size, least=32)
    stirring = validation.within("stirring", stirring, 0, 0.1)
    rng = validation.random_generator(random_state)
    grid, ink = np.indices((size, size)), np.zeros((size, size))
    for centre in rng.uniform(0.1, 0.9, (_DROPS, 2, 1, 1)):
        distance = np.hypot(*(grid / size - centre)) / rng.uniform(0.02, 0.06)
        ink += rng.uniform(1, 3) * np.exp(-(distance**4))
    origins = grid - _flow(size, rng) * stirring * size / _STEPS_PER_FRAME
    frames = []
    for _ in range(n_frames):
        frames.append(np.round(255 * np.exp(-ink[..., None] * _ABSORPTION)).astype(np.uint8))
        for _ in range(_STEPS_PER_FRAME):
            carried = ndimage.map_coordinates(ink, origins, order=1, mode="grid-wrap")
            ink = ndimage.gaussian_filter(carried, 0.008 * size, mode="wrap")
    return np.array(frames)


def _flow(size: int, rng: np.random.Generator) -> np.ndarray:
    """The curl of a smooth random stream function, with a root mean square speed of one."""
    stream = ndimage.gaussian_filter(rng.normal(size=(size, size)), size / 10, mode="wrap")
    down, across = (np.roll(stream, -1, axis) - np.roll(stream, 1, axis) for axis in (0, 1))
    return np.array([across, -down]) / np.sqrt(np.mean(down**2 + across**2))
