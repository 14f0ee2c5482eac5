"""From the probabilities of episodes to measures, with intervals and paired differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy import stats

from bayes_transfer.diagnostics import calibration

MEASURES = ("accuracy", "nll", "brier", "ece", "coverage", "set_size")
_MEANS = tuple(name for name in MEASURES if name != "ece")
# The usual number of bins for the calibration error, and the bootstrap's resamples and level.
_BINS = 15
_RESAMPLES = 500
_LEVEL = 0.95


def tally(probabilities: np.ndarray, truth: np.ndarray, prob: float) -> np.ndarray:
    """Per episode, one row: the mean of each of `_MEANS`; then, in each bin of confidence, the
    count of predictions, their total confidence and their hits.
    """
    episodes, queries, ways = probabilities.shape
    if np.isnan(probabilities).any():
        return np.full((episodes, len(_MEANS) + 3 * _BINS), np.nan)
    pooled = probabilities.reshape(-1, ways)
    each = calibration.pointwise(pooled, np.tile(truth, episodes), prob)
    means = [each[name].reshape(episodes, queries).mean(axis=1) for name in _MEANS]
    confidence = pooled.max(axis=1)
    cells = np.repeat(np.arange(episodes), queries) * _BINS + calibration.bin_of(confidence, _BINS)
    sums = (
        np.bincount(cells, values, episodes * _BINS).reshape(episodes, _BINS)
        for values in (None, confidence, each["accuracy"])
    )
    return np.column_stack([*means, *sums])


def summarise(
    tallies: np.ndarray, methods: Sequence[str], shots: Sequence[int], rng: np.random.Generator
) -> xr.Dataset:
    """See `evaluate`. ``tallies`` are (method, shots, episode, column)."""
    episodes = tallies.shape[2]
    estimate = _measures(tallies.mean(axis=2))
    resampled = _measures(
        rng.multinomial(episodes, [1 / episodes] * episodes, _RESAMPLES) @ tallies / episodes
    )
    quantile = stats.t.ppf((1 + _LEVEL) / 2, episodes - 1) * np.sqrt(episodes / (episodes - 1))

    def with_bounds(mean: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return mean[..., None] + np.multiply.outer(quantile * draws.std(axis=-1), [0, -1, 1])

    # A dimension called "method" could not be chosen with xarray's `sel(method=...)`.
    dims = ("classifier", "shots", "estimate")
    results = {
        name: (dims, values.clip(0, 1 if name in ("accuracy", "ece", "coverage") else None))
        for name, values in zip(MEASURES, with_bounds(estimate, resampled), strict=True)
    }
    paired = with_bounds(
        *(values[:, :, None] - values[:, None] for values in (estimate, resampled))
    )
    count, confidence, hits = np.split(tallies[..., len(_MEANS) :].sum(axis=2), 3, axis=-1)
    by_bin, occupied = ("classifier", "shots", "bin"), np.where(count > 0, count, np.nan)
    by_episode = np.moveaxis(tallies[..., : len(_MEANS)], -1, 0)
    by_episode = np.insert(by_episode, MEASURES.index("ece"), np.nan, axis=0)
    return xr.Dataset(
        {
            **results,
            "difference": (("measure", "classifier", "versus", "shots", "estimate"), paired),
            "by_episode": (("measure", "classifier", "shots", "episode"), by_episode),
            "bin_count": (by_bin, count),
            "bin_confidence": (by_bin, confidence / occupied),
            "bin_accuracy": (by_bin, hits / occupied),
        },
        {
            "classifier": list(methods),
            "versus": list(methods),
            "shots": list(shots),
            "estimate": ["mean", "lower", "upper"],
            "measure": list(MEASURES),
        },
    )


def _measures(means: np.ndarray) -> np.ndarray:
    """`MEASURES` along a new first axis, from tallies that are averaged over episodes."""
    count, confidence, hits = np.split(means[..., len(_MEANS) :], 3, axis=-1)
    ece = np.abs(confidence - hits).sum(axis=-1) / count.sum(axis=-1)
    return np.insert(np.moveaxis(means[..., : len(_MEANS)], -1, 0), MEASURES.index("ece"), ece, 0)
