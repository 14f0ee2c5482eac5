"""Marginalised denoising autoencoders (Chen et al., 2012; thesis, 3.1.3.2)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayes_transfer.data.samples import standardise
from bayes_transfer.data.validation import one_of, positive_integer, probability
from bayes_transfer.invariance.classical.base import COLLINEAR, Line, TableRegressor, fit_line

_ACTIVATIONS: dict[str, Any] = {"tanh": np.tanh, "linear": np.asarray}


class MSDARegressor(TableRegressor):
    """Least squares on features that reconstruct the predictors when some are blanked out.

    Parameters
    ----------
    corruption
        The chance that each standardised predictor is blanked.
    layers
        How many reconstructions are stacked. The regression sees the last.
    activation
        ``"tanh"``, or ``"linear"`` as in the thesis's Table 3.2. A linear layer is invertible, so
        it predicts exactly as `PooledRegressor` does.
    """

    def __init__(
        self, *, corruption: float = 0.5, layers: int = 1, activation: str = "tanh"
    ) -> None:
        self.corruption = corruption
        self.layers = layers
        self.activation = activation

    def fit(self, X: Any, y: Any, environment: Any = None, unlabelled: Any = None) -> Self:
        """The features are learnt from ``X`` and ``unlabelled``; ``environment`` is ignored."""
        corruption = probability("corruption", self.corruption)
        activation = one_of("activation", self.activation, _ACTIVATIONS)
        X, y = self._read(X, y)
        rows = X if unlabelled is None else np.concatenate([X, self._read_new(unlabelled)])
        hidden, centre, scale = standardise(rows)
        maps = []
        for _ in range(positive_integer("layers", self.layers)):
            maps.append(denoising_map(hidden, corruption))
            hidden = _layer(hidden, maps[-1], activation)
        self._keep(_Stack(centre, scale, maps, activation, fit_line(hidden[: len(X)], y)))
        return self


def denoising_map(X: np.ndarray, corruption: float) -> np.ndarray:
    """The ``W`` that minimises ``E |X - [blanked X, 1] W|²`` over all ways of blanking."""
    padded = np.c_[X, np.ones(len(X))]
    scatter, kept = padded.T @ padded, np.append(np.full(X.shape[1], 1 - corruption), 1)
    corrupted = scatter * np.outer(kept, kept)
    np.fill_diagonal(corrupted, scatter.diagonal() * kept)
    return np.linalg.lstsq(corrupted, kept[:, None] * scatter[:, :-1], rcond=COLLINEAR)[0]


def _layer(hidden: np.ndarray, weights: np.ndarray, activation: str) -> np.ndarray:
    return _ACTIVATIONS[activation](hidden @ weights[:-1] + weights[-1])


@dataclass(frozen=True)
class _Stack:
    centre: np.ndarray
    scale: np.ndarray
    maps: list[np.ndarray]
    activation: str
    line: Line

    def predict(self, X: np.ndarray) -> np.ndarray:
        hidden = (X - self.centre) / self.scale
        for weights in self.maps:
            hidden = _layer(hidden, weights, self.activation)
        return self.line.predict(hidden)
