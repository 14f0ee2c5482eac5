"""Everything that is said of new rows, as summaries of one set of draws of their probabilities."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from bayes_transfer.fewshot.head import Head, ModelHead, choose
from bayes_transfer.fewshot.inputs import OldClasses
from bayes_transfer.inference.compiling.small_models import blas_threads_for

_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class Predictive:
    """``data_for`` gives the model's data for rows of features. Rows are taken in chunks."""

    head: Head | ModelHead
    data_for: Callable[[np.ndarray], Mapping[str, np.ndarray]]
    classes: int
    old: OldClasses | None = None

    def mean(self, X: np.ndarray) -> np.ndarray:
        """(sample, class): the posterior predictive, equation (4.7) of the thesis."""
        result = np.empty((len(X), self.classes))

        def fill(rows: slice, draws: np.ndarray) -> None:
            result[rows] = self._per_class(X[rows], _mean(draws)[None])[0].T

        self._each_chunk(X, fill)
        return result

    def interval(self, X: np.ndarray, prob: float) -> np.ndarray:
        """(3, sample, class): the mean, and the ends of the equal-tailed interval."""
        result = np.empty((3, len(X), self.classes))
        tail = int((1 - prob) / 2 * self.head.draws)

        def fill(rows: slice, draws: np.ndarray) -> None:
            parts = np.stack([_mean(draws)] * 3)
            for outcome in range(draws.shape[1]):
                ordered = np.ascontiguousarray(draws[:, outcome].T)
                ordered.sort()
                parts[1:, outcome] = ordered[:, tail], ordered[:, -1 - tail]
            # A very skewed posterior can have its mean beyond a quantile.
            parts[1], parts[2] = np.minimum(parts[1], parts[0]), np.maximum(parts[2], parts[0])
            result[:, rows] = self._per_class(X[rows], parts).mT

        self._each_chunk(X, fill)
        return result

    def draws(self, X: np.ndarray) -> np.ndarray:
        """float32 (draw, sample, class)."""
        result = np.empty((self.head.draws, len(X), self.classes), np.float32)

        def fill(rows: slice, draws: np.ndarray) -> None:
            result[:, rows] = self._per_class(X[rows], draws).mT

        self._each_chunk(X, fill)
        return result

    def labels(self, X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(draw, sample): simulated positions among the classes."""
        result, seed = np.empty((self.head.draws, len(X)), np.int16), rng.integers(2**63)

        def fill(rows: slice, draws: np.ndarray) -> None:
            uniform = np.random.default_rng([seed, rows.start]).random(draws[:, 0].shape, "f4")
            result[:, rows] = choose(self._per_class(X[rows], draws), uniform)

        self._each_chunk(X, fill)
        return result

    def _per_class(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return probabilities if self.old is None else self.old.share_out(X, probabilities)

    def _each_chunk(self, X: np.ndarray, use: Callable[[slice, np.ndarray], None]) -> None:
        step = int(np.clip(_CHUNK_ELEMENTS // (self.head.draws * self.classes), 32, 2048))
        chunks = [slice(start, start + step) for start in range(0, len(X), step)]

        def work(rows: slice) -> None:
            use(rows, self.head(self.data_for(X[rows])))

        if len(chunks) < 2 or isinstance(self.head, ModelHead):  # A model has one set of data.
            list(map(work, chunks))
            return
        with blas_threads_for(0), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(work, chunks))


def _mean(draws: np.ndarray) -> np.ndarray:
    mean = draws.mean(axis=0).astype(float)
    return mean / mean.sum(axis=0)
