"""The regression as a PyMC model, and the way between its variables and the coefficients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bayes_transfer.inference.changes import Priors, replace_distribution
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.design.observations import NEW_GROUP
from bayes_transfer.regression.design.terms import ERROR, FAR, MEAN, STRAIGHT, Terms
from bayes_transfer.regression.model.families.base import Local, Tensor, namespace
from bayes_transfer.regression.model.hierarchy import LEAST_DISTANCE, NONE
from bayes_transfer.regression.model.specification import ADAPTED, NEW_SITE, Labels, Regression

# The dimension of each hyperparameter that has several elements.
_DIMENSIONS = {"relative_spread": "predictor", "basis_scale": "block", "spread": "source"}
# The dimensions of those of the model's data that have a value for each row.
_DATA_DIMS = {
    "terms": ("row", "column"),
    **dict.fromkeys(("target", "exposure", "row_site", "row_pattern", "row_group"), ("row",)),
}
# The variables that hold the other coefficients of a linear predictor, and their dimensions.
_SLOPES = {
    STRAIGHT: ("slope", "term"),
    0: ("basis_weight", "basis"),
    FAR: ("far_level", "far_value"),
    MEAN: ("site_mean_slope", "site_mean"),
    ERROR: ("slope_error", "error"),
}


class Variable(NamedTuple):
    """Some of the common coefficients: their ``places``, and the ``link`` that gives them."""

    name: str
    places: np.ndarray
    dims: tuple[str, ...]
    link: str = "identity"


class TermPrior(NamedTuple):
    """The user's prior for one slope per unit, with that term's position and standard deviation."""

    variable: str
    position: int
    scale: float
    distribution: pt.TensorVariable


@dataclass(frozen=True)
class Centring:
    """How ``offset`` is scaled, which changes no distribution but suits it to a sampler.

    A component with a ``share`` of 0 is non-centred, as suits one that the data say little about.
    With 1 it is centred. ``reference`` is its scale at the mode (Gorinova et al., 2020).
    """

    share: np.ndarray
    reference: np.ndarray

    def split(self, scale: Tensor, sites: int) -> tuple[Tensor, Tensor]:
        """The offsets' prior deviation, and the factor that makes up ``scale`` with it."""
        share = np.r_[np.tile(self.share, (sites, 1)), 0 * self.share[None]]
        relative = scale[:, None] / self.reference + 1e-12
        return relative**share, self.reference * relative ** (1 - share)


def common_variables(regression: Regression) -> list[Variable]:
    """The model's variables that make up the common coefficients."""
    places = np.arange(regression.n_linear).reshape(regression.outputs, -1)
    places, output = (places[0], ()) if regression.outputs == 1 else (places, ("output",))
    variables = [Variable("intercept", places[..., 0], output)]
    for kind, (name, dim) in _SLOPES.items():
        own = places[..., 1:][..., regression.kinds[1:] == kind]
        variables.append(Variable(name, own, (*output, dim)))
    if regression.family.noisy:
        variables.append(Variable("noise", np.array(regression.n_linear), (), "log"))
        variables.append(Variable("noise_trend", np.array(regression.n_linear + 1), ()))
    for place, shape in enumerate(regression.family.shapes, regression.first_shape):
        variables.append(Variable(shape.name, np.array(place), (), shape.link))
    return [variable for variable in variables if variable.places.size]


def hyperparameter_dims(name: str, role: str) -> tuple[str, ...]:
    dimension = role if name == "departure" else _DIMENSIONS.get(name)
    return (dimension,) if dimension else ()


def coordinates(regression: Regression, terms: Terms, labels: Labels) -> dict[str, Sequence]:
    """The labels of every dimension but the rows and the groups."""
    hierarchy, names = regression.hierarchy, np.array(terms.names(labels.schema))
    own = names[regression.columns[1:]]
    coords = {
        labels.role: [*labels.sites, NEW_SITE],
        "column": names,
        **{dim: own[regression.kinds[1:] == kind] for kind, (_, dim) in _SLOPES.items()},
        "component": hierarchy.component,
        "coefficient": range(0 if hierarchy.root is None else len(hierarchy.mean)),
        "output": regression.family.outputs if regression.outputs > 1 else [],
        **{dim: hierarchy.label[hierarchy.places(name)] for name, dim in _DIMENSIONS.items()},
    }
    return {dim: [*map(str, values)] for dim, values in coords.items() if len(values)}


def term_priors(
    priors: Priors, regression: Regression, terms: Terms, labels: Labels
) -> dict[str, TermPrior]:
    """Those of the user's ``priors`` that are named as ``slope[dose]``, for a term that it has."""
    if not (named := [name for name in priors if str(name).startswith("slope[")]):
        return {}
    names, columns = terms.names(labels.schema), regression.columns[1 : regression.n_straight]
    known = {f"slope[{names[column]}]": column for column in range(1, terms.n_straight)}
    if regression.outputs > 1:
        raise ValueError(
            f"priors names {named}, but each term has {regression.outputs} slopes in the family "
            f"{regression.family.name!r}. Give a prior for 'slope', or name another family."
        )
    if unknown := [name for name in named if name not in known]:
        raise ValueError(f"priors names {unknown}, which is none of {list(known)[:40]}.")
    return {
        name: TermPrior(
            name.replace("/", " per "),  # PyMC allows no slash in a name.
            int(np.searchsorted(columns, known[name])),
            float(terms.encoding.scale[known[name] - 1]),
            priors[name],
        )
        for name in named
        if known[name] in columns
    }


def site_coefficients(
    regression: Regression, centring: Centring, draws: Mapping[str, Tensor], sites: int
) -> tuple[Tensor, Tensor]:
    """The common coefficients, and the sites' scaled offsets, as `Hierarchy.by_site` takes them.

    Each of ``draws`` is one of the model's free variables with a leading axis.
    """
    variables, hierarchy = common_variables(regression), regression.hierarchy
    parts = [_linked(draws[v.name], v.link).reshape((-1, v.places.size)) for v in variables]
    order = np.argsort(np.concatenate([variable.places.ravel() for variable in variables]))
    common = namespace(*parts).concatenate(parts, axis=1)[:, order]
    if not len(hierarchy.component):
        return common, np.zeros((sites + 1, 1, 0))
    factor = centring.split(_products(regression, draws, hierarchy.scaled_by), sites)[1]
    return common, (factor * draws["offset"]).transpose(1, 0, 2)


def has_own_coefficients(regression: Regression, role: str) -> bool:
    """Whether the model has `site_variables`. All members of an adapted fit have them."""
    return bool(len(regression.hierarchy.component)) or role == ADAPTED


def site_variables(
    regression: Regression, coefficients: Tensor, role: str
) -> dict[str, tuple[tuple[str, ...], Tensor]]:
    """Each site's own intercept, slopes and noise with their dimensions, from (..., site, all)."""
    found = {}
    for name, places, dims, link in common_variables(regression):
        if has_own_coefficients(regression, role) and name in ("intercept", "slope", "noise"):
            found[f"{role}_{name}"] = (role, *dims), unlinked(coefficients[..., places], link)
    return found


def model_data(regression: Regression, batch: Batch, width: int) -> dict[str, np.ndarray]:
    """The values of the model's `pm.Data` for some rows. ``width`` is that of the whole design."""
    rows, gaps, columns = batch.rows, batch.gaps, regression.columns
    terms = np.zeros((len(rows), width))
    terms[:, columns] = batch.x
    entries = np.r_[np.c_[gaps.entries[:, 0], columns[gaps.entries[:, 1:]]], [[0, 0, 0]]]
    target = np.nan_to_num(rows.target, nan=0 if regression.family.discrete else 0.5)
    data = {
        "terms": terms,
        "target": target.astype(int if regression.family.discrete else float),
        "row_site": rows.site.astype(int),
        "row_pattern": gaps.pattern,
        "pattern_site": gaps.pattern_site.astype(int),
        "gap_entries": entries,
        "gap_covariance": np.r_[gaps.covariance, 0.0],
    }
    if regression.family.link == "log" or regression.family.trials:
        data["exposure"] = rows.exposure.astype(float)
    return data | ({"row_group": rows.group} if regression.groups else {})


def build_model(
    regression: Regression,
    centring: Centring,
    data: Mapping[str, np.ndarray],
    coords: Mapping[str, Sequence],
    role: str,
    term_priors: Mapping[str, TermPrior],
) -> pm.Model:
    """A regression whose coefficients differ between sites::

        intercept, slope ~ Normal, wide             spreads and scales ~ LogNormal
        basis_weight     ~ Normal(0, basis_scale)   for each curve and interaction
        far_level        ~ Normal, wide             for far values that are off the line
        site_mean_slope  ~ Normal(0, site_mean_scale * its own scale)
        slope_error      ~ Normal(0, 1)             for noise that the likelihood understates

        site's intercept ~ Normal(intercept, intercept_spread)
        site's slope     ~ Normal(slope, slope_spread * relative_spread[predictor])
        site's log noise ~ Normal(log noise, noise_spread)

        y ~ family(terms @ site's coefficients + group's intercept, site's noise)

    The sites' departures from the common coefficients are the scaled ``offset``. The last site has
    no rows, and stands for a new one. A row's missing values are integrated out: ``terms`` holds
    their expectations, and their covariance adds to the variance of the linear predictor.

    In an adapted fit, the common coefficients are jointly normal as an earlier fit left them, and
    ``common_offset`` is their standardised form. ``spread`` holds that fit's spreads, and
    ``earlier_rows`` stands for the site's rows in former adaptations.
    """
    hierarchy, family, sites = regression.hierarchy, regression.family, len(coords[role]) - 1
    with pm.Model(coords=coords) as model:
        model.add_coord("row", length=len(data["terms"]))
        given = {name: pm.Data(name, x, dims=_DATA_DIMS.get(name)) for name, x in data.items()}
        draws = {}
        for name, places in hierarchy.variables.items():
            places = places if name == "spread" else places[0]
            prior = np.log(hierarchy.median[places]), hierarchy.width[places]
            own = hyperparameter_dims(name, role) or None
            draws[name] = pm.LogNormal(name, *prior, dims=own)[None]
        if hierarchy.root is not None:
            white = pm.Normal("common_offset", dims="coefficient")
            joint = hierarchy.mean + hierarchy.deviation * pt.dot(hierarchy.root, white)
        for name, places, dims, link in common_variables(regression):
            deviation = hierarchy.deviation[places]
            if (shrunk_by := hierarchy.shrunk_by[places]).max() != NONE:
                factor = _products(regression, draws, shrunk_by.reshape(-1, 1))
                deviation = deviation * factor.reshape(places.shape)
            share = partial(pm.LogitNormal, default_transform=pm.distributions.transforms.logodds)
            kind = {"identity": pm.Normal, "log": pm.LogNormal, "logit": share}[link]
            if hierarchy.root is not None:
                value = unlinked(joint[places], link)
                draws[name] = pm.Deterministic(name, value, dims=dims or None)[None]
            elif name == "slope" and term_priors:
                draws[name] = _slopes(hierarchy.mean[places], deviation, term_priors)[None]
            else:
                draws[name] = kind(name, hierarchy.mean[places], deviation, dims=dims or None)[None]
        if len(hierarchy.component):
            scale = _products(regression, draws, hierarchy.scaled_by)
            deviation = centring.split(scale, sites)[0][0]
            if "departure" in draws:
                distance = LEAST_DISTANCE + model["departure"][:, None]
                deviation *= distance ** (1.0 * hierarchy.distant)
            draws["offset"] = pm.Normal("offset", 0, deviation, dims=(role, "component"))[None]
        common, departures = site_coefficients(regression, centring, draws, sites)
        if len(hierarchy.component):
            coefficients = hierarchy.by_site(common, departures)[:, 0]
        else:
            coefficients = pt.repeat(common, sites + 1, axis=0)
        for name, (dims, values) in site_variables(regression, coefficients, role).items():
            pm.Deterministic(name, values, dims=dims)
        if (earlier := regression.earlier_rows) is not None:
            model.add_coord("earlier_row", length=len(earlier))
            fitted = pt.dot(earlier[:, :-1], coefficients[0])
            pm.Normal("earlier_rows", fitted, observed=earlier[:, -1], dims="earlier_row")

        local = _local(regression, coefficients, given, len(coords["column"]))
        by_row = ("row", "class") if family.classes else "row"
        pm.Deterministic("expected", family.mean(local), dims=by_row)
        likelihood = family.distribution(*family.parameters(local))
        model.register_rv(likelihood, "y", observed=given["target"], dims=("row",))
    for term in term_priors.values():
        model = replace_distribution(model, term.variable, term.distribution)
    return model


def _slopes(mean: np.ndarray, deviation: Tensor, priors: Mapping[str, TermPrior]) -> Tensor:
    """``slope``, made of a variable for each term with a prior of its own, and one for the rest."""
    model, slopes = pm.modelcontext(None), pt.zeros(len(mean))
    if len(others := np.setdiff1d(np.arange(len(mean)), [p.position for p in priors.values()])):
        model.add_coord("other_term", [model.coords["term"][i] for i in others])
        rest = pm.Normal("other_slope", mean[others], deviation[others], dims="other_term")
        slopes = slopes[others].set(rest)
    for name, position, scale, _ in priors.values():
        slopes = slopes[position].set(scale * pm.Normal(name))
    return pm.Deterministic("slope", slopes, dims="term")


def _local(
    regression: Regression, coefficients: Tensor, data: dict[str, Tensor], width: int
) -> Local:
    """Evaluate the rows in PyTensor, as `Regression.local` does in NumPy."""
    x, own = data["terms"][:, regression.columns], coefficients[data["row_site"]]
    pattern, first, second = (data["gap_entries"][:, i] for i in range(3))
    linear, variance, site = [], [], data["pattern_site"][pattern]
    for columns in map(regression.output, range(regression.outputs)):
        linear.append((x * own[:, columns]).sum(axis=1))
        slopes = coefficients[:, columns] @ np.eye(width)[regression.columns]
        parts = data["gap_covariance"] * slopes[site, first] * slopes[site, second]
        totals = pt.zeros_like(data["pattern_site"], dtype=parts.dtype)[pattern].inc(parts)
        variance.append(totals[data["row_pattern"]])
    if regression.groups:
        median, prior_width = regression.group_prior
        spread, group = pm.LogNormal("group_spread", median, prior_width), data["row_group"]
        offsets = pm.Normal("group_offset", dims=group_dims(regression))
        effects = spread * offsets.reshape((regression.groups, -1))[pt.maximum(group, 0)]
        linear = [value + (group >= 0) * effects[:, j] for j, value in enumerate(linear)]
        variance = [value + pt.eq(group, NEW_GROUP) * spread**2 for value in variance]
    log_noise = 0.0
    if regression.family.noisy:
        trend = coefficients[-1, regression.n_linear + 1] * regression.trend(x, pt)
        log_noise = own[:, regression.n_linear] + trend
    places = range(regression.first_shape, len(regression.hierarchy.mean))
    shapes = [coefficients[-1, place] for place in places]
    relative = regression.log_relative(x, pt)
    return Local(linear, variance, log_noise, shapes, data.get("exposure", 1.0), pt, relative)


def group_dims(regression: Regression) -> tuple[str, ...]:
    return ("group", "output")[: 1 + (regression.outputs > 1)]


def unlinked(values: Tensor, link: str) -> Tensor:
    xp = namespace(values)
    return values if link == "identity" else (xp.exp if link == "log" else xp.sigmoid)(values)


def _linked(values: Tensor, link: str) -> Tensor:
    if link == "identity":
        return values
    xp = namespace(values)
    return xp.log(values) if link == "log" else xp.log(values) - xp.log1p(-values)


def _products(regression: Regression, draws: Mapping[str, Tensor], places: np.ndarray) -> Tensor:
    """For each row of ``places``, the product of those hyperparameters (draw x row)."""
    variables = regression.hierarchy.variables.items()
    values = [draws[name].reshape((-1, len(own))) for name, own in variables]
    values = namespace(*values).concatenate([*values, 0 * values[0][:, :1] + 1], axis=1)
    return values[:, places[:, 0]] * (values[:, places[:, 1]] if places.shape[1] > 1 else 1)


def with_mean(model: pm.Model, classes: int) -> pm.Model:
    """Add ``predicted``: the mean of ``y`` as it now is, or its classes' probabilities.

    It is ``expected`` unless the user has given ``y`` a distribution whose mean PyMC knows.
    """
    from pymc.distributions.moments.means import mean

    y = model["y"]
    if classes:
        targets = (pt.full_like(model["row_site"], c) for c in range(classes))
        logs = [pm.logp(y, target, warn_rvs=False) for target in targets]
        predicted = pt.exp(pt.stack(logs, axis=-1))
    else:
        try:
            predicted = mean(y)
        except NotImplementedError:
            predicted = model["expected"]
    pm.Deterministic("predicted", predicted.copy(), model=model)
    return model
