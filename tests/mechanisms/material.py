"""Small real digits, for fits that take seconds."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

THREE = ["left", "down right", "inversion"]


def digits():
    """Two sets of scikit-learn's digits, enlarged to 12 pixels and padded to 20."""
    small = np.random.default_rng(0).permutation(load_digits().images)[:1200]
    large = ndimage.zoom(small / 16, (1, 1.5, 1.5), order=1)
    return np.split(np.pad(np.rint(255 * large).astype(np.uint8), [(0, 0), (4, 4), (4, 4)]), 2)


def error(images, truth):
    return np.sqrt(np.mean((images / 255 - truth / 255) ** 2))
