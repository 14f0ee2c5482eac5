"""The groups of ``idata_`` that have a value for each row and draw. They are made on demand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member, ModelOf, flat_draws
from bayes_transfer.regression.model.builder import site_variables
from bayes_transfer.regression.model.families.base import NUMPY
from bayes_transfer.regression.model.specification import NEW_SITE, Labels
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.prediction import Mixture, Predictor

MAX_ROWS = 10_000


def shown_rows(fitted: Fitted[Any], purpose: str) -> Observations:
    """At most `MAX_ROWS` training rows, in the user's order. Any fit to the table has the same."""
    if fitted.frozen and (old := fitted.frozen.training):
        return replace(Observations.new(old.x, old.site), target=old.target)
    rows = fitted.training_rows(purpose)
    rows = rows[np.lexsort([rows.position, rows.site])].thinned(MAX_ROWS)
    return rows[np.argsort(rows.position)]


def posterior(fitted: Fitted[Any], member: Member) -> xr.Dataset:
    """The member's, with each site's own intercept, slopes and noise."""
    drawn, role = member.idata["posterior"].to_dataset(), fitted.labels.role
    if "offset" not in drawn or f"{role}_intercept" in drawn or fitted.frozen:
        return drawn
    coefficients = member.coefficients(flat_draws(drawn)).swapaxes(0, 1)
    coefficients = coefficients.reshape(drawn.sizes["chain"], -1, *coefficients.shape[1:])
    own = site_variables(member.regression, coefficients, role, NUMPY)
    return drawn.assign({name: (("chain", "draw", *d), x) for name, (d, x) in own.items()})


def log_likelihood(fitted: Fitted[Any], member: Member) -> xr.Dataset:
    rows = shown_rows(fitted, "The log likelihood")
    if "log_likelihood" in member.idata.children:  # Of a changed model, for all its rows.
        places = np.searchsorted(np.sort(fitted.training_rows("").position), rows.position)
        values = flat_draws(member.idata["log_likelihood"].to_dataset())["y"][:, places].T
        return by_draw(fitted, member, values, rows)
    family = member.regression.family
    parts = [
        family.log_density(chunk.target[:, None], *parameters).astype(np.float32)
        for chunk, parameters in _parameters(fitted, member, rows)
    ]
    return by_draw(fitted, member, np.concatenate(parts), rows)


def replicated(fitted: Fitted[Any], mixture: Mixture, like: Member, seed: int) -> dict[str, Any]:
    """The training targets, simulated at their own sites and as observed."""
    rows, rng = shown_rows(fitted, "Simulating the training targets"), np.random.default_rng(seed)
    if fitted.frozen:
        parts = [fitted.family.draw(rng, *given) for _, given in _parameters(fitted, like, rows)]
    else:
        parts = [shuffled(outcome, mixture) for _, outcome in mixture.chunks(rows, seed)]
    observed = rows.target.astype(int if fitted.family.discrete else float)
    return {
        "posterior_predictive": by_draw(fitted, like, np.concatenate(parts), rows),
        "observed_data": xr.Dataset({"y": ("row", observed)}, row_coords(fitted.labels, rows)),
    }


def has_rows(fitted: Fitted[Any]) -> bool:
    return fitted.rows is not None or bool(fitted.frozen and fitted.frozen.training)


def row_groups(fitted: Fitted[Any], member: Member, model_of: ModelOf | None) -> dict[str, Any]:
    groups = {"posterior": posterior(fitted, member)}
    if not has_rows(fitted):
        return groups
    alone = Mixture([Predictor.of(fitted, member, None, model_of)])
    groups["log_likelihood"] = log_likelihood(fitted, member)
    return groups | replicated(fitted, alone, member, fitted.seed + 1)


def _parameters(
    fitted: Fitted[Any], member: Member, rows: Observations
) -> Iterator[tuple[Observations, Any]]:
    """Chunks of training rows, with their distributions' parameters in every draw."""
    drawn, regression = Predictor.of(fitted, member, None, None), member.regression
    for chunk in rows.chunks(250):
        if fitted.frozen and (old := fitted.frozen.training):
            batch = fitted.design.completed(chunk, chunk.values.copy(), None)
            local = regression.local(batch, old.coefficients)
        else:
            local = drawn.local(drawn.batch(chunk))
        yield chunk, np.broadcast_arrays(*regression.family.parameters(local))


def shuffled(values: np.ndarray, mixture: Mixture) -> np.ndarray:
    """With the members' draws, on the second axis, in a fixed random order."""
    if len(mixture.predictors) == 1:
        return values
    return values[:, np.random.default_rng(0).permutation(values.shape[1])]


def by_draw(
    fitted: Fitted[Any], like: Member, values: np.ndarray, rows: Observations
) -> xr.Dataset:
    """Values (row x draw) as ``y``, over a member's chains and draws."""
    sizes = {dim: like.idata["posterior"].sizes[dim] for dim in ("chain", "draw")}
    y = (("chain", "draw", "row"), values.T.reshape(*sizes.values(), len(rows)))
    return xr.Dataset(
        {"y": y}, {k: np.arange(n) for k, n in sizes.items()} | row_coords(fitted.labels, rows)
    )


def row_coords(labels: Labels, rows: Observations) -> dict[str, Any]:
    """The user's labels, or the rows' positions if the labels repeat."""
    unique = len(set(rows.label.tolist())) == len(rows)
    sites = np.array([*labels.sites, NEW_SITE])[rows.site]
    return {"row": rows.label if unique else rows.position, f"{labels.role}_name": ("row", sites)}
