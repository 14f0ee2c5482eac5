"""What the few-shot estimators share: they fit a posed task, predict from it and label results."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from bayes_transfer import storage
from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import SampleSet
from bayes_transfer.backbones.framing import FRAMINGS
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.diagnostics.calibration import credible_sets, validate
from bayes_transfer.estimator.base import Contents
from bayes_transfer.estimator.bayesian import BayesianEstimator
from bayes_transfer.fewshot import fitting, reading
from bayes_transfer.fewshot.fitted import Arrays, Fitted
from bayes_transfer.fewshot.model.builder import LARGE, softmax_model, with_weights
from bayes_transfer.fewshot.model.posing import EmbeddedInputs, LinearInputs, Posed
from bayes_transfer.fewshot.model.predictive import Head, ModelHead, Predictive
from bayes_transfer.fewshot.reading import Batch, Labelled, Reader, Samples
from bayes_transfer.fewshot.review import checks
from bayes_transfer.fewshot.review.report import UNCHECKED, Report
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.compiling.sizes import blas_threads_for
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.sampling import check_of, method_named, method_of
from bayes_transfer.labels.audits import read_audit
from bayes_transfer.labels.covariates import read_groups
from bayes_transfer.labels.reporting import Tally
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.runtime import formats, memory
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import Seed

_BY_CLASS = ("class_frequencies", "descriptions")


@with_constructor
class SoftmaxEstimator(ClassifierMixin, BayesianEstimator[Fitted]):
    """A Bayesian softmax layer on frozen features. Subclasses pose the task.

    The fields are the constructor's parameters, which `FewShotClassifier` documents.
    """

    _: KW_ONLY
    backbone: zoo.BackboneLike | None
    framing: str = "whole"
    prior: str | WeightPrior | None
    literal: bool = False

    @property
    def prior_(self) -> WeightPrior:
        """The fitted weight prior, where ``prior`` is ``"isotropic"`` or another of those."""
        if self._state.prior is None:
            raise AttributeError(
                "Only a fit under a weight prior has that. Pass prior=bt.fewshot.GaussianPrior(), "
                "for one."
            )
        return self._state.prior

    @property
    def weights_(self) -> xr.DataArray:
        """Under such a prior, posterior draws of the weights over ``(draw, class, feature)``."""
        fitted, _ = self._state, self.prior_
        head, inputs = Head.of(fitted.predictive_draws(), None), fitted.arrays.linear
        assert inputs is not None
        size = 8 * head.draws * inputs.shift.size
        memory.check_size(size, "The draws of the weights", "Fit with fewer draws.")
        weights = inputs.shift[None] + (0 if head.weights is None else head.weights)
        if head.temperature is not None:
            weights = weights + head.temperature[:, None, None] * inputs.centre
        classes = {"class": fitted.coords["class"]}
        return xr.DataArray(weights.astype("f4"), classes, ("draw", "class", "feature"), "weights")

    def predict_draws(self, X: Samples, *, random_state: Seed = None) -> xr.Dataset:
        """The posterior draws that every other prediction summarises.

        ``expected`` (draw, sample, class) holds the probabilities, and ``outcome`` (draw, sample) a
        class drawn from them. One draw has the same weights for all samples.
        """
        table = self._read_for_draws(X, 4 * len(self._state.classes) + self.classes_.itemsize)
        predictive = self._predictive(table.values)
        outcome = self.classes_[predictive.labels(table.values, self._generator(random_state))]
        variables = {
            "expected": (("draw", "sample", "class"), predictive.draws(table.values)),
            "outcome": (("draw", "sample"), outcome),
        }
        coords = {"draw": range(len(outcome)), **self._coords(table)}
        return table.spread(xr.Dataset(variables, coords))

    def predict_proba(self, X: Samples) -> np.ndarray:
        """Posterior mean probabilities (sample x class); columns follow ``classes_``."""
        return (table := self._read(X)).spread(self._probabilities(table))

    def predict(self, X: Samples) -> np.ndarray:
        """The most probable class of each sample, or None for an empty text."""
        best = self._probabilities(table := self._read(X)).argmax(axis=1)
        classes = self.classes_.astype(object) if table.gaps else self.classes_
        return table.spread(classes[best])

    def predict_interval(self, X: Samples, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` of each probability, over ``(sample, class)``.

        The interval is equal-tailed, and reaches the mean where that lies outside it. It says
        where the probability might settle with many more labelled examples.
        """
        prob, table = validation.probability("prob", prob), self._read(X)
        if not method_of(self._state.idata).spread:
            warn(
                "inference='map' keeps one set of weights, so its intervals have no width. "
                "Fit with 'nuts' or 'laplace' to report uncertainty."
            )
        parts = self._predictive(table.values).interval(table.values, prob)
        named = zip(("mean", "lower", "upper"), parts, strict=True)
        variables = {name: (("sample", "class"), values) for name, values in named}
        return table.spread(xr.Dataset(variables, self._coords(table), {"prob": prob}))

    def predict_set(self, X: Samples, prob: float = 0.9) -> xr.DataArray:
        """The fewest classes whose probabilities sum to ``prob``: bool over ``(sample, class)``."""
        prob, table = validation.probability("prob", prob), self._read(X)
        sets = credible_sets(self._probabilities(table), prob)
        dims, attrs = ("sample", "class"), {"prob": prob}
        return table.spread(xr.DataArray(sets, self._coords(table), dims, "in_set", attrs))

    def model_data(self, X: Samples) -> dict[str, np.ndarray]:
        """What ``pm.set_data`` needs for `model_` to describe these samples."""
        rows = self._read(X).values
        return self._predictive(rows).data(rows)

    def score(
        self, X: Samples, y: PerSample | None = None, sample_weight: PerSample | None = None
    ) -> float:
        """Accuracy. Labels are matched by name, and may come from the subfolders of ``X``."""
        given, truth = self._read_test(X, y)
        weights = paired(sample_weight, given, "sample_weight")
        guesses = self._probabilities(given).argmax(axis=1)
        return float(accuracy_score(truth, guesses, sample_weight=weights))

    def validate(self, X: Samples, y: PerSample | None = None, prob: float = 0.9) -> xr.Dataset:
        """The quality on labelled samples that the fit has not seen, with credible intervals.

        Returns
        -------
        xarray.Dataset
            ``accuracy``; ``recall`` and ``precision`` over ``class``; ``confusion``, the share of
            each ``class`` that is ``predicted`` as each; and of the calibration ``nll``, ``brier``,
            ``ece``, ``overconfidence`` and the ``coverage`` of the sets. Each is over ``estimate``:
            its ``"mean"``, ``"lower"`` and ``"upper"``. ``counts`` is the confusion matrix itself.
        """
        prob, (given, truth) = validation.probability("prob", prob), self._read_test(X, y)
        if (truth < 0).any():
            raise ValueError(
                f"{(truth < 0).sum()} label(s), the first in row {truth.argmin()}, are not among "
                f"the classes {self.classes_[:30].tolist()}. Rename them, or leave them out."
            )
        probabilities = self._probabilities(given)
        return validate(probabilities, truth, self.classes_, prob, self._generator())

    def sample_posterior_predictive(
        self, X: Samples | None = None, *, random_state: Seed = None
    ) -> xr.DataTree:
        """Simulate labels, as positions in ``classes_``, for ``X`` or the labelled examples.

        The group ``posterior_predictive`` holds them over ``example``; without ``X``,
        ``observed_data`` is there too. By default the draws follow from the fit's seed. To count
        the classes of a batch use `count`: these labels assume that their shares are known.
        """
        fitted, rng = self._state, self._generator(random_state)
        if X is None:
            posterior = self._cached("posterior", checks.whole_posterior)
            beyond_head = self._changes.structural or fitted.arrays.task.environments
            model = self._new_model() if beyond_head else None
            simulated = checks.replicate(fitted, posterior, model, rng)
            observed = fitted.idata["observed_data"].to_dataset().copy(deep=True)
            groups = {"posterior_predictive": simulated, "observed_data": observed}
        else:
            table = self._read_for_draws(X, 8)
            labels = self._predictive(table.values).labels(table.values, rng)
            groups = {"posterior_predictive": checks.label_draws(labels[None], table.samples)}
        return xr.DataTree.from_dict(groups)

    def summary(self) -> pd.DataFrame:
        raise NotImplementedError

    def report(
        self,
        path: PathLike,
        X: Samples | None = None,
        y: PerSample | None = None,
        *,
        prob: float = 0.9,
        audit: PerSample | None = None,
        by: PerSample | None = None,
        precision: float = 0.95,
        closed_set: bool = False,
    ) -> None:
        """Write one self-contained HTML page: a verdict, the counts, the checks and some samples.

        The page describes ``X`` if it is given, and otherwise the labelled examples. Its quality is
        measured on ``X`` if ``y`` or its subfolders give its classes, or else on the ``audit``.
        The counts are split ``by`` any groups. Given an audit or ``closed_set``, it says how many
        predictions `accept` leaves unchecked at this ``precision``.
        """
        fitted, prob = self._state, validation.probability("prob", prob)
        precision = validation.probability("precision", precision)
        formats.check_replaceable(writable_path(path), formats.REPORT)
        if X is None and not (y is None and audit is None and by is None):
            raise ValueError("y, audit or by was given without X. Pass the samples too.")
        if not (audit is None and by is None) and fitted.old is not None:
            raise ValueError("An OnlineClassifier takes no audit or groups. Pass test labels as y.")
        batch = None if X is None else self._read_batch(X, audit, by, y, scored=True)
        report = self._report(batch, prob)
        facts = report.facts(str(self.prior), self._changes)
        report.write(path, facts, self._tally(report, precision, closed_set), self.summary())

    def _report(self, batch: Batch | None, prob: float) -> Report:
        predictive, own = self._predictive(batch.values if batch else None), self._predictive()
        return Report(self._state, batch, predictive, own, prob, self._generator())

    def _pose(self, labelled: Labelled, point: bool) -> Posed:
        """Encode the examples as the model's data, for a ``point`` estimate or for sampling."""
        raise NotImplementedError

    def _tally(self, report: Report, precision: float, closed_set: bool) -> Tally | None:
        """The counts of a report's batch and the number accepted, if this estimator can count."""
        return None

    def _check_parameters(self) -> None:
        self._options()
        validation.flag("literal", self.literal)
        validation.one_of("framing", self.framing, FRAMINGS)

    def _log_frequencies(self, X: np.ndarray | None) -> np.ndarray:
        """What the classes' shares among the new rows ``X`` add to their logits."""
        raise NotImplementedError

    def _read_labelled(
        self,
        X: Samples,
        y: PerSample | None,
        partial: bool,
        least_classes: int,
        descriptions: reading.Descriptions | None = None,
    ) -> Labelled:
        """The examples of ``X``, which a ``partial`` fit adds to those that it has."""
        self._check_parameters()
        self._requested_changes()
        earlier = getattr(self, "_fitted", None) if partial else None
        reader = self._reader if earlier else self._new_reader(X)
        if descriptions is not None:
            return reader.described(X, y, earlier, descriptions)
        return reader.labelled(X, y, earlier, least_classes)

    def _fit(self, labelled: Labelled) -> Self:
        options, changes = self._options(LARGE), self._requested_changes()
        rng, reader = validation.random_generator(self.random_state), labelled.reader
        with blas_threads_for(labelled.table.values.size):
            posed = self._pose(labelled, point=not method_named(self.inference).spread)
            idata, deviations = fitting.fit(posed, labelled.coords, changes, options, rng)
        arrays = Arrays(
            labelled.table.values,
            labelled.labels,
            np.zeros(0) if reader.signature is None else reader.signature,
            posed.task,
            posed.inputs if isinstance(posed.inputs, EmbeddedInputs) else None,
            posed.inputs if isinstance(posed.inputs, LinearInputs) else None,
            deviations,
            posed.support,
            posed.novelty,
            posed.shortcuts,
            labelled.unlabelled,
            labelled.named,
        )
        seed, about = int(rng.integers(2**62)), (labelled.classes, reader.columns, reader.source)
        fitted = Fitted(idata, seed, *about, arrays, posed.prior, labelled.environments)
        # A copy predicts first, so a changed model that cannot do so leaves the last fit in place.
        if not isinstance(labelled.given, FeatureTable) or labelled.earlier or changes.structural:
            trial = copy.copy(self)._adopt(fitted, changes)
            arrays.thumbnails.update(trial._report(None, 0.9).thumbnails(labelled))
        kept_data = bool(labelled.earlier and self._saved_with_data)
        self._adopt(fitted, changes)._saved_with_data = kept_data
        return self

    def _prior_predictive(self, labelled: Labelled, draws: int, random_state: Seed) -> xr.DataTree:
        with blas_threads_for(labelled.table.values.size):
            posed, coords = self._pose(labelled, point=False), labelled.coords
        model = self._requested_changes().apply(softmax_model(posed.task, coords, posed.prior))
        seed = self.random_state if random_state is None else random_state
        drawn = forward.prior_predictive(model, draws, validation.random_generator(seed))
        return drawn.map_over_datasets(
            lambda g: g.assign_coords(example=coords["example"]) if "example" in g.dims else g
        )

    def _adopt(self, fitted: Fitted, changes: Changes | None = None) -> Self:
        width = fitted.arrays.features.shape[1]
        self._name_features(range(width) if fitted.columns is None else fitted.columns, True)
        self.classes_ = fitted.classes
        return super()._adopt(fitted, changes)

    def _default_model(self, fitted: Fitted) -> pm.Model:
        return softmax_model(fitted.arrays.task, fitted.coords, self._prior_as_given())

    def _new_model(self) -> pm.Model:
        return with_weights(super()._new_model())

    def _prior_as_given(self) -> WeightPrior | None:
        """A loaded `CustomPrior` gets its function back through the parameter."""
        prior = self._state.prior
        if prior is not None and not prior._has_code and isinstance(self.prior, type(prior)):
            return self.prior
        return prior

    @property
    def _has_model(self) -> bool:
        prior = self._prior_as_given()
        return super()._has_model and (prior is None or prior._has_code)

    def _row_groups(self, fitted: Fitted) -> dict[str, xr.Dataset]:
        groups = {"posterior": self._cached("posterior", checks.whole_posterior)}
        if "constant_data" not in fitted.idata.children:
            groups["constant_data"] = checks.constant_data(fitted)
        if "posterior_predictive" not in fitted.idata.children:
            simulated = self.sample_posterior_predictive()["posterior_predictive"]
            groups["posterior_predictive"] = simulated.to_dataset()
        return groups

    def _new_head(self, fitted: Fitted) -> Head | ModelHead:
        draws, outcomes = fitted.predictive_draws(), fitted.is_new.sum() + bool(fitted.old)
        if self._changes.structural:
            return ModelHead(self._new_model(), draws, outcomes, fitted.seed)
        return Head.of(draws, fitted.arrays.task.loadings)

    def _predictive(self, X: np.ndarray | None = None) -> Predictive:
        """``X`` is the batch to be predicted, from which class frequencies may be inferred."""
        fitted, head = self._state, self._cached("head", self._new_head)
        rows = fitted.arrays.task.rows
        return Predictive(head, fitted.inputs, rows, self._log_frequencies(X), fitted.old)

    def _new_reader(self, X: Samples) -> Reader:
        default = zoo.DEFAULT if self.prior == "hierarchical" else zoo.WITH_SOFTMAX
        backbone, source = reading.choose_source(X, self.backbone, self.framing, default)
        return Reader(type(self).__name__, backbone, source, self.device, self.progressbar)

    @property
    def _reader(self) -> Reader:
        fitted, backbone = self._state, self.backbone
        if backbone == "auto":
            backbone = zoo.named_by(fitted.source.backbone)
        settings = backbone, fitted.source, self.device, self.progressbar
        known = fitted.arrays.signature, fitted.columns, self.n_features_in_
        return Reader(type(self).__name__, *settings, *known)

    def _read(self, X: Samples) -> FeatureTable:
        return self._reader.read(X)

    def _probabilities(self, X: Samples) -> np.ndarray:
        rows = self._read(X).values
        return self._predictive(rows).mean(rows)

    def _read_for_draws(self, X: Samples, size: int) -> FeatureTable:
        """Refuse too many samples before any is embedded. One draw of one takes ``size`` bytes."""
        given = self._find(X)
        memory.check_draws(len(given), self._predictive().head.draws * size)
        return self._read(given)

    def _read_batch(
        self,
        X: Samples,
        audit: PerSample | None = None,
        by: PerSample | None = None,
        y: PerSample | None = None,
        scored: bool = False,
    ) -> Batch:
        """If the batch is ``scored``, its subfolders stand in for both ``y`` and ``audit``."""
        if isinstance(X, Batch):
            return X
        given = self._find(X)
        checked = read_audit(audit, given, self.classes_)
        groups = () if by is None else (read_groups(by, given),)
        truth = np.where(checked.position < len(self.classes_), checked.position, -1)
        in_folders = scored and audit is None and getattr(given, "labels", None) is not None
        if tested := y is not None or in_folders:
            truth = validation.class_positions(validation.labels_of(given, y), self.classes_)
        table = self._read(given)
        checked.announce(table.samples)
        return Batch(
            table.values,
            table.samples,
            None,
            given=None if isinstance(given, FeatureTable) else given,
            audit=checked,
            covariates=groups,
            truth=truth,
            tested=tested,
        )

    def _find(self, X: Samples) -> SampleSet | FeatureTable:
        return self._reader.find(X)

    def _read_test(
        self, X: Samples, y: PerSample | None
    ) -> tuple[SampleSet | FeatureTable, np.ndarray]:
        """The samples, and their labels as positions in ``classes_``; any other label is -1."""
        given = self._find(X)
        truth = validation.class_positions(validation.labels_of(given, y), self.classes_)
        if (truth < 0).all():
            raise ValueError(
                f"None of the {len(truth)} labels is among the classes "
                f"{self.classes_[:30].tolist()}. Pass samples with the same names as in fit."
            )
        return given, truth

    def _coords(self, table: FeatureTable) -> dict[str, np.ndarray]:
        return {"sample": table.samples, "class": self.classes_}

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        fitted, method = self._state, method_of(self._state.idata)
        text = f"{len(fitted.samples)} labelled examples; {len(self.classes_)} classes."
        text += f" {UNCHECKED}" * fitted.unchecked
        if check := check_of(fitted.idata):
            passed = f"{method.title} passed its convergence check."
            text += f" {passed if check.passed else check.advice()}"
        if self._changes.lost:
            return text, None
        return text, self.summary().dropna(axis="columns", how="all")

    def _contents(self, data: bool) -> Contents:
        return self._state.contents(data)

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        return Fitted.from_saved(saved)

    def _saved_parameters(self) -> dict[str, Any]:
        """A module is not saved, and an absolute path to a network keeps only its last name."""
        plain = super()._saved_parameters() | {"backbone": None}
        if isinstance(self.backbone, str | os.PathLike):
            path = Path(self.backbone)
            plain["backbone"] = path.name if path.is_absolute() else os.fspath(self.backbone)
        for name in _BY_CLASS:
            given = plain.get(name)
            if isinstance(given, Mapping | pd.Series):  # JSON keys are only text.
                plain[name] = [(key, np.asarray(value).tolist()) for key, value in given.items()]
        if isinstance(self.prior, WeightPrior):
            plain["prior"] = type(self.prior).__name__
        return plain

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        given = super()._parameters_from(saved)
        for name in _BY_CLASS:
            if isinstance(given.get(name), list):
                given[name] = dict(given[name])
        # A network's file or folder is looked for beside the fit too.
        name, tag = given["backbone"], saved.settings["source"]["backbone"]
        if zoo.is_file(name) or (name not in (None, "auto") and tag and not zoo.named_by(tag)):
            found = [str(x) for x in (name, saved.folder / name) if Path(x).expanduser().exists()]
            given["backbone"] = found[0] if found else name if zoo.is_file(name) else None
        return given

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored = super()._restore(saved)
        if str(restored.prior).endswith("Prior"):
            restored.prior = restored._state.prior
        return restored
