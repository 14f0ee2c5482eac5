"""The predictions of an estimator that needs no site's name for them."""

from typing import Unpack

import numpy as np
import xarray as xr

from bayes_transfer.data import columns
from bayes_transfer.diagnostics.site_validation import Validation
from bayes_transfer.regression.design.observations import PerRow, Sizes
from bayes_transfer.regression.estimator import TableEstimator
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike


class OneSiteEstimator[Findings, Checks](TableEstimator[Findings, Checks]):
    """An invariant fit predicts at a new environment, and an adapted one at its own site."""

    def predict(self, X: TableLike, **sizes: Unpack[Sizes]) -> np.ndarray:
        """The expected target of each row, or its most probable class."""
        return self._query(X, sizes).predicted()

    def predict_interval(
        self, X: TableLike, prob: float = 0.9, **sizes: Unpack[Sizes]
    ) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, from `predict_draws`.

        A regressor's interval is for the target of a new row. A classifier's is for each class's
        probability, and is also over ``class``.
        """
        return self._query(X, sizes).interval(prob)

    def predict_draws(self, X: TableLike, **sizes: Unpack[Sizes]) -> xr.Dataset:
        """``expected`` and ``outcome`` over ``(draw, sample)``; a classifier's also over ``class``.

        One draw is one state of the site for all rows, under the ``member`` that it names. So
        ``draws["outcome"].mean("sample")`` is the distribution of the site's mean.
        """
        return self._query(X, sizes).draws()

    def score(
        self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None, **sizes: Unpack[Sizes]
    ) -> float:
        """R², or the share of classes predicted rightly, over the rows that have a target."""
        return self._query(X, sizes).score(y, sample_weight)

    def validate(
        self,
        X: TableLike,
        y: ColumnLike,
        environment: ColumnLike = None,
        *,
        prob: float = 0.9,
        **per_row: Unpack[PerRow],
    ) -> Validation:
        """The quality of predictions for rows that the fit has not seen, by their environment.

        Returns
        -------
        pandas.DataFrame
            Each environment's error or AUC, calibration slope, observed over expected and coverage,
            with intervals. Its ``next_site`` is the range for the next, and it has `plot_forest`.
        """
        group = per_row.pop("group", None)
        query, sites = self._query(X, per_row), np.array("all")
        if environment is None and self._state.named.get("site") in query.given.frame.columns:
            environment = self._state.named["site"]
        if environment is not None:
            given = query.given.column(environment, "environment")
            codes, names = columns.encode(given, "The environment")
            sites = np.array([*names, "(unknown)"])[codes]
        return query.validate(y, sites, group, prob)

    def model_data(
        self, X: TableLike, *, member: int = 0, **sizes: Unpack[Sizes]
    ) -> dict[str, np.ndarray]:
        """What ``pm.set_data`` needs to put these rows into `model_`.

        It serves every member too, unless values are missing: each fills them in from its own
        predictors, so pass its position in `members_`.
        """
        query = self._query(X, sizes)
        return query.fitted.model_data(query.rows, query.fitted.members[member])

    def sample_posterior_predictive(
        self, X: TableLike | None = None, *, random_state: Seed = None, **sizes: Unpack[Sizes]
    ) -> xr.DataTree:
        """Simulate ``y`` over ``row`` from the stack: for ``X``, or for the training rows.

        Without ``X``, ``observed_data`` is there too. A classifier's ``y`` is the position in
        ``classes_``. By default the draws follow from the fit's seed.
        """
        return self._simulate(None if X is None else self._query(X, sizes), random_state)
