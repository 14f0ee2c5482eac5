"""A classifier's quality on labelled samples that it has not seen, with credible intervals."""

from __future__ import annotations

import numpy as np
import xarray as xr
from scipy import sparse, stats

from bayes_transfer.diagnostics.calibration import bin_of, bins_for, pointwise
from bayes_transfer.diagnostics.summaries import interval
from bayes_transfer.inference.deferred import pm

ESTIMATES = ["mean", "lower", "upper"]
_DRAWS = 2000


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
    coords = {"class": classes, "predicted": classes, "estimate": ESTIMATES}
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
