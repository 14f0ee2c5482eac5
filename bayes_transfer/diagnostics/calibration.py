"""Measures of how well predicted probabilities are calibrated.

``probabilities`` are (sample, class) and ``truth`` holds class positions. Pool all episodes before
measuring: on 75 predictions, even a perfect predictor shows a calibration error of about 0.1.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats


def credible_sets(probabilities: np.ndarray, prob: float) -> np.ndarray:
    """Per sample, the fewest classes that hold ``prob``; classes that tie go in together."""
    descending = -np.sort(-probabilities, axis=1)
    last = (descending.cumsum(axis=1)[:, :-1] < prob - 1e-12).sum(axis=1, keepdims=True)
    return probabilities >= np.take_along_axis(descending, last, axis=1)


def bin_of(confidence: np.ndarray, bins: int) -> np.ndarray:
    """The equal-width bin of each confidence; exactly 1 belongs to the last."""
    return np.minimum((confidence * bins).astype(int), bins - 1)


def reliability(probabilities: np.ndarray, truth: np.ndarray, bins: int = 15) -> pd.DataFrame:
    """Per occupied bin of confidence: its count, mean confidence and accuracy.

    ``lower`` and ``upper`` bound the accuracy's 90% Clopper-Pearson interval.
    """
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    grouped = pd.DataFrame({"confidence": confidence, "accuracy": correct}).groupby(
        bin_of(confidence, bins)
    )
    count, hits = grouped.size(), grouped["accuracy"].sum()
    return grouped.mean().assign(
        count=count,
        lower=np.nan_to_num(stats.beta.ppf(0.05, hits, count - hits + 1), nan=0),
        upper=np.nan_to_num(stats.beta.ppf(0.95, hits + 1, count - hits), nan=1),
    )


def expected_calibration_error(
    probabilities: np.ndarray, truth: np.ndarray, bins: int = 15
) -> float:
    """The mean gap between confidence and accuracy: equation (4.17) of the thesis."""
    table = reliability(probabilities, truth, bins)
    return float(np.average(abs(table["accuracy"] - table["confidence"]), weights=table["count"]))


def chance_calibration_error(probabilities: np.ndarray, bins: int = 15) -> float:
    """The calibration error that these probabilities would show, on average, if they were right."""
    table = reliability(probabilities, probabilities.argmax(axis=1), bins)
    total = 0.0
    for count, confidence in zip(table["count"], table["confidence"].clip(0, 1), strict=True):
        hits = np.arange(count + 1)
        total += stats.binom.pmf(hits, count, confidence) @ np.abs(hits - count * confidence)
    return total / len(probabilities)


def pointwise(probabilities: np.ndarray, truth: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    """Each sample's score on every one of the `measures` that is a mean over samples."""
    rows, sets = np.arange(len(truth)), credible_sets(probabilities, prob)
    own = probabilities[rows, truth]
    return {
        "accuracy": probabilities.argmax(axis=1) == truth,
        "nll": -np.log(np.maximum(own, 1e-300)),
        "brier": np.vecdot(probabilities, probabilities) - 2 * own + 1,
        "coverage": sets[rows, truth],
        "set_size": sets.sum(axis=1),
    }


def measures(
    probabilities: np.ndarray, truth: np.ndarray, prob: float = 0.9, bins: int = 15
) -> dict[str, float]:
    """Accuracy, log loss, Brier score, the sets' coverage and size, and the calibration error."""
    means = {name: float(v.mean()) for name, v in pointwise(probabilities, truth, prob).items()}
    return means | {"ece": expected_calibration_error(probabilities, truth, bins)}


def describe(probabilities: np.ndarray, truth: np.ndarray, prob: float) -> dict[str, str]:
    """`measures` in words, for people."""
    bins = bins_for(len(truth))
    found = measures(probabilities, truth, prob, bins)
    chance = chance_calibration_error(probabilities, bins)
    return {
        "Accuracy": f"{found['accuracy']:.1%}",
        "Mean confidence": f"{probabilities.max(axis=1).mean():.1%}",
        "Calibration error (ECE)": f"{found['ece']:.3f} (about {chance:.3f} by chance alone)",
        "Negative log likelihood": f"{found['nll']:.3f}",
        f"{100 * prob:g}% sets hold the true class": f"{found['coverage']:.1%}",
        "Mean classes in a set": f"{found['set_size']:.1f}",
    }


def bins_for(samples: int) -> int:
    """As many bins as leave a few dozen samples in each, from 5 to 15."""
    return int(np.clip(samples // 30, 5, 15))
