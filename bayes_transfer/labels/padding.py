"""Standard sizes for a model's data, so that one more row or class seldom needs a compilation."""

import numpy as np


def standard_size(size: int) -> int:
    """The next of a series that grows by about a quarter. It avoids round numbers, since users
    start from those and then add a few."""
    standard = 7
    while standard < size:
        standard = {7: 14, 14: 23, 23: 37}.get(standard) or int(standard * 1.25) + 11
    return standard


def pad(values: np.ndarray, *sizes: int, fill: float = 0) -> np.ndarray:
    """Extend the leading axes of ``values`` to these ``sizes``."""
    padded = np.full(sizes + values.shape[len(sizes) :], fill, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded
