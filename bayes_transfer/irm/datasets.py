"""Tasks with a known shortcut: Colored MNIST, the slides' minimal example, linear unit tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayes_transfer.data.validation import positive_integer, random_generator
from bayes_transfer.runtime.types import Seed

_HALF = 5  # The unit tests have this many invariant columns, and as many spurious ones.


@dataclass(frozen=True, repr=False)
class ShortcutTask:
    """Training data in which a shortcut works, and test data in which it fails.

    ``X_oracle`` and ``X_test_oracle`` are the same samples with the shortcut made useless.
    """

    X: np.ndarray
    y: np.ndarray
    environment: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    X_oracle: np.ndarray
    X_test_oracle: np.ndarray

    def __repr__(self) -> str:
        return (
            f"ShortcutTask(X of shape {self.X.shape} from {len(np.unique(self.environment))} "
            f"environments, {len(self.X_test)} test samples)"
        )


def colored_mnist(
    images: ArrayLike,
    digits: ArrayLike,
    *,
    flips: Sequence[float] = (0.1, 0.2),
    test_flip: float = 0.9,
    label_noise: float = 0.25,
    random_state: Seed = None,
) -> ShortcutTask:
    """Digits whose colour predicts the label better than their shape, but not stably.

    The label says if the digit is 5 or more, and is wrong with probability ``label_noise``. Label 0
    is red and label 1 green, except with the probability in ``flips`` of the image's environment.

    Parameters
    ----------
    images, digits
        uint8 (image, height, width), light on dark, and 0 to 9 for each. A sixth goes to the test
        set, so MNIST's 60,000 give 25,000 to each environment. Sides of 28 are halved to 14.

    Returns
    -------
    ShortcutTask
        Of uint8 RGB images; the oracle's are grey.
    """
    images, digits, rng = np.asarray(images), np.asarray(digits), random_generator(random_state)
    if images.ndim != 3 or images.dtype != np.uint8:
        raise ValueError(
            f"images must be a uint8 array of shape N x H x W; got {images.dtype} of shape "
            f"{images.shape}. Reshape flat rows with images.reshape(-1, 28, 28)."
        )
    if digits.shape != images.shape[:1] or not np.isin(digits, range(10)).all():
        raise ValueError(f"digits must hold an integer from 0 to 9 for all {len(images):,} images.")
    rates = np.array([*flips, test_flip, label_noise], float)
    if len(flips) < 2 or not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError(
            "flips (two or more), test_flip and label_noise must be probabilities from 0 to 1; "
            f"got {flips!r}, {test_flip!r} and {label_noise!r}."
        )
    order, cut = rng.permutation(len(images)), len(images) - len(images) // 6
    grey = images[order, ::2, ::2] if images.shape[1:] == (28, 28) else images[order]
    place = np.where(np.arange(len(grey)) < cut, np.arange(len(grey)) % len(flips), len(flips))
    y = (digits[order] >= 5) ^ (rng.random(len(grey)) < label_noise)
    green = y ^ (rng.random(len(grey)) < rates[place])
    X = grey[..., None] * np.eye(3, dtype=np.uint8)[green.astype(int), None, None]
    y = y.astype(int)
    return ShortcutTask(X[:cut], y[:cut], place[:cut], X[cut:], y[cut:], grey[:cut], grey[cut:])


def minimal_example(n_rows: int = 10_000, *, random_state: Seed = None) -> ShortcutTask:
    """The slides' example, with ``n_rows`` at each of ``e = 1`` and ``e = 0.5``::

        x0 = e * noise,   y = x0 + e * noise,   x1 = y + noise

    The invariant coefficients are (1, 0). In the test rows, ``x1`` is shuffled.
    """
    rng = random_generator(random_state)

    def draw(e: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cause, noise = (1.0, 0.5)[e] * rng.normal(size=(2, n))
        return cause[:, None], (cause + noise + rng.normal(size=n))[:, None], cause + noise

    return _task(draw, 2, n_rows, np.eye(2), rng)


def linear_unit_test(
    example: int, n_rows: int = 10_000, *, scrambled: bool = False, random_state: Seed = None
) -> ShortcutTask:
    """A problem of Aubin et al. (2021), with ``n_rows`` in each of three environments.

    The first five columns are invariant and the last five spurious; ``scrambled`` rotates all ten
    at random. In the test rows and the oracle's, the spurious columns are shuffled.

    1. Regression from causes and effects, with noise that differs by environment.
    2. Cows and camels: a faint, sure feature beside a loud background that is usually right.
    3. A small invariant margin beside a large one whose direction differs by environment.
    """
    if example not in (1, 2, 3):
        raise ValueError(f"example must be 1, 2 or 3; got {example!r}.")
    rng = random_generator(random_state)
    to_target, to_effects = rng.normal(size=(2, _HALF, _HALF)) / _HALF
    margins = rng.normal(size=(3, _HALF))
    rotation = np.linalg.qr(rng.normal(size=(2 * _HALF, 2 * _HALF)))[0]

    def draw(e: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first, second, third = rng.normal(size=(3, n, _HALF))
        if example == 1:
            sd = (0.1, 1.5, 2.0)[e]
            hidden = sd * (first @ to_target + second)
            return sd * first, hidden @ to_effects + third, hidden.sum(axis=1)
        if example == 2:
            cow = np.where(rng.random((n, 1)) < (0.3, 0.5, 0.7)[e], 1, -1)
            grass = np.where(rng.random((n, 1)) < (0.95, 0.97, 0.99)[e], cow, -cow)
            animal = 0.01 * (cow + first / 10**0.5)
            return animal, grass + second / 10**0.5, (animal.sum(axis=1) > 0).astype(int)
        y = rng.permutation(n) % 2
        side = 1 - 2 * y[:, None]
        return 0.1 * (side + first), side * margins[e] + 0.1 * second, y

    return _task(draw, 3, n_rows, rotation if scrambled else np.eye(2 * _HALF), rng)


def _task(
    draw: Callable[[int, int], tuple[np.ndarray, np.ndarray, np.ndarray]],
    environments: int,
    n_rows: int,
    rotation: np.ndarray,
    rng: np.random.Generator,
) -> ShortcutTask:
    """``draw`` gives an environment's invariant columns, its spurious ones and its target."""
    n_rows = positive_integer("n_rows", n_rows, least=2)

    def rows() -> list[np.ndarray]:
        parts = []
        for stable, spurious, y in (draw(e, n_rows) for e in range(environments)):
            X, shuffled = np.c_[stable, spurious], np.c_[stable, rng.permutation(spurious)]
            parts.append((X @ rotation, shuffled @ rotation, y))
        return [np.concatenate(part) for part in zip(*parts, strict=True)]

    (X, X_oracle, y), (_, X_test, y_test) = rows(), rows()
    environment = np.repeat(np.arange(environments), n_rows)
    return ShortcutTask(X, y, environment, X_test, y_test, X_oracle, X_test)
