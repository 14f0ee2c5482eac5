"""The fits that ``adapt`` returns."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from bayes_transfer.adaptation import fitting, reporting, rows
from bayes_transfer.adaptation.fitting import Findings
from bayes_transfer.data import columns, validation
from bayes_transfer.data.columns import Schema
from bayes_transfer.diagnostics.pages import png
from bayes_transfer.inference.changes import Changes
from bayes_transfer.multitask.checks import Checks
from bayes_transfer.regression.design.observations import PerRow, Sizes, given_columns
from bayes_transfer.regression.design.terms import estimability
from bayes_transfer.regression.estimator import Classifier, Regressor, TableEstimator
from bayes_transfer.regression.model.specification import ADAPTED
from bayes_transfer.regression.one_site import OneSiteEstimator
from bayes_transfer.regression.results.effects import Drawn, Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.queries import Query
from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class AdaptedEstimator(OneSiteEstimator[Findings, Checks]):
    """The base of `AdaptedRegressor` and `AdaptedClassifier`, which document it."""

    _role, _findings = ADAPTED, Findings

    def fit(self, X: TableLike, y: ColumnLike) -> NoReturn:
        """An adapted fit comes from ``adapt`` alone, so this raises an error."""
        raise TypeError(
            "An adapted fit cannot be fitted afresh. Call adapt(X, y) on the earlier fit to start "
            "again, or on this one to add rows of the same site."
        )

    def effects(self, prob: float = 0.9, *, by: Hashable = None) -> pd.DataFrame:
        """As `InvariantRegressor.effects`, but at this site, and averaged over its rows.

        The ``note`` is ``"borrowed"`` where a predictor does not vary in those rows.
        """
        if by is not None:
            raise ValueError("effects(by=) fits again, which needs the rows of the earlier sites.")
        return super().effects(prob)

    def summary(self) -> reporting.Summary:
        """What was borrowed, and the effects: a string, with its tables as attributes."""
        return reporting.summarise(self._state, self._site_checks(), self._effects())

    def check_site(self, prob: float = 0.9) -> pd.DataFrame:
        """Leave-one-out predictive checks, with the columns of `MultiTaskRegressor.check_tasks`."""
        return self._site_checks().table(self._state, validation.probability("prob", prob))

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """The site's leave-one-out coverage, against the probability of the interval."""
        from bayes_transfer.multitask.reporting import plot_coverage

        return plot_coverage(self._state, self._site_checks(), ax)

    def report(self, path: PathLike, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: what was borrowed, the effects and the checks."""
        from bayes_transfer.multitask.reporting import plot_coverage
        from bayes_transfer.regression.results.plots import write_report

        _, prob = self._state, validation.probability("prob", prob)
        writable_path(path)
        fitted, checks, drawn = self._without_rows()
        assert drawn is not None
        write_report(
            path,
            fitted,
            drawn,
            prob,
            template="adapted.html",
            title=f"Adapted {'regression' if fitted.classes is None else 'classification'}",
            favourable=self.vague_weight_ < 0.5,
            paragraphs=reporting.summarise(fitted, checks, drawn[0]).paragraphs,
            checks=checks.table(fitted, prob).iloc[0],
            coverage=png(plot_coverage(fitted, checks, None, shown=False).figure),
        )

    def _query(self, X: TableLike, sizes: Sizes, task: ColumnLike = None) -> Query:
        fitted = self._state
        query = super()._query(_with_columns(fitted.schema, X, fitted.unmeasured)[0], sizes)
        return replace(query, rows=query.rows.at(0))

    def _site_checks(self) -> Checks:
        return self._stored("checks", Checks, lambda fitted: fitted.findings.checks)

    def _effects(self) -> Effects:
        return self._stored("effects", Effects, fitting.mixed_effects)

    def _profiles(self) -> Profiles:
        return self._stored("profiles", Profiles, fitting.mixed_profiles)

    def _without_rows(self, saving: bool = False) -> tuple[Fitted[Findings], Checks, Drawn | None]:
        fitted, checks, drawn = super()._without_rows(saving)
        return replace(fitted, findings=replace(fitted.findings, checks=checks)), checks, drawn

    def _adopt(self, fitted: Fitted[Findings], changes: Changes | None = None) -> Self:
        super()._adopt(fitted, changes)
        self.vague_weight_ = fitting.vague_weight(fitted)
        self.borrowed_rows_ = fitted.findings.borrowed
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        return reporting.describe_borrowing(self._state), reporting.weights(self._state)


class AdaptedRegressor(AdaptedEstimator, Regressor):
    """The fit for one site that ``adapt`` makes from an earlier regressor and the site's rows.

    Its prior is a mixture: the earlier fit's posterior for a new site, the same with a free level
    and noise, and a vague part. All predictions and effects are for this site. Its parameters
    are those of the earlier fit.

    Attributes
    ----------
    vague_weight_ : float
        The posterior probability of the vague part, under which nothing is borrowed.
    borrowed_rows_ : float
        How many more local rows the vague part would need, to predict as precisely as this fit.
    members_ : list
        The parts of the mixture. Each has a ``name``, a ``weight``, a ``model`` and its ``idata``.
    model_ : pymc.Model
        That of the most probable part with all predictors. The site's coefficients are
        ``site_intercept`` and ``site_slope``, at the site ``"local"``.
    idata_ : xarray.DataTree
    family_ : str

    Examples
    --------
    >>> local = bt.load("network.nc").adapt(X_local, y_local)  # doctest: +SKIP
    >>> local.predict_interval(X_new, prob=0.9)  # doctest: +SKIP
    """


class AdaptedClassifier(AdaptedEstimator, Classifier):
    """`AdaptedRegressor` for classes. It has the earlier fit's ``classes_``, seen here or not."""

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Probabilities (sample x class) at this site; columns follow ``classes_``."""
        return self._query(X, {}).mean()


def adapted(
    estimator: TableEstimator,
    X: TableLike,
    y: ColumnLike,
    per_row: PerRow,
    vague: float,
    rng: np.random.Generator,
) -> AdaptedEstimator:
    """See `TableEstimator.adapt`."""
    state, options = estimator._state, estimator._options()
    vague = validation.within("vague", vague, 0, 1)
    if state.caveat:
        raise ValueError(
            "This fit's file is too old to adapt, since it holds no posterior for a new site. Ask "
            "for the earlier sites to be fitted and saved again with this release."
        )
    if estimator._changes.structural or state.idata["posterior"].attrs["inference"] == "map":
        raise ValueError(
            "adapt needs a posterior of the default model, and this fit was made with model= or "
            "inference='map'. Fit again without that, or see bt.learn_prior."
        )
    earlier, schema = state.rounded(None, saving=False)[0].for_new_rows, state.schema
    X, absent = _with_columns(schema, X, schema.names)
    used = [schema.names[j] for j in earlier.design.terms.kept]
    if lacking := [name for name in used if name in absent]:
        known = [*schema.names, *state.named.values()]
        others = [name for name in columns.as_frame(X)[0].columns if name not in known]
        text = f"X lacks the columns {lacking[:10]}" + f", and has {others[:10]}" * bool(others)
        if lacking == used:
            raise ValueError(f"{text}. Give its columns the earlier fit's names.")
        warn(f"{text}. Those that it lacks are taken as never measured here. Check the spelling.")
    with warnings.catch_warnings(action="ignore", category=columns.ExtrapolationWarning):
        new = estimator._new_rows(X)
    if (site := earlier.named.get("site")) in new.frame and new.frame[site].nunique() > 1:
        raise ValueError(
            f"{site!r} names several sites, whose differences would enter the effects. Adapt to "
            "each site's rows in turn, or remove that column if they are all of one site."
        )
    local = rows.read(earlier, new, y, given_columns(per_row, PerRow), estimator.screen)
    if earlier.adapted:
        notes = earlier.findings.notes
    elif state.rows is None:
        notes = estimator._effects().note
    else:
        notes = estimability(state.design.terms, state.rows, bool(state.classes))
    kind = AdaptedClassifier if is_classifier(estimator) else AdaptedRegressor
    names = set(kind._get_param_names()) - {"priors", "model"}
    fit = kind(**{name: getattr(estimator, name) for name in names})
    return fit._adopt(fitting.adapt(earlier, notes, local, vague, estimator.screen, options, rng))


def _with_columns(schema: Schema, X: TableLike, names: Iterable) -> tuple[TableLike, list]:
    """``X`` with an empty column for each of ``names`` that it lacks, and which those are."""
    frame, named = columns.as_frame(X)
    absent = [name for name in names if named and schema.named and name not in frame.columns]
    return (frame.reindex(columns=[*frame.columns, *absent]) if absent else X), absent
