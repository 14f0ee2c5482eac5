"""The tables in which a fit describes its classes, its labels and its shortcuts."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.fewshot.centres.scatter import group_means
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.predictive import Predictive
from bayes_transfer.fewshot.review import checks, mistakes


def classes(fitted: Fitted, predictive: Predictive, shares: np.ndarray | None) -> pd.DataFrame:
    """See `FewShotClassifier.summary`."""
    labels, (rows, probabilities) = fitted.arrays.labels, checks.held_out(fitted, predictive)
    counts = {
        "examples": np.bincount(labels),
        "independent": fitted.support.groups.shots(labels).astype(int),
        "frequency": np.nan if shares is None else shares,
    }
    measured = {
        "held_out_accuracy": probabilities.argmax(axis=1) == labels[rows],
        "held_out_probability": probabilities[np.arange(len(rows)), labels[rows]],
    }
    by_class = pd.DataFrame(measured, dtype=float).groupby(labels[rows]).mean()
    return pd.DataFrame(counts).join(by_class).set_axis(pd.Index(fitted.classes, name="class"))


def labels(fitted: Fitted) -> pd.DataFrame:
    """See `FewShotClassifier.check_labels`."""
    mistake, suggested = mistakes.find(fitted.support)
    columns = {
        "position": np.arange(len(mistake)),
        "label": fitted.classes[fitted.arrays.labels],
        "suggested": pd.Series(fitted.classes[suggested], dtype=object).where(mistake >= 0).values,
        "mistake": mistake,
        "flagged": mistake > mistakes.THRESHOLD,
    }
    table = pd.DataFrame(columns, pd.Index(fitted.samples, name="sample"))
    return table.sort_values("mistake", ascending=False, kind="stable")


def shortcuts(fitted: Fitted) -> xr.Dataset:
    """See `FewShotClassifier.shortcuts_`."""
    found, shape = fitted.arrays.shortcuts, (len(fitted.environments), len(fitted.classes))
    if found is None:
        raise AttributeError("Only a fit with `environment` looks for shortcuts. Pass one to fit.")
    cell = np.ravel_multi_index((found.environment, fitted.arrays.labels), shape)
    rates = group_means(found.presence, cell, shape[0] * shape[1])
    rates[np.bincount(cell, minlength=len(rates)) == 0] = np.nan
    return xr.Dataset(
        {
            "probability": ("shortcut", found.probability.copy()),
            "rate": (("shortcut", "environment", "class"), rates.T.reshape(len(rates.T), *shape)),
            "presence": (("shortcut", "sample"), found.presence.T.copy()),
        },
        {
            "shortcut": np.arange(len(found.probability)),
            "environment": list(fitted.environments),
            "class": fitted.classes,
            "sample": fitted.samples,
        },
    )
