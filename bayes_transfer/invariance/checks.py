"""Predictive checks of each environment, against a fit to the others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayes_transfer.data.tables.grouped import Rows
from bayes_transfer.invariance.fitted import Fitted
from bayes_transfer.invariance.pointwise import new_targets

_SIMULATIONS = 1000


def check_environments(fitted: Fitted, prob: float) -> pd.DataFrame:
    """See `InvariantEstimator.check_environments`."""
    predictive, rng = fitted.arrays.predictive, np.random.default_rng(fitted.seed + 2)
    records = []
    for count, (rows, held_out) in zip(fitted.arrays.counts, held_out_rows(fitted), strict=True):
        none = np.zeros(len(held_out))
        expected = predictive.expected(rows.values)
        if fitted.classes is not None:
            expected = predictive.chances(expected, rows.values, none)
        simulated = new_targets(fitted, rows.values, none, _SIMULATIONS, rng) - expected
        residuals = rows.target - held_out
        bias, error = residuals.mean(), np.sqrt(np.mean(residuals**2))
        record = {
            "rows": count,
            "bias": bias,
            "bias_p": np.mean(np.abs(simulated.mean(axis=1)) >= abs(bias)),
            "error": error,
            "error_p": np.mean(np.mean(simulated**2, axis=1) >= error**2),
        }
        if fitted.classes is None:
            half = predictive.half_width(rows.values, none, prob)
            record["coverage"] = np.mean(np.abs(residuals) <= half)
        records.append(record)
    return pd.DataFrame(records, pd.Index(fitted.environments, name="environment"))


def calibration_curves(fitted: Fitted) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each environment, stated probabilities and how often they came true.

    They are those of intervals or, for a binary target, of the second class in bins of equal size.
    """
    curves = {}
    for name, (rows, held_out) in zip(fitted.environments, held_out_rows(fitted), strict=True):
        if fitted.classes is None:
            needed = np.abs(rows.target - held_out)
            batches = fitted.arrays.predictive.scatter(rows.values, np.zeros(len(needed)))
            levels = np.concatenate(
                [(np.abs(draws) < needed[part, None]).mean(axis=1) for part, draws in batches]
            )
            stated = np.linspace(0, 1, 21)
            curves[name] = stated, (levels < stated[:, None]).mean(axis=1)
        else:
            bins = np.array_split(np.argsort(held_out), np.clip(len(held_out) // 40, 1, 8))
            stated, observed = np.array(
                [(held_out[b].mean(), rows.target[b].mean()) for b in bins]
            ).T
            curves[name] = stated, observed
    return curves


def held_out_rows(fitted: Fitted) -> Iterator[tuple[Rows, np.ndarray]]:
    """Each environment's kept rows, and their expected targets under a fit to the others."""
    arrays = fitted.arrays
    for e, coefficients in enumerate(arrays.held_out):
        rows = arrays.rows[arrays.rows.group == e]
        expected = rows.values @ coefficients
        if fitted.classes is not None:
            expected = arrays.predictive.chances(expected, rows.values, np.zeros(len(expected)))
        yield rows, expected
