"""The few-shot classifier: it validates, calls the model and the inference, and labels results."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.files import PathLike, writable_path
from bayes_transfer.data.images import ImageSet, find_images, is_images
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.fewshot import reporting, saving, zoo
from bayes_transfer.fewshot.features import embed_images
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.priors import IsotropicPrior, Priors, shipped_priors
from bayes_transfer.fewshot.task import Task
from bayes_transfer.inference.compiled import compile_once
from bayes_transfer.inference.fit import METHODS, fit
from bayes_transfer.inference.small_models import blas_threads_for

MAX_CLASSES = 1000
MAX_EXAMPLES = 10_000


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Bayesian softmax classification from a few examples per class.

    A pretrained network turns images into features; a prior learnt from other classes and the
    labelled examples give a posterior over the softmax weights; predictions average over it.

    Wherever a method takes ``X``, it is images (a folder, a list of paths, or a uint8 array
    N x H x W or N x H x W x 3) or a 2-D table of features.

    Parameters
    ----------
    backbone
        As in `extract_features`, or None for embeddings from elsewhere.
    prior
        ``"hierarchical"`` centres each class's weights on its mean and infers a temperature; it
        is calibrated without tuning. ``"isotropic"`` is the Gaussian that Rojas-Carulla (2018,
        chapter 4) learns from the backbone's own softmax weights.
    inference
        ``"nuts"``, ``"laplace"`` or ``"map"``. MAP gives probabilities but no intervals.
    class_frequencies
        How common the classes are among new images: ``"uniform"``, ``"observed"`` (as among the
        labelled ones), or a dict from class to frequency.
    draws
        Draws in each of NUTS's four chains, or in all from the Laplace approximation.
    device
        The Torch device for the backbone; by default CUDA, else MPS, else the CPU.
    progressbar
        Show progress on steps that take more than a moment.
    random_state
        An int makes the fit repeatable.

    Attributes
    ----------
    classes_ : ndarray
        Sorted; the order of the columns of `predict_proba`.
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a DataFrame with named columns.
    model_ : pymc.Model
    idata_ : xarray.DataTree

    Examples
    --------
    >>> clf = FewShotClassifier(random_state=0).fit("photos/labelled")  # doctest: +SKIP
    >>> clf.predict_interval("photos/new", prob=0.9)  # doctest: +SKIP
    """

    def __init__(
        self,
        backbone: Any = "resnet18",
        *,
        prior: str = "hierarchical",
        inference: str = "nuts",
        class_frequencies: Any = "uniform",
        draws: int = 1000,
        device: str | None = None,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.backbone = backbone
        self.prior = prior
        self.inference = inference
        self.class_frequencies = class_frequencies
        self.draws = draws
        self.device = device
        self.progressbar = progressbar
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from labelled examples. A folder with one subfolder per class needs no ``y``."""
        self._check_parameters()
        rng = validation.random_generator(self.random_state)

        images = find_images(X, labelled=y is None) if is_images(X) else None
        given = validation.read_features(X) if images is None else images
        classes, labels = _read_classes(_labels_of(given, y))
        frequencies = validation.read_frequencies(
            self.class_frequencies, classes, np.bincount(labels)
        )
        priors, isotropic = self._priors()
        table, signature = (
            self._embed(given) if isinstance(given, ImageSet) else (given, np.zeros(0))
        )
        features = table.values.astype(float)
        self._check_width(features.shape[1], priors, isotropic)

        with blas_threads_for(features.size):
            task = Task.prepare(features, labels, priors, isotropic)
            idata = fit(
                compile_once(task.build, task.data),
                self.inference,
                data=task.data,
                coords={"example": _unique_names(table.samples), "class": classes},
                draws=self.draws,
                rng=rng,
                progressbar=self.progressbar,
            )
            posterior = Posterior(task, idata, frequencies, int(rng.integers(2**63)))
            idata["posterior_predictive"] = posterior.replicate_labels(rng)
        thumbnails = reporting.labelled_thumbnails(posterior, features, images)
        return self._adopt(
            saving.Fitted(posterior, classes, features, table.columns, signature, thumbnails)
        )

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior, with its likelihood and predictive groups, for ArviZ."""
        return self._posterior.idata

    @property
    def model_(self) -> pm.Model:
        """The PyMC model that `idata_` was drawn from."""
        return self._posterior.model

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

    def novelty_score(self, X: Any) -> xr.DataArray:
        """From 0 to 1 over ``sample``: high for images that belong to none of the classes.

        It estimates the share of the classes' own images that look less unusual, so flagging
        scores above 0.95 wrongly flags up to about one in twenty of those. With one example per
        class few scores get that high, so go by their order.
        """
        table = self._read(X)
        return xr.DataArray(
            self._posterior.novelty(table.values), {"sample": table.samples}, "sample", "novelty"
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy. Labels are matched by name, and may come from the subfolders of ``X``."""
        check_is_fitted(self)
        given = find_images(X) if is_images(X) else self._read(X)
        truth = validation.class_positions(_labels_of(given, y), self.classes_)
        if len(truth) and (truth < 0).all():
            raise ValueError(
                f"None of the labels is among the classes {self.classes_[:30].tolist()}. "
                "Use the same names as in fit."
            )
        predicted = self.predict_proba(given).argmax(axis=1)
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))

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

        The held-out columns are empty for a class with one example, and for the isotropic prior.
        """
        return reporting.class_table(self._posterior, self.classes_)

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
            labels = getattr(images, "labels", None) if y is None else _labels_of(table, y)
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
        storage.write(path, saving.to_saved(self.get_params(deep=False), self._fitted))

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        parameters, fitted = saving.from_saved(saved)
        return cls(**parameters)._adopt(fitted)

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

    def _check_parameters(self) -> None:
        validation.one_of("prior", self.prior, ("hierarchical", "isotropic"))
        validation.one_of("inference", self.inference, METHODS)
        validation.positive_integer("draws", self.draws, least=10)

    def _backbone_name(self) -> str:
        named = self.backbone is None or isinstance(self.backbone, str)
        return str(self.backbone) if named else type(self.backbone).__name__

    def _priors(self) -> tuple[Priors, IsotropicPrior | None]:
        card = zoo.card_of(self.backbone)
        priors, weights = shipped_priors(card), None
        if card is None and self.backbone is not None:
            from bayes_transfer.fewshot import backbones

            backbones.check_backbone(self.backbone)
            if self.prior == "isotropic":
                weights = backbones.load_backbone(self.backbone).softmax_weights
        if self.prior != "isotropic":
            return priors, None
        if priors.isotropic is None and weights is None:
            raise ValueError(
                "prior='isotropic' is learnt from the backbone's softmax weights, and "
                f"backbone={self._backbone_name()} offers none. Use a timm model that has its "
                "classifier, or prior='hierarchical'."
            )
        return priors, priors.isotropic if weights is None else IsotropicPrior.fit(weights)

    def _check_width(self, width: int, priors: Priors, isotropic: IsotropicPrior | None) -> None:
        known = isotropic or priors.isotropic
        if known is not None and len(known.mean) != width:
            raise ValueError(
                f"X has {width} features, but the backbone {self._backbone_name()} gives "
                f"{len(known.mean)}. Name the backbone that made them, or pass backbone=None. "
                "If X is one greyscale image, pass [X]."
            )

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
        from bayes_transfer.fewshot.backbones import load_backbone

        backbone = load_backbone(self.backbone)
        if expected is not None and expected.size and not backbone.has_signature(expected):
            raise ValueError(
                f"The backbone {self._backbone_name()} gives other features than the one that this "
                "classifier was fitted with. Restore that one, or fit again."
            )
        features = embed_images(images, backbone, device=self.device, progressbar=self.progressbar)
        return validation.read_features(features), backbone.signature

    def _read(self, X: Any) -> validation.FeatureTable:
        check_is_fitted(self)
        if isinstance(X, validation.FeatureTable):
            return X
        if is_images(X):
            table, _ = self._embed(find_images(X), self._fitted.signature)
        else:
            table = validation.read_features(X, self._fitted.columns)
        if table.values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but FewShotClassifier is expecting "
                f"{self.n_features_in_} features as input. Use the same backbone or columns as in "
                "fit. If X is one greyscale image, pass [X]."
            )
        return table

    def _labelled(self, values: np.ndarray, table: validation.FeatureTable) -> xr.DataArray:
        return xr.DataArray(
            values, {"sample": table.samples, "class": self.classes_}, ("sample", "class")
        )


def _labels_of(given: ImageSet | validation.FeatureTable, y: Any) -> np.ndarray:
    if y is None and (y := getattr(given, "labels", None)) is None:
        raise ValueError(
            "FewShotClassifier requires y to be passed, but the target y is None. "
            "Pass one label per sample, or a folder with one subfolder per class."
        )
    return validation.read_labels(y, len(given))


def _read_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    classes, positions = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(
            f"The labels name {len(classes)} class(es), {classes.tolist()}, but at least 2 are "
            "needed. Add examples of another class."
        )
    if len(classes) > MAX_CLASSES or len(labels) > MAX_EXAMPLES:
        raise ValueError(
            f"There are {len(labels):,} examples of {len(classes):,} classes; the limits are "
            f"{MAX_EXAMPLES:,} examples and {MAX_CLASSES:,} classes. Fit to a subset."
        )
    return classes, positions


def _unique_names(samples: np.ndarray) -> np.ndarray:
    """Coordinates that ArviZ can index by and netCDF can store."""
    names = samples if samples.dtype.kind in "iuU" else np.array([str(name) for name in samples])
    return names if len(np.unique(names)) == len(names) else np.arange(len(names))
