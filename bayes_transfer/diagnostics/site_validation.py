"""How good predictions were at each site, with intervals, and what to expect at the next one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special, stats

from bayes_transfer.diagnostics.summaries import interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REPLICATES = 400
# Each measure's value for perfect calibration, and the scale on which sites are compared.
_MEASURES: dict[str, tuple[float | None, str]] = {
    "error": (None, "log"),
    "auc": (None, "logit"),
    "log_loss": (None, "log"),
    "calibration_slope": (1.0, "identity"),
    "observed_over_expected": (1.0, "log"),
    "bias": (0.0, "identity"),
    "coverage": (None, "logit"),
}
_LINKS: dict[str, tuple[Callable, Callable]] = {
    "identity": (np.positive, np.positive),
    "log": (lambda x: np.log(np.maximum(x, 1e-300)), np.exp),
    "logit": (lambda x: special.logit(np.clip(x, 1e-3, 1 - 1e-3)), special.expit),
}


@dataclass(frozen=True)
class Predictions:
    """Of some rows, whose ``target`` is a number or a class's position.

    ``covered`` is the chance that the randomised PIT lies within the central ``prob``, which for a
    continuous target says whether it lies between ``lower`` and ``upper``.
    """

    target: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    covered: np.ndarray

    @classmethod
    def of(
        cls, target: np.ndarray, chunks: Iterable[tuple[np.ndarray, np.ndarray]], prob: float
    ) -> Predictions:
        """From chunks of draws (row x draw) of the expected values and of the outcomes."""
        parts: list[tuple[np.ndarray, ...]] = []
        start = 0
        for expected, outcome in chunks:
            y, start = target[start : start + len(expected), None], start + len(expected)
            mean = expected.mean(axis=1)
            if mean.ndim == 2:
                chances = np.take_along_axis(mean, y.astype(int), 1)[:, 0]
                ahead = (mean * (mean > chances[:, None])).sum(axis=1)
                in_set = ((prob - ahead) / (chances + 1e-300)).clip(0, 1)
                parts.append((mean, chances, chances, in_set))
            else:
                ranks = (outcome < y).mean(axis=1), (outcome <= y).mean(axis=1)
                parts.append((mean, *interval(outcome, prob, axis=1)[1:], covered(*ranks, prob)))
        return cls(target, *map(np.concatenate, zip(*parts, strict=True)))

    def __getitem__(self, rows: np.ndarray) -> Predictions:
        return Predictions(*(values[rows] for values in vars(self).values()))


class Validation(pd.DataFrame):
    """A row for each site. A measure's interval is in the columns ``..._lower`` and ``..._upper``.

    ``error`` is the root mean square error. ``calibration_slope`` regresses the target on the
    prediction, on the logit scale for classes, and is below 1 if predictions are too extreme.
    ``coverage`` is that of intervals, by the randomised PIT, or of the sets of likeliest classes.
    With several classes, ``auc`` and the slope are means over each class against the rest.
    """

    @property
    def _constructor(self) -> type[Validation]:
        return Validation

    @property
    def next_site(self) -> pd.DataFrame:
        """By measure, its ``mean`` over sites and the range to expect at the next one.

        That is the prediction interval of a random-effects meta-analysis, so it needs three sites.
        """
        prob, rows = self.attrs.get("prob", 0.9), {}
        for name in self._measures():
            link, inverse = _LINKS[_MEASURES[name][1]]
            parts = self[[name, f"{name}_lower", f"{name}_upper"]].dropna().to_numpy(float)
            value, lower, upper = link(parts).T
            within = ((upper - lower) / (2 * special.ndtri((1 + prob) / 2))) ** 2 + 1e-12
            rows[name] = inverse(_predictive_range(value, within, prob))
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["mean", "lower", "upper"])
        return table.rename_axis("measure")

    def plot_forest(self) -> Figure:
        """Each site's figures with their intervals, above the range for the next site."""
        from bayes_transfer.diagnostics.environment_plots import plot_forest

        ideal = {name: _MEASURES[name][0] for name in self._measures()}
        if "observed_over_expected" in ideal:
            ideal.pop("bias", None)
        return plot_forest(self, self.next_site, ideal | {"coverage": self.attrs.get("prob")})

    def _measures(self) -> list[str]:
        return [name for name in _MEASURES if f"{name}_lower" in self.columns]


def covered(below: np.ndarray, at_most: np.ndarray, prob: float | np.ndarray) -> np.ndarray:
    """The chance that a uniform draw between the two probabilities is in the central ``prob``."""
    low, high, width = (1 - prob) / 2, (1 + prob) / 2, at_most - below
    overlap = np.minimum(at_most, high) - np.maximum(below, low)
    return np.where(width > 1e-9, np.clip(overlap / np.maximum(width, 1e-9), 0, 1), overlap >= 0)


def validate_sites(
    found: Predictions,
    site: pd.Series,
    group: np.ndarray | None,
    classes: Sequence[Hashable] | None,
    prob: float,
    rng: np.random.Generator,
) -> Validation:
    """Intervals come from Rubin's Bayesian bootstrap, of whole groups if there are any."""
    records, ends = {}, [(1 - prob) / 2, (1 + prob) / 2]
    positive = bool(found.target.min() >= 0 and found.mean.min() >= 0)
    for name, rows in site.groupby(site.to_numpy(), sort=True).indices.items():
        own = found[rows]
        units = np.arange(len(rows)) if group is None else pd.factorize(group[rows])[0]
        replicates = max(min(_REPLICATES, 4_000_000 // len(rows)), 60)
        resampled = rng.exponential(size=(replicates, len(rows)))[:, units]
        weights = np.r_[np.ones((1, len(rows))), resampled]
        weights /= weights.sum(axis=1, keepdims=True)
        record: dict[str, float] = {"rows": len(rows)}
        with np.errstate(all="ignore"):
            if classes:
                drawn = _classified(own, weights, classes)
            else:
                drawn = _regressed(own, weights, positive)
        drawn["coverage"] = weights @ own.covered
        for measure, values in drawn.items():
            lower, upper = interval(values[1:], prob)[1:] if units.max() else (np.nan, np.nan)
            if measure == "coverage" and group is None:  # The bootstrap cannot leave 0 or 1.
                hits = own.covered.sum()
                lower, upper = stats.beta.ppf(ends, hits + 0.5, len(rows) - hits + 0.5)
            record[measure] = value = values[0]
            record[f"{measure}_lower"] = np.minimum(lower, value)
            record[f"{measure}_upper"] = np.maximum(upper, value)
        records[name] = record | scores(own.target, own.mean, (own.lower, own.upper), prob)
    table = Validation.from_dict(records, orient="index").rename_axis(site.name)
    table.attrs["prob"] = prob
    return table


def scores(
    y: np.ndarray, mean: np.ndarray, ends: Sequence[np.ndarray], prob: float
) -> dict[str, float]:
    """Those without intervals. The interval score is Gneiting and Raftery's; lower is better."""
    if mean.ndim == 2:
        truth = y[:, None] == np.arange(mean.shape[1])
        brier = ((mean - truth) ** 2).sum(axis=1).mean() / (2 if mean.shape[1] == 2 else 1)
        loss = -np.log(np.maximum(mean[truth], 1e-15)).mean()
        return {"log_loss": loss, "accuracy": np.mean(mean.argmax(axis=1) == y), "brier": brier}
    lower, upper = ends
    beyond = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return {
        "mse": np.mean((y - mean) ** 2),
        "interval_score": np.mean(upper - lower + 2 / (1 - prob) * beyond),
    }


def _regressed(found: Predictions, weights: np.ndarray, positive: bool) -> dict[str, np.ndarray]:
    y, mean = found.target, found.mean
    x = mean - (weights @ mean)[:, None]
    slope = (weights * x) @ y / (weights * x**2).sum(axis=1)
    drawn = {
        "error": np.sqrt(weights @ (y - mean) ** 2),
        "calibration_slope": slope if np.ptp(mean) else slope * np.nan,
        "bias": weights @ (y - mean),
    }
    return drawn | ({"observed_over_expected": weights @ y / (weights @ mean)} if positive else {})


def _classified(
    found: Predictions, weights: np.ndarray, classes: Sequence[Hashable]
) -> dict[str, np.ndarray]:
    events = [1] if len(classes) == 2 else range(len(classes))
    pairs = [(found.target == c, found.mean[:, c]) for c in events]
    mixed = [(y, chance) for y, chance in pairs if 0 < y.sum() < len(y)]
    drawn, undefined = {}, [weights[:, 0] * np.nan]
    for name, measure in (("auc", _auc), ("calibration_slope", _logistic_slope)):
        drawn[name] = np.mean([measure(*pair, weights) for pair in mixed] or undefined, axis=0)
    drawn["log_loss"] = weights @ -np.log(np.maximum(found.lower, 1e-15))
    for c, (y, chance) in zip(events, pairs, strict=True):
        name = "observed_over_expected" + f"[{classes[c]}]" * (len(classes) > 2)
        drawn[name] = weights @ y / (weights @ chance)
    return drawn


def _auc(y: np.ndarray, chance: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(chance)
    starts = np.unique(chance[order], return_index=True)[1]
    events, others = (np.add.reduceat((weights * x)[:, order], starts, axis=1) for x in (y, ~y))
    return (events * (others.cumsum(axis=1) - others / 2)).sum(1) / events.sum(1) / others.sum(1)


def _logistic_slope(y: np.ndarray, chance: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By Newton's method, with a faint prior that keeps it finite under separation."""
    x = np.c_[np.ones(len(y)), special.logit(chance.clip(1e-9, 1 - 1e-9))]
    line, ridge = np.zeros((len(weights), 2)), 0.01 / len(y)
    for _ in range(12):
        fitted = special.expit(line @ x.T)
        curvature = (weights * fitted * (1 - fitted)) @ (x[:, :, None] * x[:, None]).reshape(-1, 4)
        gradient = (weights * (y - fitted)) @ x - ridge * line
        curvature = curvature.reshape(-1, 2, 2) + ridge * np.eye(2)
        line += np.linalg.solve(curvature, gradient[..., None])[..., 0]
    return line[:, 1]


def _predictive_range(values: np.ndarray, within: np.ndarray, prob: float) -> np.ndarray:
    """DerSimonian and Laird's spread, in the prediction interval of Higgins et al. (2009)."""
    if len(values) < 3:
        return np.array([values.mean() if len(values) else np.nan, np.nan, np.nan])
    weights = 1 / within
    excess = weights @ (values - np.average(values, weights=weights)) ** 2 - (len(values) - 1)
    between = max(excess / (weights.sum() - weights @ weights / weights.sum()), 0)
    weights = 1 / (within + between)
    half = stats.t.ppf((1 + prob) / 2, len(values) - 2) * np.sqrt(between + 1 / weights.sum())
    return np.average(values, weights=weights) + np.array([0, -half, half])
