"""How accurate and how well calibrated predicted probabilities are, with credible intervals.

``probabilities`` are (sample, class) and ``truth`` holds class positions. Pool all episodes before
measuring: on 75 predictions, even a perfect predictor shows a calibration error of about 0.1.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse, stats

from bayes_transfer.diagnostics.summaries import interval
from bayes_transfer.inference.deferred import pm

_DRAWS = 2000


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


def validation_model(counts: xr.DataArray) -> pm.Model:
    """The model whose posterior `validate` summarises, given its ``counts``.

    Each share, such as a class's recall, has Jeffreys's prior::

        share ~ Beta(1/2, 1/2)
        hits  ~ Binomial(trials, share)

    Parameters
    ----------
    counts
        The confusion matrix over ``(class, predicted)``.
    """
    classes = counts["class"].to_numpy()
    with pm.Model(coords={"class": classes, "predicted": classes}, model=None) as model:
        for name, (hits, trials, dims) in _shares(counts.to_numpy()).items():
            share = pm.Beta(name, 0.5, 0.5, dims=dims)
            pm.Binomial(f"{name}_hits", trials, share, observed=hits, dims=dims)
    return model


def validate(
    probabilities: np.ndarray,
    truth: np.ndarray,
    classes: np.ndarray,
    prob: float,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Posterior intervals for the shares of `validation_model`, and for the calibration measures.

    The shares have Beta posteriors, and the other measures come from Rubin's Bayesian bootstrap.
    Each ``mean`` is the observed value, and its interval is extended to contain it.
    """
    counts, levels = np.zeros((len(classes),) * 2, int), [(1 - prob) / 2, (1 + prob) / 2]
    np.add.at(counts, (truth, probabilities.argmax(axis=1)), 1)
    variables: dict[str, tuple] = {"counts": (("class", "predicted"), counts)}
    for name, (hits, trials, dims) in _shares(counts).items():
        observed = hits / np.where(trials > 0, trials, np.nan)
        lower, upper = (stats.beta.ppf(p, hits + 0.5, trials - hits + 0.5) for p in levels)
        ends = np.minimum(lower, observed), np.maximum(upper, observed)
        variables[name] = (*dims, "estimate"), np.stack([observed, *ends], axis=-1)

    each = pointwise(probabilities, truth, prob)
    confidence = probabilities.max(axis=1)
    each["overconfidence"] = gap = confidence - each["accuracy"]
    names, bins = ["nll", "brier", "coverage", "overconfidence"], bins_for(len(truth))
    by_bin = sparse.coo_array((gap, (range(len(gap)), bin_of(confidence, bins)))).toarray()
    terms = np.column_stack([*(each[name] for name in names), by_bin])
    parts = np.array_split(range(_DRAWS), 1 + _DRAWS * len(truth) // 2**22)
    drawn = [rng.dirichlet(np.ones(len(truth)), len(part)) @ terms for part in parts]
    means = np.vstack([terms.mean(axis=0), *drawn])
    errors = np.abs(means[:, len(names) :]).sum(axis=1)
    for name, values in zip([*names, "ece"], [*means.T[: len(names)], errors], strict=True):
        _, lower, upper = interval(values[1:], prob)
        variables[name] = "estimate", [values[0], min(lower, values[0]), max(upper, values[0])]
    coords = {"class": classes, "predicted": classes, "estimate": ["mean", "lower", "upper"]}
    return xr.Dataset(variables, coords, {"prob": prob, "samples": len(truth)})


def _shares(counts: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray, tuple[str, ...]]]:
    """For each kind of share: its successes, its trials and its dimensions."""
    hits, given = counts.diagonal(), counts.sum(axis=1)
    return {
        "accuracy": (hits.sum(), counts.sum(), ()),
        "recall": (hits, given, ("class",)),
        "precision": (hits, counts.sum(axis=0), ("class",)),
        "confusion": (counts, given[:, None] + 0 * counts, ("class", "predicted")),
    }
