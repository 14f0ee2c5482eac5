"""Predictive checks of each environment, against a fit to the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.diagnostics.site_validation import covered
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.prediction import Mixture
from bayes_transfer.runtime.memory import joined

_DRAWS, _ROWS, _BINS = 600, 5000, 8
LEVELS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Checks:
    """The checks by environment. The last two are a calibration curve, padded with NaN.

    For a number they are the probabilities of intervals and their coverage. For classes they are
    the mean probability in bins of equal size, and how often the class occurred.
    """

    bias: np.ndarray
    bias_p: np.ndarray
    error: np.ndarray
    error_p: np.ndarray
    stated: np.ndarray
    observed: np.ndarray

    @classmethod
    def of(cls, fitted: Fitted[object]) -> Self:
        predictors = fitted.mixture(_DRAWS).predictors
        rows, found = fitted.training_rows("The checks").thinned(_ROWS), []
        for e in range(fitted.new_site):
            own = rows[rows.site == e].at(fitted.new_site)
            mixture = Mixture([predictor.without_site(e) for predictor in predictors])
            expected, outcome = joined(mixture.chunks(own, fitted.seed + 2), len(own))
            found.append(_check(own.target, expected.mean(axis=1), outcome))
        return cls(*map(np.array, zip(*found, strict=True)))

    def table(self, fitted: Fitted[object], prob: float) -> pd.DataFrame:
        """See ``check_environments``."""
        columns = {"rows": fitted.facts.counts[:, 0]}
        columns |= {name: getattr(self, name) for name in ("bias", "bias_p", "error", "error_p")}
        if fitted.classes is None:
            curves = zip(self.stated, self.observed, strict=True)
            columns["coverage"] = np.array([np.interp(prob, *curve) for curve in curves])
        return pd.DataFrame(columns, pd.Index(fitted.labels.sites, name="environment"))


def _check(
    target: np.ndarray, mean: np.ndarray, outcome: np.ndarray
) -> tuple[float | np.ndarray, ...]:
    """Check one environment. With several classes, the bias is that of the worst one."""
    values = np.c_[target, outcome][..., None]
    if not len(target):
        return (np.nan,) * 4 + (np.full(len(LEVELS) if mean.ndim == 1 else _BINS, np.nan),) * 2
    if mean.ndim == 1:
        ranks = (outcome < target[:, None]).mean(axis=1), (outcome <= target[:, None]).mean(axis=1)
        curve = np.array([LEVELS, covered(*ranks, LEVELS[:, None]).mean(axis=1)])
        mean = mean[:, None]
    else:
        events = np.arange(mean.shape[1])[int(mean.shape[1] == 2) :]
        values, mean, curve = values == events, mean[:, events], np.full((2, _BINS), np.nan)
        bins = np.array_split(np.argsort(mean, axis=None), np.clip(mean.size // 40, 1, _BINS))
        curve[:, : len(bins)] = [[x.ravel()[b].mean() for b in bins] for x in (mean, values[:, 0])]
    residuals = values - mean[:, None]
    biases, errors = residuals.mean(axis=0), np.sqrt((residuals**2).sum(axis=2).mean(axis=0))
    sizes = np.abs(biases).max(axis=1)
    bias = biases[0, np.abs(biases[0]).argmax()]
    return bias, np.mean(sizes[1:] >= sizes[0]), errors[0], np.mean(errors[1:] >= errors[0]), *curve
