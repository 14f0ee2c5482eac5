"""The questions that are asked of a whole batch: how many of each class, and which to trust."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import validation
from bayes_transfer.data.columns import label
from bayes_transfer.data.pairing import paired
from bayes_transfer.fewshot.counts import ASSURANCE, BatchModel, count_model
from bayes_transfer.fewshot.estimator import SoftmaxEstimator
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options

type Change = Callable[[pm.Model], pm.Model] | None


class BatchQuestions(SoftmaxEstimator):
    """The part of `FewShotClassifier` that treats the classes' shares among new samples."""

    class_frequencies: Any

    def count(self, X: Any, audit: Any = None, prob: float = 0.9) -> xr.Dataset:
        """How many samples of ``X`` belong to each class: ``mean``, ``lower`` and ``upper``.

        The interval allows for unknown shares and for the classifier's own errors. The attribute
        ``assumes`` says what it rests on.

        Parameters
        ----------
        audit
            The true classes of a random sample of ``X``, which a person has checked: one entry per
            row, None where nobody did; or a mapping from file name to class.
        """
        prob, drawn = validation.probability("prob", prob), self.count_draws(X, audit)
        counts, levels = (
            drawn["predictions"]["count"].isel(chain=0),
            [(1 - prob) / 2, (1 + prob) / 2],
        )
        lower, upper = np.quantile(counts, levels, axis=0, method="inverted_cdf")
        mean = counts.mean("draw").to_numpy()
        # Whole numbers that enclose the mean too, which a very skewed count's quantiles may not.
        ends = {
            "lower": np.minimum(lower, np.floor(mean)),
            "upper": np.maximum(upper, np.ceil(mean)),
        }
        variables = {"mean": mean} | {name: values.astype(int) for name, values in ends.items()}
        attrs = {"prob": prob, **drawn["predictions"].attrs}
        return xr.Dataset(
            {k: ("class", v) for k, v in variables.items()}, {"class": self.classes_}, attrs
        )

    def count_draws(
        self,
        X: Any,
        audit: Any = None,
        *,
        priors: Mapping[str, Any] | None = None,
        model: Change = None,
    ) -> xr.DataTree:
        """The posterior of `count_model`, with the draws of ``count`` in ``predictions``.

        ``priors`` and ``model`` change that model, as the parameters do the classifier's own.
        """
        batch, idata, _ = self._batch(X, audit, Changes.of(priors, model))
        counts = {
            "count": (("chain", "draw", "class"), batch.counts(idata, self._generator())[None])
        }
        attrs = {"assumes": _assumption(batch.audit), "audited": int((batch.audit >= 0).sum())}
        idata = idata.copy()
        idata["predictions"] = xr.Dataset(counts, {"class": self.classes_}, attrs)
        return idata

    def count_model(self, X: Any, audit: Any = None) -> pm.Model:
        """The PyMC model of the true classes of ``X``, behind `count` and `accept`."""
        rows, checked = self._read_audited(X, audit)
        batch = BatchModel.of(self._even_predictive(), rows.values, checked)
        return count_model(**batch.data(padded=False), coords={"class": self.classes_})

    def accept(self, X: Any, precision: float = 0.95, audit: Any = None) -> xr.DataArray:
        """Which samples' predictions can go unchecked: bool over ``sample``.

        They are as many as possible such that, with a posterior probability of 95%, at least
        ``precision`` of them are right. If no set is that reliable, none is accepted. An audited
        sample is accepted if its prediction was right. ``audit`` is as in `count`.
        """
        precision = validation.probability("precision", precision)
        batch, idata, table = self._batch(X, audit, Changes())
        guesses = self.predict_proba(table).argmax(axis=1)
        accepted = batch.accepted(idata, guesses, precision, self._generator())
        attrs = {"precision": precision, "prob": ASSURANCE, "assumes": _assumption(batch.audit)}
        return xr.DataArray(accepted, {"sample": table.samples}, "sample", "accepted", attrs)

    def _log_frequencies(self, X: np.ndarray) -> np.ndarray:
        shares = self._fixed_frequencies(self.classes_, self._state.arrays.labels)
        if shares is None and len(X):
            posterior = self._batch(X, None, Changes())[1]["posterior"]
            shares = posterior["share"].mean(["chain", "draw"]).to_numpy()
        return np.zeros(len(self.classes_)) if shares is None else np.log(shares / shares.max())

    def _fixed_frequencies(self, classes: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """None if they are to be inferred from each batch."""
        if isinstance(given := self.class_frequencies, str):
            validation.one_of("class_frequencies", given, ("uniform", "observed", "batch"))
            if given == "batch":
                return None
        return validation.read_frequencies(given, classes, np.bincount(labels))

    def _even_predictive(self) -> Any:
        return self._predictive(np.zeros(0), np.zeros(len(self.classes_)))

    def _batch(
        self, X: Any, audit: Any, changes: Changes
    ) -> tuple[BatchModel, xr.DataTree, validation.FeatureTable]:
        """The last batch's posterior is kept, since a report asks it several things."""
        table, checked = self._read_audited(X, audit)
        digest = hashlib.sha256(np.ascontiguousarray(table.values))
        digest.update(checked)
        if changes or self._cache.get("batch", [None])[0] != digest.digest():
            batch = BatchModel.of(self._even_predictive(), table.values, checked)
            options = Options("nuts", device="cpu", progressbar=self.progressbar)
            idata = batch.sample(self.classes_, changes, options, self._generator())
            self._cache["batch"] = None if changes else digest.digest(), batch, idata
        _, batch, idata = self._cache["batch"]
        return batch, idata, table

    def _read_audited(self, X: Any, audit: Any) -> tuple[validation.FeatureTable, np.ndarray]:
        """The features, and each row's audited position among the classes, or -1."""
        given = self._find(X)
        checked = np.full(len(given), -1)
        if audit is not None:
            entries = np.asarray(paired(audit, given, "audit", optional=True, strict=True), object)
            if entries.shape != checked.shape:
                raise ValueError(
                    f"audit must hold one entry for each of the {len(given):,} samples, with "
                    f"None where nobody checked, or map file names to classes; "
                    f"got shape {entries.shape}."
                )
            known = np.array([pd.notna(entry) and bool(label(entry)) for entry in entries], bool)
            checked[known] = validation.class_positions(entries[known], self.classes_)
            if (strangers := entries[known & (checked < 0)]).size:
                raise ValueError(
                    f"audit names the class(es) {sorted({*map(str, strangers)})[:10]}, but the "
                    f"classifier has {self.classes_[:30].tolist()}. Correct the spelling; or, if "
                    "the batch holds another class, label some examples of it and fit again."
                )
        return self._read(given), checked


def _assumption(audit: np.ndarray) -> str:
    if audited := int((audit >= 0).sum()):
        return (
            f"The {audited:,} audited samples were drawn at random from the batch, and every "
            "sample belongs to one of the classes."
        )
    return (
        "Nothing was audited, so this rests on a prior for how far the classifier errs by class. "
        "It assumes samples like the labelled ones, each of one of the classes. Audit a random "
        "sample to check that and to narrow the result."
    )
