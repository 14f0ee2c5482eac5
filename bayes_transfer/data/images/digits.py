"""Real images that need no download: the handwritten digits that scikit-learn ships."""

import numpy as np
from sklearn.datasets import load_digits


def digit_images(*, for_priors: bool) -> tuple[np.ndarray, np.ndarray]:
    """Scans of 8 x 8 pixels, dark on white, and their digits (Alpaydin and Kaynak, 1998).

    Twenty of each digit went into the shipped priors: ``for_priors`` picks those, or the rest.
    """
    digits, rng = load_digits(), np.random.default_rng(0)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(digits.target == d))[:20] for d in range(10)]
    )
    if not for_priors:
        rows = np.setdiff1d(np.arange(len(digits.target)), rows)
    return np.rint(255 - digits.images[rows] * 255 / 16).astype(np.uint8), digits.target[rows]
