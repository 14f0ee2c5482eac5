"""Rows to predict, and their predictions as labelled arrays."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import columns, validation
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.diagnostics.site_validation import Predictions, Validation, validate_sites
from bayes_transfer.regression.design.observations import (
    Observations,
    Sizes,
    check_exposure,
    check_trials,
    given_columns,
)
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.prediction import Mixture
from bayes_transfer.runtime import memory
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike

# Rows that would all share a value with less chance than this are taken to have been given it.
_CHANCE = 0.001


@dataclass(frozen=True)
class Query:
    """Rows as the user gave them and as numbers, with the fit and the draws that predict them."""

    fitted: Fitted[object]
    mixture: Mixture
    given: NewRows
    rows: Observations

    def mean(self) -> np.ndarray:
        """The expected target, or each class's probability."""
        return self.mixture.mean(self.rows)

    def predicted(self) -> np.ndarray:
        """The expected target, or the most probable class."""
        classes = self.fitted.classes
        return np.array(classes)[self.mean().argmax(axis=1)] if classes else self.mean()

    def interval(self, prob: float) -> xr.Dataset:
        found = self.mixture.interval(self.rows, prob := validation.probability("prob", prob))
        named = zip(("mean", "lower", "upper"), found, strict=True)
        variables = {name: (("sample", "class")[: x.ndim], x) for name, x in named}
        return xr.Dataset(variables, self._coords, {"prob": prob})

    def draws(self) -> xr.Dataset:
        mixture, classes = self.mixture, np.array(self.fitted.classes or [])
        names = mixture.shuffled(mixture.names[None])[0]
        width = 8 * max(len(classes), 1) + classes.itemsize
        memory.check_draws(len(self.rows), len(names) * width)
        chunks = (
            [*map(mixture.shuffled, (mean, classes[y.astype(int)] if len(classes) else y))]
            for mean, y in mixture.chunks(self.rows, self.fitted.seed)
        )
        expected, outcome = (x.swapaxes(0, 1) for x in memory.joined(chunks, len(self.rows)))
        dims = ("draw", "sample", "class")
        variables = {"expected": (dims[: expected.ndim], expected), "outcome": (dims[:2], outcome)}
        coords = self._coords | {"draw": np.arange(len(names)), "member": ("draw", names)}
        return xr.Dataset(variables, coords)

    def labelled(self, drawn: np.ndarray, name: str) -> xr.DataArray:
        """Label draws that are row x draw, and perhaps by class."""
        dims, coords = ("draw", "sample", "class"), {"draw": np.arange(drawn.shape[1])}
        return xr.DataArray(drawn.swapaxes(0, 1), self._coords | coords, dims[: drawn.ndim], name)

    def held_fixed(self) -> list[Hashable]:
        """The predictors with a term for the sites' means that seem to be set to one value."""
        terms, schema, found = self.fitted.design.terms, self.fitted.schema, []
        first = terms.encoding.terms(self.rows.values[:1, terms.kept])[0]
        for own in np.unique(terms.encoding.owner[terms.means.columns - 1]):
            values, j = self.rows.values[:, terms.kept[own]], terms.kept[own]
            # Of two values, one that lies z standard deviations out has the share 1 / (1 + z²).
            squares = (first[terms.encoding.owner == own] ** 2).sum()
            share = 1 / (1 + squares) if "balance" in schema.details[j] else 0.5
            if np.ptp(values) == 0 and share ** len(values) < _CHANCE:
                found.append(schema.names[j])
        return found

    def with_target(self, y: ColumnLike) -> Self:
        target = self.given.target(y, self.fitted.classes)
        return replace(self, rows=replace(self.rows, target=target))

    def score(self, y: ColumnLike, sample_weight: ColumnLike) -> float:
        from sklearn.metrics import accuracy_score, r2_score

        target, mean = self.with_target(y).rows.target, self.mean()
        known, weights = ~np.isnan(target), paired(sample_weight, self.given.given, "sample_weight")
        weights = None if weights is None else np.asarray(weights)[known]
        if mean.ndim == 1:
            return float(r2_score(target[known], mean[known], sample_weight=weights))
        return float(accuracy_score(target[known], mean[known].argmax(1), sample_weight=weights))

    def validate(
        self, y: ColumnLike, site: np.ndarray, group: ColumnLike, prob: float
    ) -> Validation:
        """Score the rows whose target is known, grouped by the name of their ``site``."""
        fitted, rows = self.fitted, self.with_target(y).rows.labelled
        if not len(rows):
            raise ValueError("No row has a target, so there is nothing to validate. Pass y.")
        chunks = self.mixture.chunks(rows, None if fitted.classes else fitted.seed)
        found = Predictions.of(rows.target, chunks, validation.probability("prob", prob))
        groups, rng = None, np.random.default_rng(fitted.seed + 1)
        if group is not None:
            codes, _ = columns.encode(self.given.column(group, "group"), "The group")
            groups = codes[rows.position]
        sites = np.broadcast_to(site, len(self.rows))[rows.position]
        names = pd.Series(sites, name=fitted.labels.role)
        return validate_sites(found, names, groups, fitted.classes, prob, rng)

    @property
    def _coords(self) -> dict[str, np.ndarray | tuple[str, np.ndarray]]:
        classes = self.fitted.classes
        return self.given.coords | ({"class": np.array(classes)} if classes else {})


def as_numbers(
    fitted: Fitted[object], new: NewRows, site: np.ndarray | int, sizes: Sizes
) -> Observations:
    """The rows at ``site``, with their far values treated as in training."""
    terms, values = fitted.design.terms, np.full((len(new.frame), len(fitted.schema.names)), np.nan)
    values[:, terms.kept] = fitted.schema.select(terms.kept).values(new.frame)
    exposure = row_sizes(fitted, new, given_columns(sizes, Sizes))
    return terms.far.applied(Observations.of(values, site, exposure=exposure, label=new.labels))


def row_sizes(
    fitted: Fitted[object], new: NewRows, given: dict[str, ColumnLike], needed: bool = False
) -> np.ndarray:
    """Each row's exposure or, for successes, its trials. Unless ``needed``, they default to one."""
    name = "trials" if fitted.family.trials else "exposure"
    for other in given:
        if not (fitted.exposed and other == name):
            raise ValueError(f"The fit had no `{other}`. Pass it to fit too, or leave it out here.")
    if (size := given.get(name)) is None and fitted.named.get(name) in new.frame.columns:
        size = fitted.named[name]
    if size is None:
        if fitted.exposed and needed:
            raise ValueError(f"The fit had `{name}`. Pass it here too: one per row, or a column.")
        if fitted.exposed:
            one = "trial" if fitted.family.trials else "unit of it"
            warn(
                f"The fit had `{name}` and these rows have none, so their predictions are for one "
                f"{one}. Pass `{name}`: a number, one per row, or a column."
            )
        return np.ones(len(new.frame))
    if np.isscalar(size) and not isinstance(size, str):
        size = np.full(len(new.frame), size)
    values = columns.numbers(new.column(size, name), f"The {name}")
    if fitted.family.trials:
        check_trials(values, new.labels)
    check_exposure(values, new.labels)
    return values
