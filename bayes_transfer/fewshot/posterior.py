"""A fitted task: its draws, and predictions from them in chunks of bounded size."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.inference.deferred import pm

PREDICTIVE_DRAWS = 1000
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Posterior(ABC):
    """``seed`` fixes the weights that were not sampled; ``frequencies`` are the classes' shares."""

    idata: xr.DataTree
    frequencies: np.ndarray
    seed: int

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached: a `pm.Model` survives neither pickling nor a deep copy."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    @abstractmethod
    def model(self) -> pm.Model:
        """The model that ``idata`` was drawn from."""

    @property
    @abstractmethod
    def draws(self) -> int:
        """The number of draws that predictions use."""

    @abstractmethod
    def logits(self, X: np.ndarray) -> np.ndarray:
        """float32 (row, outcome, draw), for outcomes that are equally common."""

    @abstractmethod
    def replicate_labels(self, rng: np.random.Generator) -> xr.Dataset:
        """The model's own labels, simulated again under every draw."""

    def per_class(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """From (row, outcome, any) to (row, class, any). Usually each outcome is one class."""
        return probabilities

    def held_out_probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """The labelled rows that the fit held out in turn, and their probabilities then."""
        return np.zeros(0, int), np.zeros((0, self.classes))

    @property
    def classes(self) -> int:
        return len(self.frequencies)

    @property
    def method(self) -> str:
        return self.idata["posterior"].attrs["inference"]

    def probabilities(self, X: np.ndarray) -> np.ndarray:
        """(sample, class): the posterior predictive, equation (4.7) of the thesis."""
        mean = np.empty((len(X), self.classes))
        for rows, draws in self.probability_draws(X):
            mean[rows] = self.per_class(X[rows], _mean(draws)[..., None])[..., 0]
        return mean

    def interval(self, X: np.ndarray, prob: float) -> np.ndarray:
        """(3, sample, class): the mean, and the ends of the equal-tailed interval."""
        result = np.empty((3, len(X), self.classes))
        tail = int((1 - prob) / 2 * self.draws)
        for rows, draws in self.probability_draws(X):
            mean = _mean(draws)
            draws.sort()
            # A very skewed posterior can have its mean beyond a quantile.
            ends = np.minimum(draws[..., tail], mean), np.maximum(draws[..., -1 - tail], mean)
            parts = self.per_class(X[rows], np.stack([mean, *ends], axis=-1))
            result[:, rows] = np.moveaxis(parts, -1, 0)
        return result

    def probability_draws(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Chunks of rows, each with its draws of the probabilities (row, outcome, draw)."""
        offsets = np.log(self.frequencies / self.frequencies.max()).astype("f4")[:, None]
        for rows in chunks(len(X), max(X.shape[1], self.draws * len(offsets), self.classes)):
            logits = self.logits(X[rows])
            logits += offsets
            yield rows, softmax(logits)

    def simulate_labels(self, table: FeatureTable, rng: np.random.Generator) -> xr.Dataset:
        """Class positions drawn for new rows."""
        labels = np.empty((self.draws, len(table)), np.int16)
        for rows in chunks(len(table), self.draws * self.classes):
            X = table.values[rows]
            for part, draws in self.probability_draws(X):
                labels[:, rows][:, part] = choose(self.per_class(X[part], draws), rng).T
        return label_draws(labels[None], table.samples)


def label_draws(positions: np.ndarray, examples: np.ndarray) -> xr.Dataset:
    chains, draws, _ = positions.shape
    coords = {"chain": np.arange(chains), "draw": np.arange(draws), "example": examples}
    return xr.Dataset({"label": (tuple(coords), positions)}, coords)


def chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS // width, 16)
    return (slice(start, start + step) for start in range(0, rows, step))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over axis 1, in place. The floor keeps every probability above zero in float32."""
    logits -= logits.max(axis=1, keepdims=True)
    np.exp(np.maximum(logits, -70, out=logits), out=logits)
    logits /= logits.sum(axis=1, keepdims=True)
    return logits


def choose(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A position along axis 1 for each place on the other two axes."""
    uniform = rng.random(probabilities[:, :1].shape)
    return (probabilities[:, :-1].cumsum(axis=1) < uniform).sum(axis=1)


def _mean(draws: np.ndarray) -> np.ndarray:
    mean = draws.mean(axis=2).astype(float)
    return mean / mean.sum(axis=1, keepdims=True)
