"""Effects in each level of one predictor, and the differences between the levels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from bayes_transfer.regression.design.estimability import NOT_ESTIMABLE
from bayes_transfer.regression.design.terms import PRODUCT
from bayes_transfer.regression.members import ModelOf
from bayes_transfer.regression.model.hierarchy import NONE
from bayes_transfer.regression.model.specification import COEFFICIENT_SCALE, Variation, Weights
from bayes_transfer.regression.results import effects
from bayes_transfer.regression.results.effects import Effects
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.selection.family import with_errors
from bayes_transfer.regression.variational.approximation import Approximation, Problem

MAX_LEVELS = 12


def levels(fitted: Fitted[object], by: Hashable) -> tuple[int, dict[str, np.ndarray]]:
    """The predictor's position in the schema, and the training rows of each of its levels."""
    rows, schema = fitted.training_rows("effects(by=)"), fitted.schema
    values = {j: effects.distinct_values(rows.values[:, j]) for j in fitted.design.terms.kept}
    usable = {
        str(schema.names[j]): j
        for j, own in values.items()
        if len(own) <= (MAX_LEVELS if schema.levels[j] else 2)
    }
    if str(by) not in usable or len(values) < 2:
        raise ValueError(
            f"by must name one of several predictors, and one with two values or a factor with up "
            f"to {MAX_LEVELS} levels, such as {list(usable)[:30]}; got {by!r}. Cut a number into "
            "classes with pd.cut, and fit again."
        )
    names = schema.levels[j := usable[str(by)]]
    return j, {
        names[int(x)] if names else f"{x:g}": rows.values[:, j] == x
        for x in np.unique(rows.values[:, j])
        if not np.isnan(x)
    }


def with_products(
    fitted: Fitted[object], by: Hashable, variation: Variation
) -> tuple[Problem, Approximation]:
    """The first member with all products of ``by``, under a prior as wide as a slope's.

    Without them the model would assume that the levels do not differ, and report it as found.
    """
    predictor, terms, rows = levels(fitted, by)[0], fitted.design.terms, fitted.training_rows("")
    regression = fitted.members[0].regression
    by_site = "noise_spread" in regression.hierarchy.name
    weights: Weights = "rows" if regression.weighted else "sites" if by_site else "equal"
    own = int(np.searchsorted(terms.kept, predictor))
    added = [(min(own, j), max(own, j), PRODUCT) for j in range(len(terms.kept)) if j != own]
    terms = terms.with_pairs(rows.values, [*map(tuple, terms.pairs.tolist()), *added])
    design = replace(fitted.design, terms=replace(terms, errors=np.zeros((0, 0))))
    problem = Problem(
        fitted.family, design, fitted.labels, rows, variation, regression.groups, weights=weights
    )
    products = [tuple(pair) in added for pair in terms.pairs[terms.pair].tolist()]
    columns = terms.n_main + np.flatnonzero(products)
    problem, fit = with_errors(problem, problem.fit(), np.r_[1 : terms.n_straight, columns])
    regression, hierarchy = fit.regression, fit.regression.hierarchy
    starts = regression.width * np.arange(regression.outputs)[:, None]
    places = starts + columns
    deviation, shrunk_by = hierarchy.deviation.copy(), hierarchy.shrunk_by.copy()
    deviation[places], shrunk_by[places] = deviation[starts] / COEFFICIENT_SCALE, NONE
    hierarchy = replace(hierarchy, deviation=deviation, shrunk_by=shrunk_by)
    return problem, fit.refined(replace(regression, hierarchy=hierarchy))


def table(
    fitted: Fitted[object], model_of: ModelOf | None, by: Hashable, prob: float
) -> pd.DataFrame:
    """The table of ``effects(by=)``, from a fit `with_products`."""
    predictor, masks = levels(fitted, by)
    rows, terms, found = fitted.training_rows(""), fitted.design.terms, {}
    pairs = terms.kept[terms.pairs[:, :2]]  # Two large factors get no product.
    crossed = np.isin(terms.kept[terms.encoding.source], pairs[(pairs == predictor).any(axis=1)])
    for name, among in masks.items():
        own = effects.effects(fitted, model_of, among)
        # Within one level, a term that does not vary has no effect to tell.
        x = terms.encoding.terms(rows.values[among][:, terms.kept])
        constant = ~(np.fmax.reduce(x) > np.fmin.reduce(x))[: len(own.term)]
        own = replace(own, note=np.where(constant | ~crossed, NOT_ESTIMABLE, own.note))
        found[name] = Effects(*(x[own.predictor != predictor] for x in vars(own).values()))
    for (first, a), (second, b) in combinations(list(found.items()), 2):
        drawn = {k: getattr(b, k) - getattr(a, k) for k in ("average", "new_site", "log_ratio")}
        note = np.where(a.note == NOT_ESTIMABLE, a.note, np.where(b.note == "", a.note, b.note))
        found[f"{second} - {first}"] = replace(a, **drawn, note=note)
    tables = {name: effects.table(fitted, own, prob) for name, own in found.items()}
    result = pd.concat(tables, names=[str(by)])
    return result.fillna({"note": ""})
