"""What the gaps in a table may hold, given the rest of their rows and, if known, the target."""

from __future__ import annotations

import numpy as np
import xarray as xr

from bayes_transfer.multitask.fitted import Fitted
from bayes_transfer.multitask.inputs import NewRows
from bayes_transfer.multitask.patterns import complete_rows
from bayes_transfer.multitask.predictive import chunks

# The Gaussian's linear estimate of a level's probability can be negative.
_LEAST_CHANCE = 0.005


def impute(
    fitted: Fitted, new: NewRows, prob: float, draws: int, rng: np.random.Generator
) -> xr.Dataset:
    """See `MultiTaskRegressor.impute`."""
    design, schema, terms, samples = fitted.arrays.design, fitted.schema, new.terms, new.samples
    encoding, values = design.encoding, new.values.copy()
    unused = np.setdiff1d(np.arange(len(schema.names)), design.kept)
    values[:, unused] = schema.select(unused).values(new.frame)
    means, drawn = _gaps(fitted, terms, new.target, new.task, draws, rng)
    cell = np.cumsum(np.isnan(terms)).reshape(terms.shape) - 1

    names: list[str] = []
    tables, cells = [], []
    for j, (name, levels) in enumerate(zip(schema.names, schema.levels, strict=True)):
        gaps = np.flatnonzero(np.isnan(values[:, j]))
        own = np.flatnonzero(design.kept[encoding.source] == j)
        places, scale, centre = cell[gaps][:, 1 + own], encoding.scale[own], encoding.centre[own]
        known = values[:, j, None] == np.arange(len(levels)) if levels else values[:, j, None]
        if not len(own):
            mean = np.full((len(gaps), 1), 1.0 if levels else design.constants[j])
            filled = np.repeat(mean[None], draws, axis=0)
        elif levels:
            mean, filled = _levels(centre + scale * means[places], draws, rng)
        else:
            mean, filled = (centre + scale * x[..., places] for x in (means, drawn))
        table = np.repeat(known[None].astype(float), 3, axis=0)
        ends = [(1 - prob) / 2, (1 + prob) / 2]
        table[:, gaps] = mean, *np.quantile(filled, ends, axis=0, method="inverted_cdf")
        for i, label in enumerate([f"{name}[{level}]" for level in levels or []] or [str(name)]):
            cells.append((gaps, np.full(len(gaps), len(names)), filled[..., i]))
            names.append(label)
        tables.append(table)

    rows, columns, filled = (np.concatenate(part, axis=-1) for part in zip(*cells, strict=True))
    summaries = zip(("mean", "lower", "upper"), np.concatenate(tables, axis=2), strict=True)
    return xr.Dataset(
        {name: (("sample", "column"), table) for name, table in summaries}
        | {"draws": (("draw", "cell"), filled)},
        {
            "sample": samples,
            "column": names,
            "cell_sample": ("cell", samples[rows]),
            "cell_column": ("cell", np.array(names)[columns]),
        },
        {"prob": prob},
    )


def _gaps(
    fitted: Fitted,
    terms: np.ndarray,
    target: np.ndarray,
    task: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each NaN in ``terms``, row by row, and its draws (draw x gap).

    A draw from the predictors' Gaussian is moved to fit the target, by Matheron's rule.
    """
    joint, missing = fitted.arrays.joint, np.isnan(terms)
    cell = np.cumsum(missing).reshape(terms.shape) - 1
    coefficients, noise = fitted.draws()
    picked = rng.choice(noise.shape[1], draws, replace=draws > noise.shape[1])
    coefficients, noise = coefficients[..., picked], noise[:, picked]
    shifts = np.sqrt(joint.doubt[:, :-1, None]) * rng.normal(size=coefficients.shape)
    means, drawn = np.empty(missing.sum()), np.empty((missing.sum(), draws))
    for chunk in chunks(len(terms), terms.shape[1] * max(draws, terms.shape[1])):
        rows, order = complete_rows(terms[chunk], task[chunk], joint.predictors)
        for batch in rows.batches:
            found = np.flatnonzero(np.isin(rows.patterns.owner, batch.patterns))
            which = np.searchsorted(batch.patterns, rows.patterns.owner[found])
            where, places = chunk[order[found]], batch.places[which]
            x, k, covariance = rows.filled[found], task[where], batch.covariance[which]

            slopes = coefficients[k[:, None], places]
            steps = np.linalg.cholesky(covariance) @ rng.normal(size=slopes.shape)
            pull = covariance @ slopes
            pull /= (noise[k] ** 2 + (slopes * pull).sum(axis=1))[:, None]
            pull[np.isnan(target[where])] = 0
            residual = np.nan_to_num(target[where, None] - np.vecmat(x, coefficients[k]))
            mean = np.take_along_axis(x, places, 1)[..., None] + pull * residual[:, None]
            steps -= pull * rng.normal((slopes * steps).sum(axis=1), noise[k])[:, None]
            means[cell[where[:, None], places]] = mean.mean(axis=2)
            drawn[cell[where[:, None], places]] = mean + steps + shifts[k[:, None], places]
    return means, drawn.T


def _levels(
    expected: np.ndarray, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """From the expected indicators of a factor, its levels' probabilities and one-hot draws."""
    chances = np.c_[1 - expected, expected] if expected.shape[1] == 1 else expected
    chances = np.maximum(chances, _LEAST_CHANCE)
    chances /= chances.sum(axis=1, keepdims=True)
    return chances, rng.multinomial(1, chances, (draws, len(chances))).astype(float)
