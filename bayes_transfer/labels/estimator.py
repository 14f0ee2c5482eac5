"""`PredictedLabels`: it validates, samples the model of the true classes, and labels results."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.diagnostics.pages import write_page
from bayes_transfer.diagnostics.summaries import interval, listed
from bayes_transfer.estimator.base import Contents
from bayes_transfer.estimator.bayesian import BayesianEstimator
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Recipe
from bayes_transfer.inference.sampling import check_of, infer
from bayes_transfer.labels import reporting, saving, sheets
from bayes_transfer.labels.audits import check_evidence, class_array, read_audit
from bayes_transfer.labels.batch import Batch
from bayes_transfer.labels.covariates import Covariate, read_covariates, read_groups
from bayes_transfer.labels.draws import ASSURANCE, TrueClasses
from bayes_transfer.labels.model import build_model
from bayes_transfer.labels.predictions import read_predictions
from bayes_transfer.runtime import formats, memory
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.types import ColumnLike, TableLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The variables that a changed model must keep.
_NEEDS = ("expected", "audit", "unnamed")


@dataclass(frozen=True)
class Fitted:
    idata: xr.DataTree
    seed: int
    batch: Batch


@with_constructor
class PredictedLabels(BayesianEstimator[Fitted]):
    """The true classes of a batch, given any classifier's predictions and an audit of some rows.

    Counts, effects and accepted predictions all summarise the same draws of each row's class.

    Parameters
    ----------
    priors, model, draws, tune, chains, target_accept, device, progressbar, random_state
        As in `FewShotClassifier`.
    inference
        ``"nuts"``, which is the default, ``"hmc"`` or ``"pymc"``.

    Attributes
    ----------
    classes_ : ndarray
        The classifier's, and then those that only the audit names.
    blank_ : pandas.Index
        The rows of the audit that were left blank or marked as unsure.
    model_ : pymc.Model
    idata_ : xarray.DataTree

    Examples
    --------
    >>> labels = PredictedLabels().fit(predicted, audit, frame[["site"]])  # doctest: +SKIP
    >>> labels.count(by="site")  # doctest: +SKIP
    """

    _methods = ("auto", "nuts", "hmc", "pymc")

    def fit(
        self,
        predictions: TableLike | ColumnLike,
        audit: PerSample | None = None,
        covariates: TableLike | ColumnLike | None = None,
    ) -> Self:
        """Learn from the audit how the classifier errs.

        Parameters
        ----------
        predictions
            A label for each row, or probabilities with a column for each class.
        audit
            The true classes of a random sample of the rows, or of one from `audit_sheet`. It has an
            entry for each row, with None where nobody checked, or is a Series or mapping whose keys
            name some rows. It may name classes that the classifier lacks.
        covariates
            Whatever the results will be split by or related to. The errors may depend on it.
        """
        scored, classes, index = read_predictions(predictions)
        plain = isinstance(predictions, np.ndarray | list | pd.Categorical)
        if (
            plain
            and isinstance(covariates, pd.DataFrame | pd.Series)
            and len(covariates) == len(index)
        ):
            index = covariates.index  # Only they name the rows.
        rows, samples = pd.Series(0, index), index.to_flat_index()
        checked, known = read_audit(audit, rows, classes), read_covariates(covariates, rows)
        checked.announce(samples)
        return self._fit(Batch(scored, checked, samples, known))

    def count(self, prob: float = 0.9, by: ColumnLike | None = None) -> xr.Dataset:
        """How many rows belong to each class: ``mean``, ``lower`` and ``upper``.

        They are over ``class``, or over ``(group, class)`` if ``by`` names a covariate or gives
        each row's group. The attribute ``assumes`` says what they rest on.
        """
        prob = validation.probability("prob", prob)
        drawn = self.count_draws(by)["predictions"].to_dataset()
        return reporting.summarise(drawn["count"][0], prob).assign_attrs(drawn.attrs)

    def count_draws(self, by: ColumnLike | None = None) -> xr.DataTree:
        """The posterior, with the joint draws of ``count`` in the group ``predictions``.

        If the model does not yet give each group of ``by`` errors of its own, it is fitted again.
        """
        fit, group = self._split(by)
        key, groups = f"counts {hash(group.values.tobytes())}", len(group.names)
        counts = fit._cached(key, lambda _: fit._true_classes.counts(group.values, groups)).copy()
        coords = {"group": class_array(group.levels or []), "class": self.classes_}
        drawn = xr.DataArray(counts[None], coords, ("chain", "draw", "group", "class"))
        attrs = self._assumptions() | ({} if by is None else {"by": group.name})
        idata, drawn = fit._state.idata.copy(), drawn.sum("group") if by is None else drawn
        idata["predictions"] = xr.Dataset({"count": drawn}, attrs=attrs)
        return idata

    def effects(self, prob: float = 0.9) -> pd.DataFrame:
        """Each covariate's effect on each class's share, with the other covariates held fixed.

        The rows are by ``(term, class)``, with ``mean``, ``lower``, ``upper`` and the ``reference``
        of the difference. They speak of the population that the batch was drawn from.
        """
        prob, drawn = validation.probability("prob", prob), self.effect_draws()
        ends = interval(drawn.to_numpy(), prob).reshape(3, -1).T
        index = pd.MultiIndex.from_product([drawn.indexes[dim] for dim in drawn.dims[1:]])
        table = pd.DataFrame(ends, index, ["mean", "lower", "upper"])
        table["reference"] = np.repeat(drawn["reference"].to_numpy(), len(self.classes_))
        if (aliased := table["mean"].isna()).any():
            table["note"] = np.where(aliased, "not estimable", "")
        table.attrs = self._assumptions()
        return table

    def effect_draws(self) -> xr.DataArray:
        """The draws that `effects` summarises, over ``(draw, term, class)``."""
        if not self._state.batch.varies:
            raise ValueError("There is no covariate that varies. Pass `covariates` to fit.")
        slopes, terms = self._cached("effects", lambda _: self._true_classes.effects())
        slopes = np.where(terms[["aliased"]].to_numpy(), np.nan, slopes)
        coords = {"term": terms.index.tolist(), "class": self.classes_}
        drawn = xr.DataArray(slopes, coords, ("draw", "term", "class"), "effect")
        return drawn.assign_coords(reference=("term", terms["reference"].tolist()))

    def predict_draws(self) -> xr.DataArray:
        """Each row's true class in each draw, over ``(draw, sample)``."""
        true, samples = self._true_classes, self._state.batch.samples
        size = true.shape[0] * len(samples) * self.classes_.itemsize
        remedy = "Fit with fewer draws, or number the classes."
        memory.check_size(size, f"The classes of {len(samples):,} rows in each draw", remedy)
        drawn = np.empty((true.shape[0], len(samples)), self.classes_.dtype)
        for part, positions, _ in true.parts():
            drawn[:, part] = self.classes_[positions]
        coords = {"draw": range(len(drawn)), "sample": samples.to_numpy()}
        return xr.DataArray(drawn, coords, ("draw", "sample"), "outcome", self._assumptions())

    def predict_proba(self) -> np.ndarray:
        """The posterior probability of each row's classes; the columns follow ``classes_``."""
        return self._true_classes.probabilities.copy()

    def accept(self, precision: float = 0.95, *, closed_set: bool = False) -> xr.DataArray:
        """Which predictions can go unchecked: bool over ``sample``.

        They are as many as possible such that, with a posterior probability of 95%, at least
        ``precision`` of them are right. An audited row is accepted if its prediction was right.

        It allows for classes that the audit was too small to find, and so needs an audit, unless
        ``closed_set`` states that the batch holds no other class.
        """
        return self._accept(self._state.batch.predictions.guess, precision, closed_set)

    def audit_sheet(
        self, size: int, by: ColumnLike | None = None, *, stratify: bool = True
    ) -> pd.DataFrame:
        """So many unaudited rows to check, as an empty column ``label`` indexed by sample.

        They are drawn by strata of predicted class, confidence and the groups of ``by``, and most
        where they narrow the counts most. Keep ``by`` among the covariates when you fit again.
        Without ``stratify`` they are a simple random sample.
        """
        size, batch = validation.positive_integer("size", size), self._state.batch
        rng, (fit, group) = self._generator(), self._split(by)
        rows = rng.permutation(np.flatnonzero((batch.audit.position < 0) & ~batch.audit.blank))
        if stratify and size < len(rows):
            strata = np.c_[group.values, batch.predictions.guess, batch.confidence.values][rows]
            rows = rows[sheets.stratified(strata, fit._true_classes.typical(rows), size, rng)]
        return pd.DataFrame({"label": None}, batch.samples[np.sort(rows[:size])], dtype=object)

    def plot(self, prob: float = 0.9, by: ColumnLike | None = None) -> Figure:
        """A chart of `count`, beside the numbers of rows that are predicted as each class."""
        return reporting.plot(self._beside_predicted(prob, by))

    def report(
        self,
        path: PathLike,
        prob: float = 0.9,
        by: ColumnLike | None = None,
        *,
        precision: float = 0.95,
        closed_set: bool = False,
    ) -> None:
        """Write one self-contained HTML page: the counts, the effects and what they rest on."""
        batch = self._state.batch
        formats.check_replaceable(writable_path(path), formats.REPORT)
        facts = {"Samples": f"{len(batch):,}", "Audited": f"{len(batch.audit.rows):,}"}
        facts["Covariates"] = listed(x.name for x in batch.covariates) or "none"
        write_page(
            path,
            "labels.html",
            self._split(by)[0]._state.idata,
            title="Counts of predicted labels",
            facts=facts,
            tally=self._tally(batch.predictions.guess, prob, by, precision, closed_set),
            effects=self.effects(prob) if batch.varies else None,
        )

    def _fit(self, batch: Batch) -> Self:
        options, changes = self._options(omit=("expected",)), self._requested_changes()
        options = replace(options, inference=self.inference.replace("auto", "nuts"))
        rng = validation.random_generator(self.random_state)
        recipe = Recipe(build_model, batch.data(padded=True), standardised=True)
        model = changes.apply(batch.model(), _NEEDS) if changes else recipe
        idata = infer(model, options, rng, batch.coords())
        return self._adopt(Fitted(idata, int(rng.integers(2**62)), batch), changes)

    def _adopt(self, fitted: Fitted, changes: Changes | None = None) -> Self:
        batch = fitted.batch
        self.classes_, self.blank_ = batch.audit.classes, batch.samples[batch.audit.blank]
        return super()._adopt(fitted, changes)

    def _default_model(self, fitted: Fitted) -> pm.Model:
        return fitted.batch.model()

    def _with_all_groups(self, fitted: Fitted) -> xr.DataTree:
        """Some priors are potentials, so PyMC cannot draw from them."""
        return fitted.idata.copy()

    @property
    def _true_classes(self) -> TrueClasses:
        def make(fitted: Fitted) -> TrueClasses:
            model = self._new_model() if self._changes.structural else None
            return TrueClasses(fitted.batch, fitted.idata, fitted.seed, model)

        return self._cached("true classes", make)

    def _split(self, by: ColumnLike | None) -> tuple[PredictedLabels, Covariate]:
        """The groups of ``by``, and a fit in which each has errors of its own."""
        batch = self._state.batch
        named = {x.name: x for x in batch.covariates}
        if by is None:
            return self, Covariate("", np.zeros(len(batch), int), [""])
        if isinstance(by, str | int):
            if str(by) not in named:
                raise ValueError(
                    f"by={by!r} is not among the covariates, which are {[*named]}. Pass it to fit "
                    "as one, or give `by` a group for each row."
                )
            group = named[str(by)].as_factor()
        else:
            group = (
                by if isinstance(by, Covariate) else read_groups(by, pd.Series(0, batch.samples))
            )
        if any(x.separates(group) for x in batch.covariates):
            return self, group

        def refit(_: Fitted) -> PredictedLabels:
            added = (*batch.covariates, replace(group, name=f"by {group.name}"))
            other = copy.copy(self).set_params(random_state=self._state.seed)
            return other._fit(replace(batch, covariates=added))

        return self._cached(f"by {group.name} {hash(group.values.tobytes())}", refit), group

    def _assumptions(self) -> dict[str, object]:
        audit = self._state.batch.audit
        sizes = {"audited": len(audit.rows), "blank": int(audit.blank.sum())}
        return {"assumes": audit.assumption(), **sizes}

    def _accept(self, guess: np.ndarray, precision: float, closed_set: bool) -> xr.DataArray:
        precision, batch = validation.probability("precision", precision), self._state.batch
        check_evidence(bool(batch.audit), closed_set)
        accepted = self._true_classes.accepted(guess, precision, closed_set)
        assumes = batch.audit.assumption(closed_set)
        attrs = {"precision": precision, "prob": ASSURANCE, "assumes": assumes}
        return xr.DataArray(
            accepted, {"sample": batch.samples.to_numpy()}, "sample", "accepted", attrs
        )

    def _beside_predicted(
        self, prob: float, by: ColumnLike | None, guess: np.ndarray | None = None
    ) -> xr.Dataset:
        """`count`, with the numbers ``predicted`` as each class and ``audited`` as it."""
        counts, batch = self.count(prob, by), self._state.batch
        cell = self._split(by)[1].values * len(self.classes_)
        guess, rows = batch.predictions.guess if guess is None else guess, batch.audit.rows
        cells = {"predicted": cell + guess, "audited": (cell + batch.audit.position)[rows]}
        for name, own in cells.items():
            numbers = np.bincount(own, minlength=counts["mean"].size)
            counts[name] = counts["mean"].dims, numbers.reshape(counts["mean"].shape)
        return counts

    def _tally(
        self,
        guess: np.ndarray,
        prob: float,
        by: ColumnLike | None,
        precision: float,
        closed_set: bool,
    ) -> reporting.Tally:
        """All from one fit, so that the groups' counts add up to the totals."""
        fit, group = self._split(by)
        shown = closed_set or self._state.batch.audit
        return reporting.Tally(
            fit._beside_predicted(prob, None, guess),
            None if by is None else fit._beside_predicted(prob, group, guess),
            fit._accept(guess, precision, closed_set) if shown else None,
        )

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        batch, check = self._state.batch, check_of(self._state.idata)
        text = f"{len(batch):,} samples. {batch.audit.assumption()}"
        text += f" {check.advice()}" if check and not check.passed else ""
        if self._changes.lost:
            return text, None
        return text, self._cached("overview", lambda _: self.count().to_dataframe())

    def _contents(self, data: bool) -> Contents:
        if not data:
            raise ValueError(
                "This fit cannot be used without each row's prediction, covariates and name. Pass "
                "data=True to save them, or share the table of `count` or the report instead."
            )
        settings, groups = saving.contents(self._state.batch, self._state.idata)
        return settings | {"seed": self._state.seed}, groups

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        batch, idata = saving.restored(saved)
        return Fitted(idata, saved.settings["seed"], batch)
