"""A fitted task: its draws, and predictions from them in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special

from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.fewshot.head import LogitSampler
from bayes_transfer.fewshot.task import Task

_PREDICTIVE_DRAWS = 1000
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Posterior:
    """``seed`` fixes the weights that were not sampled; ``frequencies`` are the classes' shares."""

    task: Task
    idata: xr.DataTree
    frequencies: np.ndarray
    seed: int

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached: a `pm.Model` survives neither pickling nor a deep copy."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def model(self) -> pm.Model:
        coords = {dim: self.idata["constant_data"][dim].to_numpy() for dim in ("class", "example")}
        return self.task.build(**self.task.data, coords=coords)

    @property
    def method(self) -> str:
        return self.idata["posterior"].attrs["inference"]

    @cached_property
    def sampler(self) -> LogitSampler:
        draws = self.idata["posterior"].to_dataset()
        sampler = LogitSampler(self.task.head, draws, _PREDICTIVE_DRAWS, self.seed)
        if self.task.hierarchical and self.method != "nuts":
            # At the joint mode the weights have no noise, so the temperature there is too low for
            # predictions that average over it: by half, with many classes.
            sampler.temperature *= self.task.marginal_temperature() / np.median(sampler.temperature)
        return sampler

    def probabilities(self, X: np.ndarray) -> np.ndarray:
        """(sample, class): the posterior predictive, equation (4.7) of the thesis."""
        mean = np.empty((len(X), len(self.frequencies)))
        for rows, draws in self.probability_draws(X):
            mean[rows] = _mean(draws)
        return mean

    def interval(self, X: np.ndarray, prob: float) -> np.ndarray:
        """(3, sample, class): the mean, and the ends of the equal-tailed interval."""
        result = np.empty((3, len(X), len(self.frequencies)))
        tail = int((1 - prob) / 2 * self.sampler.draws)
        for rows, draws in self.probability_draws(X):
            mean = _mean(draws)
            draws.sort()
            # A very skewed posterior can have its mean beyond a quantile.
            result[:, rows] = (
                mean,
                np.minimum(draws[..., tail], mean),
                np.maximum(draws[..., -1 - tail], mean),
            )
        return result

    def novelty(self, X: np.ndarray) -> np.ndarray:
        scores = np.empty(len(X))
        for rows in _chunks(len(X), X.shape[1]):
            scores[rows] = self.task.novelty_score(X[rows].astype(float))
        return scores

    def probability_draws(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Chunks of rows, each with its draws of the probabilities (row, class, draw)."""
        for rows in _chunks(len(X), max(X.shape[1], self.sampler.draws * len(self.frequencies))):
            yield rows, self._draws(*self.task.rows_and_scores(X[rows].astype(float)))

    def held_out_probabilities(self) -> np.ndarray:
        """(sample, class) for the labelled rows, under the hierarchical prior.

        They come from the held-out scores and the temperature alone: the sampled deviations have
        seen the labels.
        """
        support = self.task.support
        scores = support.scores / self.task.point_softening(support.rows)[:, None]
        temperature = np.median(self.sampler.temperature)
        return special.softmax(temperature * scores + np.log(self.frequencies), axis=1)

    def simulate_labels(self, table: FeatureTable, rng: np.random.Generator) -> xr.Dataset:
        """Class positions drawn for new rows."""
        labels = np.empty((self.sampler.draws, len(table)), np.int16)
        for rows, draws in self.probability_draws(table.values):
            labels[:, rows] = _choose(draws, rng).T
        return _as_labels(labels[None], table.samples)

    def replicate_labels(self, rng: np.random.Generator) -> xr.Dataset:
        """The model's own labels, simulated again under every draw."""
        data, posterior = self.task.data, self.idata["posterior"]
        deviation = posterior["deviation"].to_numpy()
        labels = np.empty((*deviation.shape[:2], len(data["labels"])), np.int16)
        design, loadings = data["design"].astype("f4"), data["loadings"].astype("f4")
        for chain in range(len(labels)):
            for draws in _chunks(labels.shape[1], labels.shape[2] * len(loadings)):
                # (class, draw, sample)
                contrasts = np.tensordot(deviation[chain, draws].astype("f4"), design, (1, 1))
                logits = (
                    np.tensordot(loadings, contrasts, (1, 1)) + data["log_counts"][:, None, None]
                )
                if self.task.hierarchical:
                    temperature = posterior["temperature"].to_numpy()[chain, draws]
                    logits += temperature[:, None] * data["scores"].T[:, None]
                labels[chain, draws] = _choose(_softmax(logits.swapaxes(0, 1)), rng)
        return _as_labels(labels, self.idata["observed_data"]["example"].to_numpy())

    def _draws(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        logits = self.sampler(rows, scores)
        if self.method == "map":
            logits = logits / self.task.point_softening(rows)[:, None, None]
        logits += np.log(self.frequencies / self.frequencies.max()).astype("f4")[:, None]
        return _softmax(logits)


def _as_labels(positions: np.ndarray, examples: np.ndarray) -> xr.Dataset:
    chains, draws, _ = positions.shape
    coords = {"chain": np.arange(chains), "draw": np.arange(draws), "example": examples}
    return xr.Dataset({"label": (tuple(coords), positions)}, coords)


def _chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS // width, 16)
    return (slice(start, start + step) for start in range(0, rows, step))


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Over axis 1, in place. The floor keeps every probability above zero in float32."""
    logits -= logits.max(axis=1, keepdims=True)
    np.exp(np.maximum(logits, -70, out=logits), out=logits)
    logits /= logits.sum(axis=1, keepdims=True)
    return logits


def _mean(draws: np.ndarray) -> np.ndarray:
    mean = draws.mean(axis=2).astype(float)
    return mean / mean.sum(axis=1, keepdims=True)


def _choose(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A position along axis 1 for each place on the other two axes."""
    uniform = rng.random(probabilities[:, :1].shape)
    return (probabilities[:, :-1].cumsum(axis=1) < uniform).sum(axis=1)
