"""The predictive distributions and PyMC models of formats 1 and 2, which must stay as they are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.model.families.base import Local
from bayes_transfer.regression.results.fitted import Fitted


def frozen_model(fitted: Fitted[object], frozen: Frozen) -> pm.Model:
    """The model that the saved posterior was drawn from, on the rows that the file holds."""
    old, role, width = frozen.training, fitted.labels.role, frozen.mean.shape[1]
    x, site, y = (old.x, old.site, old.target) if old else (np.zeros((0, width)), [], [])
    rows = Observations.of(x, np.asarray(site, int))
    terms = fitted.idata["posterior"]["term"].to_numpy().tolist()
    with pm.Model(coords={"row": range(len(x)), "term": terms, role: fitted.labels.sites}) as model:
        build = _tasks if role == "task" else _environments
        build(fitted, rows, np.asarray(y, float), **frozen.constants)
    return model


def _environments(
    fitted: Fitted[object], rows: Observations, y: np.ndarray, **given: np.ndarray
) -> None:
    unit, width = given["unit"], 2.5 * given["scale"]
    x = pm.Data("terms", rows.values[:, 1:][:, given["modelled"]], dims=("row", "term"))
    site = pm.Data("row_environment", rows.site, dims="row")
    intercepts = pm.Normal(
        "environment_intercept",
        pm.Normal("intercept", given["centre"], width),
        pm.LogNormal("intercept_spread", np.log(0.25 * unit), 1.2),
        dims="environment",
    )
    slopes = pm.Normal(
        "environment_slope",
        pm.Normal("slope", 0, width, dims="term"),
        pm.LogNormal("slope_spread", np.log(0.07 * unit), 1),
        dims=("environment", "term"),
    )
    mean = intercepts[site] + (x * slopes[site]).sum(axis=1)
    if fitted.classes is not None:
        pm.Bernoulli("y", logit_p=mean, observed=y, dims="row")
    elif np.isinf(given["degrees"]):
        pm.Normal("y", mean, _noise("environment", unit, 0.15)[site], observed=y, dims="row")
    else:
        noise = _noise("environment", unit, 0.15)[site]
        pm.StudentT("y", nu=given["degrees"], mu=mean, sigma=noise, observed=y, dims="row")


def _tasks(fitted: Fitted[object], rows: Observations, y: np.ndarray, **given: np.ndarray) -> None:
    chosen = pm.Categorical("set", given["probability"]) if len(given["size"]) > 1 else 0
    size, root = (
        pt.as_tensor(given["unit"] * np.linalg.cholesky(given[name]))[chosen]
        for name in ("size", "covariance")
    )
    first = np.eye(rows.values.shape[1])[0]
    common = pm.MvNormal("common", 0 * first, chol=size, dims="term")
    noise = _noise("task", given["unit"], 0.25)
    distance = 0.5 + pm.LogNormal("departure", np.log(0.5), 1.1, dims="task")
    coefficient = pm.MvNormal(
        "coefficient",
        given["centre"] * first + (pt.as_tensor(given["mapping"])[chosen] * common).sum(axis=2),
        chol=(pm.LogNormal("spread", 0, 0.3) * distance)[:, None, None] * root,
        dims=("task", "term"),
    )
    batch = fitted.design.completed(rows, rows.values.copy(), None)
    x = pm.Data("terms", batch.x, dims=("row", "term"))
    site = pm.Data("row_task", rows.site, dims="row")
    variance = noise[site] ** 2
    if gaps := batch.gaps:
        pattern, *columns = gaps.entries.T
        one, other = (coefficient[gaps.pattern_site[pattern], column] for column in columns)
        totals = pt.zeros(len(gaps.pattern_site))[pattern].inc(gaps.covariance * one * other)
        variance += totals[gaps.pattern]
    pm.Normal("y", (x * coefficient[site]).sum(axis=1), pt.sqrt(variance), observed=y, dims="row")


def _noise(role: str, unit: np.ndarray, spread: float) -> pt.TensorVariable:
    typical = pt.log(pm.LogNormal("noise", np.log(unit), 1))
    width = pm.LogNormal("noise_spread", np.log(spread), 0.8)
    return pm.LogNormal(f"{role}_noise", typical, width, dims=role)


@dataclass(frozen=True)
class Training:
    """Training rows as a design ``x``, and their sites' ``coefficients`` (site x all x draw)."""

    x: np.ndarray
    site: np.ndarray
    target: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True)
class Frozen:
    """A row's target, or log odds, is its centre plus the error of one draw::

        terms @ departures[site, draw] + errors[draw] + deviation * z

    Attributes
    ----------
    mean : site (or 1) x column, the coefficients of the centre
    anchor, reach : the centre falls back on these coefficients where it is far beyond ``reach``
    departures : site (or 1) x draw x column
    rest : site (or 1) x draw x the family's other coefficients, of which the first is the log noise
    errors, normals : for each draw. Without ``normals``, z is integrated over and the deviation
        includes the noise; with them it is that of the row's missing values alone.
    constants : those of the PyMC model, which `frozen_model` builds
    weights : of the candidates that its centre was blended from
    own, own_error : site x column, each site's fit to its own rows and the standard errors
    """

    mean: np.ndarray
    anchor: np.ndarray
    reach: float
    departures: np.ndarray
    rest: np.ndarray
    errors: np.ndarray
    constants: dict[str, np.ndarray]
    normals: np.ndarray | None = None
    training: Training | None = None
    weights: dict[str, np.ndarray] | None = None
    own: np.ndarray | None = None
    own_error: np.ndarray | None = None

    def coefficients(self, count: int, sites: int) -> np.ndarray:
        """Site x coefficient x draw, in pairs about the mean."""
        chosen, signs = np.arange(count) // 2 % self.rest.shape[1], (-1) ** np.arange(count)
        linear = self.mean[:, None] + signs[:, None] * self.departures[:, chosen]
        return np.dstack([linear, self.rest[:, chosen]]).mT[np.arange(sites) % len(linear)]

    def centre(self, batch: Batch) -> np.ndarray:
        anchored = self._times(batch, self.anchor)
        correction = self._times(batch, self.mean) - anchored
        return anchored + correction / (1 + (correction / self.reach) ** 4)

    def adjusted(self, local: Local, batch: Batch) -> Local:
        """Draws about the centre."""
        shift = self.centre(batch) - self._times(batch, self.mean)
        return local._replace(linear=[local.linear[0] + shift[:, None]])

    def interval(self, batch: Batch, prob: float, binary: bool) -> np.ndarray:
        """The mean and the ends, as three rows."""
        centre, sites = self.centre(batch), batch.gaps.pattern_site.max() + 1
        errors = self._times(batch, self.departures.mT) + self.errors
        slopes = self.mean[..., None] + (self.departures.mT if self.normals is None else 0)
        slopes = np.broadcast_to(slopes, (max(sites, len(slopes)), *slopes.shape[1:]))
        variance = batch.gaps.drawn_variance(slopes)
        if self.normals is None:
            deviation = np.sqrt(variance + np.exp(2 * self.rest[batch.rows.site, :, 0]))
            ends = (_quantile(errors, deviation, tail) for tail in ((1 - prob) / 2, (1 + prob) / 2))
            return centre + np.array([0 * centre, *ends])
        errors += np.sqrt(variance) * self.normals
        half = np.sort(np.abs(errors), axis=1)[:, int(prob * len(self.normals))]
        if not binary:
            return centre + np.outer([0, -1, 1], half)
        mean = special.expit(centre[:, None] + np.c_[errors, -errors]).mean(axis=1)
        lower, upper = special.expit([centre - half, centre + half])
        return np.array([mean, np.minimum(lower, mean), np.maximum(upper, mean)])

    def _times(self, batch: Batch, by_site: np.ndarray) -> np.ndarray:
        return batch.x @ by_site[0] if len(by_site) == 1 else batch.times(by_site)


def _quantile(mean: np.ndarray, deviation: np.ndarray, level: float) -> np.ndarray:
    """Find a quantile of each row's equal mixture of normals, by bisection."""
    ends = mean + special.ndtri(level) * deviation
    low, high = ends.min(axis=1), ends.max(axis=1)
    for _ in range(30):
        middle = (low + high) / 2
        below = special.ndtr((middle[:, None] - mean) / deviation).mean(axis=1) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2
