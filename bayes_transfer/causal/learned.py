"""The classifiers of scatter plots, RCC and NCC, and the shipped weights of every method."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bayes_transfer import storage
from bayes_transfer.runtime.files import MODELS

FILE = MODELS / "cause-effect" / "weights.nc"
KIND = "CauseEffectWeights"
# A pair is judged in eight views: these four reflections of it, and then of the swapped pair.
_REFLECTIONS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], "f4")[..., None]

type Layers = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    """What ``python -m models.cause_effect`` fits. A layer's last row is its bias.

    Attributes
    ----------
    calibration : by method, the logistic regression from its scores to the odds of a direction;
        under ``"common cause"``, the slope and intercept for `confounding_score`
    frequencies, rcc : of `mean_embedding`, and the network that classifies it
    confounding : the network that tells a common cause from either direction, by that embedding
    ncc_rows, ncc : the network that embeds each row, and the one that classifies their mean
    """

    calibration: dict[str, np.ndarray]
    frequencies: np.ndarray
    rcc: dict[str, np.ndarray]
    confounding: dict[str, np.ndarray]
    ncc_rows: dict[str, np.ndarray]
    ncc: dict[str, np.ndarray]

    def rcc_score(self, pair: np.ndarray) -> float:
        """The randomised causation coefficient (Lopez-Paz et al., 2015), as a logit."""
        return _contrast(_forward(self.rcc, self._embedded_views(pair)))

    def confounding_score(self, pair: np.ndarray) -> float:
        """RCC's third class (thesis, 2.2.2), as a logit that is the same both ways round."""
        return float(_forward(self.confounding, self._embedded_views(pair)).mean())

    def ncc_score(self, pair: np.ndarray) -> float:
        """The neural causation coefficient (Lopez-Paz et al., 2017), as a logit."""
        views = np.concatenate([_REFLECTIONS * way.astype("f4") for way in (pair, pair[::-1])])
        embeddings = [self._ncc_embedding(view) for view in views.mT]
        return _contrast(_forward(self.ncc, np.array(embeddings)))

    def _ncc_embedding(self, rows: np.ndarray) -> np.ndarray:
        """The first layer is a sine, which is bounded, so no outlier can dominate the mean."""
        waves = np.sin(_affine(self.ncc_rows["0"], rows))
        return np.maximum(_affine(self.ncc_rows["1"], waves), 0).mean(axis=0)

    def _embedded_views(self, pair: np.ndarray) -> np.ndarray:
        """Each view's embedding. Reflecting a variable only changes the sign of its sines."""
        embedding = mean_embedding(pair[0], pair[1], self.frequencies)
        sines = np.arange(len(embedding)) > len(self.frequencies)
        signs = np.where(sines, _REFLECTIONS, 1)
        flips = signs[:, 0, :, None] * signs[:, 1, None]
        return np.concatenate([flips * embedding, flips * embedding.T]).reshape(8, -1)


@cache
def shipped() -> Weights:
    return storage.unpack(Weights, storage.read(FILE, [KIND]).groups["weights"])


def draw_frequencies(rng: np.random.Generator) -> np.ndarray:
    """Three draws from the spectrum of each of three Gaussian kernels, for standardised values."""
    scales = np.tile([0.7, 1.5, 3.0], 3)
    return np.abs(rng.normal(size=len(scales))) * scales


def mean_embedding(x: np.ndarray, y: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The random-feature mean embedding of a sample under a product of two Gaussian kernels.

    Its first column and row embed the two marginals, and its transpose is that of ``(y, x)``.
    """
    return _features(x, frequencies) @ _features(y, frequencies).T / len(x)


def _features(values: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    angles = np.outer(frequencies.astype("f4"), values.astype("f4"))
    return np.vstack([np.ones_like(angles[0]), np.cos(angles), np.sin(angles)])


def _contrast(logits: np.ndarray) -> float:
    """The logit for a direction: half the difference between the views and their swaps."""
    return float(logits[:4].mean() - logits[4:].mean()) / 2


def _forward(layers: Layers, values: np.ndarray) -> np.ndarray:
    for depth in range(len(layers)):
        values = _affine(layers[str(depth)], np.maximum(values, 0) if depth else values)
    return values


def _affine(layer: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values @ layer[:-1] + layer[-1]
