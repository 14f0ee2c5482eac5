"""What the few-shot estimators share: they fit a posed task, predict from it and label results."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import ImageSet, find_images, is_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.diagnostics import validation as quality
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.estimator.base import Contents
from bayes_transfer.estimator.bayesian import BayesianEstimator
from bayes_transfer.fewshot import checks, fitting, reporting, zoo
from bayes_transfer.fewshot.fitted import Arrays, Fitted, Source
from bayes_transfer.fewshot.framing import FRAMINGS
from bayes_transfer.fewshot.head import Head, ModelHead
from bayes_transfer.fewshot.inputs import EmbeddedInputs
from bayes_transfer.fewshot.models import LARGE, with_weights
from bayes_transfer.fewshot.predictive import Predictive
from bayes_transfer.fewshot.reading import Labelled, Reader, automatic_backbone, source_of
from bayes_transfer.fewshot.task import Posed
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.compiling.small_models import blas_threads_for
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.sampling import check_of, method_named, method_of
from bayes_transfer.runtime import formats, memory
from bayes_transfer.runtime.files import PathLike, writable_path

type Setup = tuple[Posed, np.ndarray, dict[str, Any]]


class SoftmaxEstimator(ClassifierMixin, BayesianEstimator[Fitted]):
    """A Bayesian softmax layer on frozen features. Subclasses pose the task."""

    backbone: Any
    framing: str
    prior: Any
    literal: bool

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

    def predict_draws(self, X: Any, *, random_state: Any = None) -> xr.Dataset:
        """The posterior draws that every other prediction summarises.

        ``expected`` (draw, sample, class) holds the probabilities, and ``outcome`` (draw, sample) a
        class drawn from them. One draw has the same weights for all samples.
        """
        _ = self._state
        table = self._read_for_draws(X, 4 * len(self.classes_) + self.classes_.itemsize)
        predictive = self._predictive(table.values)
        outcome = self.classes_[predictive.labels(table.values, self._generator(random_state))]
        variables = {
            "expected": (("draw", "sample", "class"), predictive.draws(table.values)),
            "outcome": (("draw", "sample"), outcome),
        }
        return xr.Dataset(variables, {"draw": range(len(outcome)), **self._coords(table)})

    def predict_proba(self, X: Any) -> np.ndarray:
        """Posterior mean probabilities (sample x class); columns follow ``classes_``."""
        rows = self._read(X).values
        return self._predictive(rows).mean(rows)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each sample."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_interval(self, X: Any, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` of each probability, over ``(sample, class)``.

        The interval is equal-tailed, and reaches the mean where that lies outside it. It says
        where the probability might settle with many more labelled examples.
        """
        prob, table = validation.probability("prob", prob), self._read(X)
        if not method_of(self._state.idata).spread:
            warnings.warn(
                "inference='map' keeps one set of weights, so its intervals have no width. "
                "Fit with 'nuts' or 'laplace' to report uncertainty.",
                stacklevel=2,
            )
        parts = self._predictive(table.values).interval(table.values, prob)
        named = zip(("mean", "lower", "upper"), parts, strict=True)
        variables = {name: (("sample", "class"), values) for name, values in named}
        return xr.Dataset(variables, self._coords(table), {"prob": prob})

    def predict_set(self, X: Any, prob: float = 0.9) -> xr.DataArray:
        """The fewest classes whose probabilities sum to ``prob``: bool over ``(sample, class)``."""
        prob, table = validation.probability("prob", prob), self._read(X)
        sets = credible_sets(self.predict_proba(table), prob)
        return xr.DataArray(
            sets, self._coords(table), ("sample", "class"), "in_set", {"prob": prob}
        )

    def model_data(self, X: Any) -> dict[str, np.ndarray]:
        """What ``pm.set_data`` needs for `model_` to describe these images or features."""
        rows = self._read(X).values
        return self._data_for(self._log_frequencies(rows), rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy. Labels are matched by name, and may come from the subfolders of ``X``."""
        given, truth = self._read_test(X, y)
        weights = paired(sample_weight, given, "sample_weight")
        guesses = self.predict_proba(given).argmax(axis=1)
        return float(accuracy_score(truth, guesses, sample_weight=weights))

    def validate(self, X: Any, y: Any = None, prob: float = 0.9) -> xr.Dataset:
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
        probabilities = self.predict_proba(given)
        return quality.validate(probabilities, truth, self.classes_, prob, self._generator())

    def sample_posterior_predictive(
        self, X: Any = None, *, random_state: Any = None
    ) -> xr.DataTree:
        """Simulate labels, as positions in ``classes_``, for ``X`` or the labelled examples.

        The group ``posterior_predictive`` holds them over ``example``; without ``X``,
        ``observed_data`` is there too. By default the draws follow from the fit's seed. To count
        the classes of a batch use `count`: these labels assume that their shares are known.
        """
        fitted, rng = self._state, self._generator(random_state)
        if X is None:
            posterior = self._cached("posterior", checks.whole_posterior)
            simulated = checks.replicate(fitted, posterior, self._changed_model(True), rng)
            observed = fitted.idata["observed_data"].to_dataset().copy(deep=True)
            groups = {"posterior_predictive": simulated, "observed_data": observed}
        else:
            table = self._read_for_draws(X, 8)
            labels = self._predictive(table.values).labels(table.values, rng)
            groups = {"posterior_predictive": checks.label_draws(labels[None], table.samples)}
        return xr.DataTree.from_dict(groups)

    def summary(self) -> pd.DataFrame:
        """Per class: its examples, its assumed frequency, and how its examples fare when held out.

        The held-out columns are empty for a class with one independent example.
        """
        return reporting.class_table(self)

    def report(
        self,
        path: PathLike,
        X: Any = None,
        y: Any = None,
        *,
        prob: float = 0.9,
        audit: Any = None,
        precision: float = 0.95,
    ) -> None:
        """Write one self-contained HTML page: a verdict, the counts, the checks and some images.

        The page describes ``X`` if it is given, and otherwise the labelled examples. Its quality is
        measured on ``X`` if ``y`` or its subfolders give its classes, or else on the ``audit``.
        It says how many predictions `accept` leaves unchecked at this ``precision``.
        """
        _, prob = self._state, validation.probability("prob", prob)
        precision = validation.probability("precision", precision)
        formats.check_replaceable(writable_path(path), formats.REPORT)
        if X is None and not (y is None and audit is None):
            raise ValueError("y or audit was given without X. Pass the images that it labels too.")
        batch = None if X is None else reporting.Batch.read(self, X, y, audit)
        reporting.write_report(path, self, batch, prob, precision)

    def _pose(self, given: Labelled, point: bool, **arguments: Any) -> Setup:
        """The task, all classes, and the optional fields of `Arrays`."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        self._options()
        validation.flag("literal", self.literal)
        validation.one_of("framing", self.framing, FRAMINGS)

    def _default_backbone(self) -> str:
        raise NotImplementedError

    def _log_frequencies(self, X: np.ndarray) -> np.ndarray:
        """What the classes' shares among new samples add to the logits of the inferred ones."""
        raise NotImplementedError

    def _set_up(
        self, X: Any, y: Any, extend: bool, point: bool, least_classes: int, **arguments: Any
    ) -> tuple[Labelled, Setup]:
        self._check_parameters()
        earlier = getattr(self, "_fitted", None) if extend else None
        reader = self._reader if earlier else self._new_reader(X)
        given = reader.labelled(X, y, earlier, least_classes)
        with blas_threads_for(given.table.values.size):
            return given, self._pose(given, point, **arguments)

    def _fit(self, X: Any, y: Any, extend: bool, least_classes: int, **arguments: Any) -> Self:
        options, changes = self._options(LARGE), self._requested_changes()
        rng, point = validation.random_generator(self.random_state), self._is_point()
        given, (posed, classes, fields) = self._set_up(
            X, y, extend, point, least_classes, **arguments
        )
        environments = fields.pop("environments", ())
        with blas_threads_for(given.table.values.size):
            coords = self._task_coords(given, posed, classes, environments)
            idata, deviations = fitting.fit(posed, coords, changes, options, rng)
        embedded, reader = isinstance(posed.inputs, EmbeddedInputs), given.reader
        arrays = Arrays(
            given.table.values,
            validation.class_positions(given.names, classes),
            np.zeros(0) if reader.signature is None else reader.signature,
            posed.task,
            **{
                "embedded": None,
                "linear": None,
                "embedded" if embedded else "linear": posed.inputs,
            },  # type: ignore[arg-type]
            deviations=deviations,
            **fields,
        )
        seed, about = int(rng.integers(2**62)), (classes, reader.columns, reader.source)
        fitted = Fitted(idata, seed, *about, arrays, posed.prior, environments)
        # A changed model that cannot predict must fail before the last fit is replaced.
        trial = copy.copy(self)
        thumbnails = reporting.labelled_thumbnails(trial._adopt(fitted, changes), given)
        kept_data = bool(given.earlier and self._saved_with_data)
        self._adopt(replace(fitted, arrays=replace(arrays, thumbnails=thumbnails)), changes)
        self._saved_with_data = kept_data
        return self

    def _prior_predictive(
        self, X: Any, y: Any, least_classes: int, draws: int, random_state: Any, **arguments: Any
    ) -> xr.DataTree:
        given, (posed, classes, fields) = self._set_up(
            X, y, False, False, least_classes, **arguments
        )
        coords = self._task_coords(given, posed, classes, fields.get("environments", ()))
        model = self._requested_changes().apply(
            fitting.plain_model(posed.task, posed.prior, coords)
        )
        seed = self.random_state if random_state is None else random_state
        drawn = forward.prior_predictive(model, draws, validation.random_generator(seed))
        named = {"example": given.examples}
        return drawn.map_over_datasets(
            lambda g: g.assign_coords(named) if "example" in g.dims else g
        )

    @staticmethod
    def _task_coords(given: Labelled, posed: Posed, classes: Any, sites: Any) -> dict[str, Any]:
        old = getattr(posed.inputs, "old", None)
        coords = {
            "example": given.examples,
            "class": np.delete(classes, old.positions if old else []),
        }
        return coords | ({"environment": list(sites)} if sites else {})

    def _is_point(self) -> bool:
        return not method_named(self.inference).spread

    def _adopt(self, fitted: Fitted, changes: Changes | None = None) -> Self:
        width = fitted.arrays.features.shape[1]
        self._name_features(range(width) if fitted.columns is None else fitted.columns, True)
        self.classes_ = fitted.classes
        return super()._adopt(fitted, changes)

    def _default_model(self, fitted: Fitted) -> pm.Model:
        return fitting.plain_model(fitted.arrays.task, self._prior_as_given(), fitted.coords)

    def _new_model(self) -> pm.Model:
        return with_weights(super()._new_model())

    def _prior_as_given(self) -> WeightPrior | None:
        """A loaded `CustomPrior` gets its function back through the parameter."""
        prior = self._state.prior
        lost = prior is not None and not prior._has_code and isinstance(self.prior, type(prior))
        return self.prior if lost else prior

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

    def _changed_model(self, or_with_environments: bool = False) -> pm.Model | None:
        """A new copy of the model, if `Head` does not describe it."""
        terms = or_with_environments and self._state.arrays.task.environments is not None
        return self._new_model() if self._changes.structural or terms else None

    @property
    def _head(self) -> Head | ModelHead:
        def make(fitted: Fitted) -> Head | ModelHead:
            draws, task = fitted.predictive_draws(), fitted.arrays.task
            if (model := self._changed_model()) is None:
                return Head.of(draws, task.loadings)
            return ModelHead(model, draws, fitted.is_new.sum() + bool(fitted.old), fitted.seed)

        return self._cached("head", make)

    def _predictive(self, X: np.ndarray, log_frequencies: np.ndarray | None = None) -> Predictive:
        offsets = self._log_frequencies(X) if log_frequencies is None else log_frequencies
        data_for = partial(self._data_for, offsets)
        return Predictive(self._head, data_for, len(self.classes_), self._state.old)

    def _data_for(self, log_frequencies: np.ndarray, X: np.ndarray) -> dict[str, np.ndarray]:
        """New rows belong to no environment and count in full. Their labels are placeholders."""
        given, rows = self._state.inputs(X), self._state.arrays.task.rows
        data = {
            name: given.get(name, np.full((len(X), *x.shape[1:]), name == "weight", x.dtype))
            for name, x in rows.items()
        }
        return data | {"offsets": data["offsets"] + log_frequencies}

    def _new_reader(self, X: Any) -> Reader:
        backbone, tagged = self.backbone, source_of(X)
        if isinstance(backbone, str) and backbone == "auto":
            backbone = automatic_backbone(X, self._default_backbone())
        source = (
            tagged if tagged and backbone is None else Source(zoo.tag_of(backbone), self.framing)
        )
        return Reader(type(self).__name__, backbone, source, self.device, self.progressbar)

    @property
    def _reader(self) -> Reader:
        fitted, backbone = self._state, self.backbone
        if isinstance(backbone, str) and backbone == "auto":
            backbone = zoo.named_by(fitted.source.backbone)
        settings = backbone, fitted.source, self.device, self.progressbar
        known = fitted.arrays.signature, fitted.columns, self.n_features_in_
        return Reader(type(self).__name__, *settings, *known)

    def _read(self, X: Any) -> validation.FeatureTable:
        return self._reader.read(X)

    def _read_for_draws(self, X: Any, size: int) -> validation.FeatureTable:
        """Refuse too many samples before any is embedded. One draw of one takes ``size`` bytes."""
        given = self._find(X)
        memory.check_draws(len(given), self._head.draws * size)
        return self._read(given)

    def _find(self, X: Any) -> ImageSet | validation.FeatureTable:
        """What labels and audits are paired with."""
        _ = self._state
        return find_images(X) if is_images(X) else self._read(X)

    def _read_test(self, X: Any, y: Any) -> tuple[ImageSet | validation.FeatureTable, np.ndarray]:
        """Labels as positions in ``classes_``; one that is none of them has -1."""
        given = self._find(X)
        truth = validation.class_positions(validation.labels_of(given, y), self.classes_)
        if (truth < 0).all():
            raise ValueError(
                f"None of the {len(truth)} labels is among the classes "
                f"{self.classes_[:30].tolist()}. Pass samples with the same names as in fit."
            )
        return given, truth

    def _coords(self, table: validation.FeatureTable) -> dict[str, np.ndarray]:
        return {"sample": table.samples, "class": self.classes_}

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        fitted, method = self._state, method_of(self._state.idata)
        text = f"{len(fitted.samples)} labelled examples; {len(self.classes_)} classes."
        if check := check_of(fitted.idata):
            text += (
                f" {method.title} passed its convergence check."
                if check.passed
                else f" {check.advice()}"
            )
        if self._changes.lost:
            return text, None
        return text, self.summary().dropna(axis="columns", how="all")

    def _contents(self, data: bool) -> Contents:
        return self._state.contents(data)

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        return Fitted.from_saved(saved)

    def _saved_parameters(self) -> dict[str, Any]:
        """A module is not saved. Of a network's file, no folder above the user's own is."""
        plain = super()._saved_parameters()
        backbone = (
            os.fspath(self.backbone) if isinstance(self.backbone, str | os.PathLike) else None
        )
        absolute = backbone and Path(backbone).is_absolute()
        plain["backbone"] = Path(backbone or "").name if absolute else backbone
        if isinstance(frequencies := plain.get("class_frequencies"), Mapping | pd.Series):
            plain["class_frequencies"] = list(frequencies.items())  # JSON keys are only text.
        if isinstance(self.prior, WeightPrior):
            plain["prior"] = type(self.prior).__name__
        return plain

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        given = super()._parameters_from(saved)
        if isinstance(given.get("class_frequencies"), list):
            given["class_frequencies"] = dict(given["class_frequencies"])
        if zoo.is_file(name := given["backbone"]) and (beside := saved.folder / name).is_file():
            given["backbone"] = name if Path(name).is_file() else str(beside)
        return given

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored = super()._restore(saved)
        if str(restored.prior).endswith("Prior"):
            restored.prior = restored._state.prior
        return restored
