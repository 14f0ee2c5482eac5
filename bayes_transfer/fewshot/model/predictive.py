"""Posterior draws of the class probabilities of new rows, and every summary of those draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_transfer.fewshot.model.builder import Rows
from bayes_transfer.fewshot.model.posing import OldClasses
from bayes_transfer.inference import forward
from bayes_transfer.inference.compiling.sizes import blas_threads_for
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.labels.categorical import BLOCK, choose, softmax
from bayes_transfer.runtime.workers import threads

# Rows are taken in chunks whose draws hold about this many numbers, which bounds the memory.
_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class Head:
    """The draws of `softmax_model` as float32 weights, with which NumPy computes probabilities.

    Attributes
    ----------
    temperature : (draw,), or None if the model has none
    weights : (draw, class, column), for the columns of ``design`` and then of ``unseen_design``
    share : (draw, class), how much of its centre a class's description gives, if it has one
    """

    draws: int
    temperature: np.ndarray | None
    weights: np.ndarray | None
    share: np.ndarray | None

    @classmethod
    def of(cls, posterior: xr.Dataset, loadings: np.ndarray | None) -> Head:
        def flat(name: str) -> np.ndarray | None:
            values = posterior[name].to_numpy() if name in posterior else None
            return None if values is None else values.reshape(-1, *values.shape[2:]).astype("f4")

        weights = flat("deviation")
        if loadings is not None:
            both = np.concatenate([weights, flat("unseen")], axis=1)
            weights = loadings.astype("f4") @ both.mT
        draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        return cls(draws, flat("temperature"), weights, flat("description_share"))

    def __call__(self, data: Rows) -> np.ndarray:
        """The probabilities (draw, outcome, row) of the rows in the model's ``data``."""
        given = {name: np.ascontiguousarray(x.T, np.float32) for name, x in data.items()}
        (classes, rows), rivals = given["offsets"].shape, given.get("rivals")
        result = np.zeros(
            (self.draws, classes + (0 if rivals is None else len(rivals)), rows), "f4"
        )
        if self.weights is not None:
            design = np.concatenate([given[k] for k in ("design", "unseen_design") if k in given])
            flat = self.weights.reshape(-1, len(design))
            if rivals is None:
                np.matmul(flat, design, out=result.reshape(len(flat), rows))
            else:
                result[:, :classes] = (flat @ design).reshape(self.draws, classes, rows)
        step = max(BLOCK // max(result[0].size, 1), 1)
        for start in range(0, self.draws, step):
            logits = result[start : start + step]
            logits[:, :classes] += given["offsets"]
            if self.temperature is not None:
                temperature = self.temperature[start : start + step, None, None]
                logits[:, :classes] += temperature * given["scores"]
                if self.share is not None:
                    share = self.share[start : start + step, :, None]
                    logits += temperature * share * given["described"]
            if rivals is not None:
                logits[:, classes:] = rivals
            softmax(logits)
        return result


class ModelHead:
    """A `Head` for a model that the user has changed: it evaluates the density of ``label``."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, outcomes: int, seed: int) -> None:
        self._model, self._posterior, self._seed = model, posterior, seed
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        label = model["label"]
        values = pt.arange(outcomes)[:, None] + pt.zeros(label.shape, "int64")
        with model:
            pm.Deterministic("each_outcome", pt.exp(pm.logp(label, values, warn_rvs=False)))

    def __call__(self, data: Rows) -> np.ndarray:
        drawn = forward.evaluate(self._model, self._posterior, ["each_outcome"], data, self._seed)
        probabilities = drawn["each_outcome"].astype("f4")
        if not np.allclose(probabilities.sum(axis=1), 1, atol=1e-3):
            raise ValueError(
                "Under model=, `label` must be a distribution over the classes' positions, but its "
                "probabilities do not sum to one. Use pm.Categorical, or a mixture of them."
            )
        return probabilities


@dataclass(frozen=True)
class Predictive:
    """The posterior predictive of any rows of features ``X``.

    Attributes
    ----------
    inputs : maps features to the model's data for them
    labelled : the model's data for the labelled rows, which show what else it needs
    log_frequencies : what the classes' shares among the rows add to the logits
    """

    head: Head | ModelHead
    inputs: Callable[[np.ndarray], Rows]
    labelled: Rows
    log_frequencies: np.ndarray
    old: OldClasses | None = None

    @property
    def classes(self) -> int:
        return len(self.log_frequencies) + (len(self.old.weights) if self.old else 0)

    def data(self, X: np.ndarray) -> Rows:
        """New rows belong to no environment and have full weight. Their labels are placeholders."""
        given = self.inputs(X)
        data = {
            name: given.get(name, np.full((len(X), *x.shape[1:]), name == "weight", x.dtype))
            for name, x in self.labelled.items()
        }
        return data | {"offsets": data["offsets"] + self.log_frequencies}

    def mean(self, X: np.ndarray) -> np.ndarray:
        """The mean probabilities (sample, class): equation (4.7) of the thesis."""
        return self._summarised(X, lambda draws: _mean(draws)[None], 1, float)[0]

    def interval(self, X: np.ndarray, prob: float) -> np.ndarray:
        """The mean and the ends of the equal-tailed interval, as (3, sample, class).

        The ends are order statistics, since sorting float32 is much quicker than ``np.quantile``.
        """
        tail = int((1 - prob) / 2 * self.head.draws)

        def summarise(draws: np.ndarray) -> np.ndarray:
            parts = np.stack([_mean(draws)] * 3)
            for outcome in range(draws.shape[1]):
                ordered = np.ascontiguousarray(draws[:, outcome].T)
                ordered.sort()
                parts[1:, outcome] = ordered[:, tail], ordered[:, -1 - tail]
            # A very skewed posterior can have its mean beyond a quantile.
            parts[1], parts[2] = np.minimum(parts[1], parts[0]), np.maximum(parts[2], parts[0])
            return parts

        return self._summarised(X, summarise, 3, float)

    def draws(self, X: np.ndarray) -> np.ndarray:
        """The probabilities themselves, as float32 (draw, sample, class)."""
        return self._summarised(X, lambda draws: draws, self.head.draws, np.float32)

    def labels(self, X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Simulated classes (draw, sample), as positions."""
        result, seed = np.empty((self.head.draws, len(X)), np.int16), rng.integers(2**63)

        def fill(rows: slice, draws: np.ndarray) -> None:
            uniform = np.random.default_rng([seed, rows.start]).random(draws[:, 0].shape, "f4")
            result[:, rows] = choose(self._per_class(X[rows], draws), uniform)

        self._each_chunk(X, fill)
        return result

    def _summarised(
        self, X: np.ndarray, summarise: Callable[[np.ndarray], np.ndarray], parts: int, dtype: type
    ) -> np.ndarray:
        """(part, sample, class), where ``summarise`` turns each chunk's draws into the parts."""
        result: np.ndarray = np.empty((parts, len(X), self.classes), dtype)

        def fill(rows: slice, draws: np.ndarray) -> None:
            result[:, rows] = self._per_class(X[rows], summarise(draws)).mT

        self._each_chunk(X, fill)
        return result

    def _per_class(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return probabilities if self.old is None else self.old.share_out(X, probabilities)

    def _each_chunk(self, X: np.ndarray, use: Callable[[slice, np.ndarray], None]) -> None:
        step = int(np.clip(_CHUNK_ELEMENTS // (self.head.draws * self.classes), 32, 2048))
        chunks = [slice(start, start + step) for start in range(0, len(X), step)]

        def work(rows: slice) -> None:
            use(rows, self.head(self.data(X[rows])))

        if len(chunks) < 2 or isinstance(self.head, ModelHead):  # A model has one set of data.
            list(map(work, chunks))
            return
        with blas_threads_for(0), threads() as pool:
            list(pool.map(work, chunks))


def _mean(draws: np.ndarray) -> np.ndarray:
    mean = draws.mean(axis=0).astype(float)
    return mean / mean.sum(axis=0)
