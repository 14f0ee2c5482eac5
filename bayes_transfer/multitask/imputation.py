"""What the gaps in a table may hold, given the rest of their rows and, if known, the target."""

import numpy as np
import xarray as xr

from bayes_transfer.diagnostics.summaries import interval
from bayes_transfer.regression.design.gaps import complete_rows
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.results.prediction import Predictor
from bayes_transfer.regression.results.queries import Query
from bayes_transfer.runtime.memory import check_size

# The Gaussian's linear estimate of a level's probability can be negative.
_LEAST_CHANCE = 0.005


def impute(query: Query, prob: float, draws: int, rng: np.random.Generator) -> xr.Dataset:
    """See `MultiTaskRegressor.impute`."""
    design, schema, samples = query.fitted.design.terms, query.fitted.schema, query.rows.label
    encoding, values = design.encoding, query.rows.values.copy()
    terms = design.design(values)[:, : design.n_main]
    # The gaps' draws are held about five times over while they are put in order.
    gaps_in_terms = int(np.isnan(terms).sum())
    check_size(
        5 * 8 * draws * gaps_in_terms,
        f"Imputing {draws:,} draws for {gaps_in_terms:,} gaps",
        "Pass X in parts, or ask for fewer draws.",
    )
    unused = np.setdiff1d(np.arange(len(schema.names)), design.kept)
    values[:, unused] = schema.select(unused).values(query.given.frame)
    predictors, parts = query.fitted.mixture(draws).predictors, []
    for chunk in query.rows.chunks(max(2**22 // (terms.shape[1] * max(draws, terms.shape[1])), 1)):
        parts.append(np.concatenate([_gaps(each, chunk, rng) for each in predictors], axis=2))
    means, drawn = np.concatenate(parts, axis=1)
    means, drawn = means.mean(axis=1), drawn.T[rng.permutation(draws)]
    cell = np.cumsum(np.isnan(terms)).reshape(terms.shape) - 1

    names: list[str] = []
    tables, cells = [], []
    for j, (name, levels) in enumerate(zip(schema.names, schema.levels, strict=True)):
        gaps = np.flatnonzero(np.isnan(values[:, j]))
        own = np.flatnonzero(design.kept[encoding.source] == j)
        places, scale, centre = cell[gaps][:, 1 + own], encoding.scale[own], encoding.centre[own]
        known = values[:, j, None] == np.arange(len(levels)) if levels else values[:, j, None]
        if not len(own):
            # The column had only one value in training, or none.
            constant = 1.0 if levels else (schema.details[j].get("range") or [np.nan])[0]
            mean = np.full((len(gaps), 1), constant)
            filled = np.repeat(mean[None], draws, axis=0)
        elif levels:
            mean, filled = _levels(centre + scale * means[places], len(levels), draws, rng)
        else:
            mean, filled = (centre + scale * x[..., places] for x in (means, drawn))
            if bounds := schema.details[j].get("bounds"):
                mean, filled = Normal(0, 1, *bounds).confined(mean, filled)
        table = np.repeat(known[None].astype(float), 3, axis=0)
        table[:, gaps] = mean, *interval(filled, prob, whole=True)[1:]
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


def _gaps(drawn: Predictor, rows: Observations, rng: np.random.Generator) -> np.ndarray:
    """For each missing main term, row by row, its mean and a value in each draw (2 x gap x draw).

    The target moves the mean by Tweedie's formula and narrows the Gaussian by Matheron's rule. With
    normal noise that is exact.
    """
    design, regression = drawn.design, drawn.member.regression
    terms = design.terms.design(rows.values)[:, : design.terms.n_main]
    count = drawn.coefficients.shape[2]
    cell = np.cumsum(np.isnan(terms)).reshape(terms.shape) - 1
    result = np.empty((2, np.isnan(terms).sum(), count))
    if not result.size:
        return result
    scores, precisions = _evidence(drawn, rows)
    shifts = np.sqrt(design.joint.mean_variance)[..., None]
    shifts = shifts * np.random.default_rng(drawn.seed).normal(size=(*shifts.shape[:2], count))
    completion, order = complete_rows(terms, rows.site, design.joint.moments)
    for block in completion.blocks:
        found = np.flatnonzero(np.isin(completion.patterns.owner, block.patterns))
        which = np.searchsorted(block.patterns, completion.patterns.owner[found])
        where, places, covariance = order[found], block.places[which], block.covariance[which]
        site = rows.site[where, None]
        mean = np.take_along_axis(completion.filled[found], places, 1)[..., None] + np.zeros(count)
        steps = np.linalg.cholesky(covariance) @ rng.normal(size=mean.shape)
        for j, (score, precision) in enumerate(zip(scores, precisions, strict=True)):
            slopes = drawn.coefficients[site, places + j * regression.width]
            pull = covariance @ slopes
            mean += pull * score[where, None]
            explained = (precision[where] * (slopes * pull).sum(axis=1)).clip(0, 1)
            error = np.sqrt(precision[where] * (1 - explained)) * rng.normal(size=explained.shape)
            steps -= pull * (precision[where] * (slopes * steps).sum(axis=1) + error)[:, None]
        result[:, cell[where[:, None], places]] = mean, mean + steps + shifts[site, places]
    return result


def _evidence(drawn: Predictor, rows: Observations) -> np.ndarray:
    """The log likelihood's slope and curvature in the linear predictors, by row and draw."""
    regression, local = drawn.member.regression, drawn.local(drawn.batch(rows))
    family, step = regression.family, 1e-3 * regression.unit
    known = (~np.isnan(rows.target) & family.in_support(np.nan_to_num(rows.target)))[:, None]

    def log_density(output: int, shift: float) -> np.ndarray:
        linear = [value + shift * (j == output) for j, value in enumerate(local.linear)]
        parameters = family.parameters(local._replace(linear=linear))
        return known * family.log_density(np.where(known, rows.target[:, None], 0.5), *parameters)

    logs = [[log_density(j, x) for j in range(regression.outputs)] for x in (-step, 0, step)]
    below, here, above = np.array(logs)
    curvature = np.maximum(2 * here - above - below, 0) / step**2
    return np.array([(above - below) / (2 * step), curvature])


def _levels(
    expected: np.ndarray, levels: int, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """From the expected indicators of a factor, its levels' probabilities and one-hot draws."""
    chances = np.maximum(np.c_[1 - expected.sum(axis=1), expected][:, -levels:], _LEAST_CHANCE)
    chances /= chances.sum(axis=1, keepdims=True)
    return chances, rng.multinomial(1, chances, (draws, len(chances))).astype(float)
