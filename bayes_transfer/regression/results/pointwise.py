"""The groups of ``idata_`` that have a value for each row and draw. They are made on demand."""

import numpy as np
import xarray as xr

from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member, flat_draws
from bayes_transfer.regression.model.builder import has_own_coefficients, site_variables
from bayes_transfer.regression.model.specification import NEW_SITE, Labels
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.prediction import Mixture


def posterior(fitted: Fitted[object], member: Member) -> xr.Dataset:
    """The member's, with each site's own intercept, slopes and noise."""
    drawn, role = member.idata["posterior"].to_dataset(), fitted.labels.role
    lost = len(member.regression.hierarchy.component) and "offset" not in drawn
    if lost or not has_own_coefficients(member.regression, role) or f"{role}_intercept" in drawn:
        return drawn
    coefficients = member.coefficients(flat_draws(drawn)).swapaxes(0, 1)
    coefficients = coefficients.reshape(drawn.sizes["chain"], -1, *coefficients.shape[1:])
    own = site_variables(member.regression, coefficients, role)
    drawn = drawn.assign_coords({role: [*fitted.labels.sites, NEW_SITE]})
    return drawn.assign({name: (("chain", "draw", *d), x) for name, (d, x) in own.items()})


def log_likelihood(fitted: Fitted[object], member: Member) -> xr.Dataset:
    rows = fitted.shown_rows("The log likelihood")
    if "log_likelihood" in member.idata.children:  # Of a changed model, for all its rows.
        places = np.searchsorted(np.sort(fitted.training_rows("").position), rows.position)
        values = flat_draws(member.idata["log_likelihood"].to_dataset())["y"][:, places].T
        return by_draw(fitted, member, values, rows)
    family, drawn, parts = member.regression.family, fitted.predictor(member), []
    for chunk in rows.chunks(250):
        parameters = family.parameters(drawn.local(drawn.batch(chunk)))
        parts.append(family.log_density(chunk.target[:, None], *parameters).astype(np.float32))
    return by_draw(fitted, member, np.concatenate(parts), rows)


def replicated(
    fitted: Fitted[object], mixture: Mixture, like: Member, seed: int
) -> dict[str, xr.Dataset]:
    """The training targets, simulated at their own sites and as observed."""
    rows = fitted.shown_rows("Simulating the training targets")
    parts = [mixture.shuffled(outcome) for _, outcome in mixture.chunks(rows, seed)]
    observed = rows.target.astype(int if fitted.family.discrete else float)
    return {
        "posterior_predictive": by_draw(fitted, like, np.concatenate(parts), rows),
        "observed_data": xr.Dataset({"y": ("row", observed)}, row_coords(fitted.labels, rows)),
    }


def row_groups(fitted: Fitted[object], member: Member) -> dict[str, xr.Dataset]:
    groups = {"posterior": posterior(fitted, member).copy()}  # The user may change it.
    if not fitted.has_rows:
        return groups
    alone = Mixture([fitted.predictor(member)])
    groups["log_likelihood"] = log_likelihood(fitted, member)
    return groups | replicated(fitted, alone, member, fitted.seed + 1)


def by_draw(
    fitted: Fitted[object], like: Member, values: np.ndarray, rows: Observations
) -> xr.Dataset:
    """Values (row x draw) as ``y``, over a member's chains and draws."""
    sizes = {dim: like.idata["posterior"].sizes[dim] for dim in ("chain", "draw")}
    y = (("chain", "draw", "row"), values.T.reshape(*sizes.values(), len(rows)))
    coords = {dim: np.arange(size) for dim, size in sizes.items()}
    return xr.Dataset({"y": y}, coords | row_coords(fitted.labels, rows))


def row_coords(labels: Labels, rows: Observations) -> dict[str, np.ndarray | tuple]:
    """The user's labels, or the rows' positions if the labels repeat."""
    unique = len(set(rows.label.tolist())) == len(rows)
    sites = np.array([*labels.sites, NEW_SITE])[rows.site]
    return {"row": rows.label if unique else rows.position, f"{labels.role}_name": ("row", sites)}
