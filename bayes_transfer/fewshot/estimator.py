"""What the few-shot estimators share: they read input, predict from a posterior, label results."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import ImageSet, find_images, is_images
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.fewshot import reporting, saving
from bayes_transfer.fewshot.features import embed_images
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.fewshot.weights.posterior import WeightPosterior
from bayes_transfer.inference.convergence import Convergence
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.sampling import METHODS
from bayes_transfer.runtime.display import Displayed
from bayes_transfer.runtime.files import PathLike, writable_path

MAX_CLASSES = 1000
MAX_EXAMPLES = 10_000


@dataclass(frozen=True)
class Labelled:
    """Examples as features, with their classes' ``names`` and the images that are at hand.

    ``images`` are the last rows. The other fields are as in `saving.Fitted`.
    """

    table: validation.FeatureTable
    names: np.ndarray
    images: ImageSet | None
    signature: np.ndarray
    thumbnails: dict[int, bytes]

    @property
    def examples(self) -> np.ndarray:
        """Coordinates that ArviZ can index by and netCDF can store."""
        samples = self.table.samples
        names = samples if samples.dtype.kind in "iuU" else np.array([str(s) for s in samples])
        return names if len(np.unique(names)) == len(names) else np.arange(len(names))


class SoftmaxEstimator(Displayed, ClassifierMixin, BaseEstimator):
    """A Bayesian softmax layer on frozen features. Subclasses say how it is fitted."""

    backbone: Any
    inference: str
    draws: int
    device: str | None
    progressbar: bool
    random_state: Any

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior, with its likelihood and predictive groups, for ArviZ."""
        return self._posterior.idata

    @property
    def model_(self) -> pm.Model:
        """The PyMC model that `idata_` was drawn from."""
        return self._posterior.model

    @property
    def prior_(self) -> WeightPrior:
        """The fitted weight prior, where ``prior`` is one of `bayes_transfer.fewshot`."""
        return self._weight_posterior.prior

    @property
    def weights_(self) -> xr.DataArray:
        """Under such a prior, posterior draws of the weights over ``(draw, class, feature)``."""
        weights, classes = self._weight_posterior.weights, self.idata_["constant_data"]["class"]
        dims = ("draw", "class", "feature")
        return xr.DataArray(weights.copy(), {"class": classes.to_numpy()}, dims, "weights")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Posterior mean probabilities (sample x class); columns follow ``classes_``."""
        return self._posterior.probabilities(self._read(X).values)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each sample."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_interval(self, X: Any, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` of each probability, over ``(sample, class)``.

        The interval is equal-tailed, and widened to the mean where that lies outside it. It says
        where the probability might settle with many more labelled examples.
        """
        prob = validation.probability("prob", prob)
        if self._posterior.method == "map":
            warnings.warn(
                "inference='map' keeps one set of weights, so its intervals have no width. "
                "Fit with 'nuts' or 'laplace' to report uncertainty.",
                stacklevel=2,
            )
        table = self._read(X)
        parts = zip(
            ("mean", "lower", "upper"), self._posterior.interval(table.values, prob), strict=True
        )
        return xr.Dataset(
            {name: self._labelled(v, table) for name, v in parts}, attrs={"prob": prob}
        )

    def predict_set(self, X: Any, prob: float = 0.9) -> xr.DataArray:
        """The fewest classes whose probabilities sum to ``prob``: bool over ``(sample, class)``."""
        prob = validation.probability("prob", prob)
        table = self._read(X)
        sets = credible_sets(self._posterior.probabilities(table.values), prob)
        return self._labelled(sets, table).rename("in_set").assign_attrs(prob=prob)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy. Labels are matched by name, and may come from the subfolders of ``X``."""
        return float(accuracy_score(*self._truth_and_guesses(X, y), sample_weight=sample_weight))

    def sample_posterior_predictive(
        self, X: Any = None, *, random_state: Any = None
    ) -> xr.DataTree:
        """Simulate labels, as positions in ``classes_``, for ``X`` or the labelled examples.

        The group ``posterior_predictive`` holds them over ``example``; without ``X``,
        ``observed_data`` is there too. By default the draws follow from the fit's seed.
        """
        posterior = self._posterior
        rng = validation.random_generator(
            posterior.seed + 1 if random_state is None else random_state
        )
        if X is not None:
            groups = {"posterior_predictive": posterior.simulate_labels(self._read(X), rng)}
        else:
            groups = {
                "posterior_predictive": posterior.replicate_labels(rng),
                "observed_data": self.idata_["observed_data"].to_dataset().copy(deep=True),
            }
        return xr.DataTree.from_dict(groups)

    def summary(self) -> pd.DataFrame:
        """Per class: its examples, its assumed frequency, and how its examples fare when held out.

        The held-out columns are empty for a class with one example, and filled only under the
        hierarchical prior.
        """
        check_is_fitted(self)
        return reporting.class_table(self._fitted)

    def report(self, path: PathLike, X: Any = None, y: Any = None, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: convergence, calibration, the least certain images.

        The page describes ``X`` if it is given, and otherwise the labelled examples. Calibration
        is measured on ``X`` if ``y`` or its subfolders give its classes.
        """
        check_is_fitted(self)
        prob = validation.probability("prob", prob)
        writable_path(path)
        new = None
        if X is not None:
            images = find_images(X) if is_images(X) else None
            table = self._read(X if images is None else images)
            labels = (
                getattr(images, "labels", None) if y is None else validation.labels_of(table, y)
            )
            truth = (
                np.full(len(table), -1)
                if labels is None
                else validation.class_positions(labels, self.classes_)
            )
            new = reporting.NewSamples(table, images, truth)
        elif y is not None:
            raise ValueError("y was given without X. Pass the images that it labels too.")
        reporting.write_report(path, self._fitted, self._backbone_name(), new, prob)

    def save(self, path: PathLike) -> None:
        """Write the fit to one netCDF file that `bayes_transfer.load` restores.

        A backbone given as a module is not saved: after loading, hand it back with
        ``set_params(backbone=module)`` to classify images.
        """
        check_is_fitted(self)
        storage.write(path, saving.to_saved(type(self).__name__, self._settings(), self._fitted))

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        parameters, fitted = saving.from_saved(saved)
        return cls(**parameters)._adopt(fitted)

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        attrs, fitted = self.idata_["posterior"].attrs, self._fitted
        text = f"{len(fitted.labels)} labelled examples; {len(self.classes_)} classes."
        if attrs["inference"] == "nuts":
            check = Convergence.from_attrs(attrs)
            text += " NUTS passed its convergence check." if check.passed else f" {check.advice()}"
        return text, self.summary().dropna(axis="columns", how="all")

    def _adopt(self, fitted: saving.Fitted) -> Self:
        """Set all fitted state in one step, so that a fit that fails leaves the last one whole."""
        self._fitted = fitted
        self.classes_ = fitted.classes
        self.n_features_in_ = fitted.features.shape[1]
        if fitted.columns is not None:
            self.feature_names_in_ = fitted.columns
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    @property
    def _posterior(self) -> Posterior:
        check_is_fitted(self)
        return self._fitted.posterior

    @property
    def _weight_posterior(self) -> WeightPosterior:
        if not isinstance(posterior := self._posterior, WeightPosterior):
            raise AttributeError(
                "Only a fit under a weight prior has that. Pass prior=bt.fewshot.GaussianPrior(), "
                "for one."
            )
        return posterior

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, for a saved file."""
        given = self.get_params(deep=False)
        return given if isinstance(self.random_state, int) else given | {"random_state": None}

    def _check_parameters(self) -> None:
        validation.one_of("inference", self.inference, METHODS)
        validation.positive_integer("draws", self.draws, least=10)

    def _read_labelled(self, X: Any, y: Any, extend: bool, least_classes: int) -> Labelled:
        """The examples to fit to; with ``extend``, after those of the last fit."""
        earlier = getattr(self, "_fitted", None) if extend else None
        images = None
        if is_images(X):
            images = find_images(
                X, labelled=y is None, least_classes=1 if earlier else least_classes
            )
        given = images or (self._read(X) if earlier else validation.read_features(X))
        names = validation.labels_of(given, y)
        if earlier is not None:
            names = validation.join_labels(earlier.classes[earlier.labels], names)
        _check_size(names, least_classes)

        table, signature = given, np.zeros(0) if earlier is None else earlier.signature
        if isinstance(table, ImageSet):
            table, signature = self._embed(table, signature)
        if earlier is None:
            return Labelled(
                replace(table, values=table.values.astype(float)), names, images, signature, {}
            )
        samples = np.append(earlier.samples.astype(object), table.samples.astype(object))
        if table.samples.dtype.kind in "iu" and earlier.samples.dtype.kind in "iu":
            samples = samples.astype(int)
        values = np.concatenate([earlier.features, self._checked(table).values])
        joined = validation.FeatureTable(values, samples, earlier.columns)
        return Labelled(joined, names, images, signature, earlier.thumbnails)

    def _finish(
        self,
        posterior: Posterior,
        classes: np.ndarray,
        given: Labelled,
        rng: np.random.Generator,
        **fields: Any,
    ) -> Self:
        """Adopt a posterior; ``fields`` are the optional ones of `saving.Fitted`."""
        posterior.idata["posterior_predictive"] = posterior.replicate_labels(rng)
        features, labels = given.table.values, validation.class_positions(given.names, classes)
        parts = features, given.table.columns, given.signature, given.thumbnails
        fitted = saving.Fitted(posterior, classes, labels, *parts, **fields)
        thumbnails = reporting.labelled_thumbnails(fitted, given.images)
        return self._adopt(replace(fitted, thumbnails=thumbnails))

    def _truth_and_guesses(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Positions in ``classes_``; a label that is none of them has -1."""
        check_is_fitted(self)
        given = find_images(X) if is_images(X) else self._read(X)
        truth = validation.class_positions(validation.labels_of(given, y), self.classes_)
        if len(truth) and (truth < 0).all():
            raise ValueError(
                f"None of the labels is among the classes {self.classes_[:30].tolist()}. "
                "Use the same names as in fit."
            )
        return truth, self.predict_proba(given).argmax(axis=1)

    def _backbone_name(self) -> str:
        named = isinstance(self.backbone, str | os.PathLike | None)
        return str(self.backbone) if named else type(self.backbone).__name__

    def _embed(
        self, images: ImageSet, expected: np.ndarray | None = None
    ) -> tuple[validation.FeatureTable, np.ndarray]:
        """The images' features and the backbone's signature, which must be as ``expected``."""
        if self.backbone is None:
            raise ValueError(
                "X holds images, but with backbone=None only a 2-D table of features can be used. "
                "Name a backbone, such as 'resnet18'. A fit saved with your own module needs it "
                "back: set_params(backbone=module)."
            )
        features, signature = embed_images(
            images,
            self.backbone,
            expected=expected,
            device=self.device,
            progressbar=self.progressbar,
        )
        return validation.read_features(features), signature

    def _read(self, X: Any) -> validation.FeatureTable:
        check_is_fitted(self)
        if isinstance(X, validation.FeatureTable):
            return X
        if is_images(X):
            table, _ = self._embed(find_images(X), self._fitted.signature)
        else:
            table = validation.read_features(X, self._fitted.columns)
        return self._checked(table)

    def _checked(self, table: validation.FeatureTable) -> validation.FeatureTable:
        if table.values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {type(self).__name__} is "
                f"expecting {self.n_features_in_} features as input. Use the same backbone or "
                "columns as in fit. If X is one greyscale image, pass [X]."
            )
        return table

    def _labelled(self, values: np.ndarray, table: validation.FeatureTable) -> xr.DataArray:
        return xr.DataArray(
            values, {"sample": table.samples, "class": self.classes_}, ("sample", "class")
        )


def _check_size(names: np.ndarray, least_classes: int) -> None:
    classes, _ = validation.read_classes(names, least_classes)
    if len(classes) > MAX_CLASSES or len(names) > MAX_EXAMPLES:
        raise ValueError(
            f"There are {len(names):,} examples of {len(classes):,} classes; the limits are "
            f"{MAX_EXAMPLES:,} examples and {MAX_CLASSES:,} classes. Fit to a subset."
        )
