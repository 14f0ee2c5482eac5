"""Old and new classes together: the thesis's online setting."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer import storage
from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import softmax_layer
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.fewshot.centres.discriminant import solve_scatter
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import group_means
from bayes_transfer.fewshot.estimator import SoftmaxEstimator
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model import posing
from bayes_transfer.fewshot.model.posing import LinearInputs, OldClasses
from bayes_transfer.fewshot.reading import Labelled, Samples
from bayes_transfer.priors.base import WeightPrior, read_weights
from bayes_transfer.priors.gaussian import GaussianPrior
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.types import Seed, TableLike

_BASE = ("base_weights", "base_bias", "base_classes")
_MAX_OLD_CLASSES = 30_000


@with_constructor
class OnlineClassifier(SoftmaxEstimator):
    """Add classes to a pretrained softmax layer, from a few examples of each.

    The old classes keep their weights. The new ones get the prior that those weights suggest,
    centred on their own examples, and are fitted in a softmax over all classes, so that they
    neither swamp the old ones nor lose to them. It predicts as `FewShotClassifier` does.

    Parameters
    ----------
    backbone, framing
        One that has a softmax layer; or any, or None, if ``base_weights`` are given.
    prior
        A weight prior, by default ``GaussianPrior()``. Unless it is fitted already, it is fitted
        to the old classes' weights.
    literal
        Leave the prior centred on the old classes' mean, as the thesis does. A new class is then
        out of reach of fewer than about ten examples.
    new_share
        The share of new images that you expect to be of the new classes, such as 0.5. By default
        every class is equally common. It can be changed after the fit.
    base_weights, base_bias, base_classes
        The layer to extend, instead of the backbone's: its weights (class, feature), and
        optionally a bias and a name for each class. New classes get the mean bias.
    priors, model, inference, draws, tune, chains, target_accept, device, progressbar, random_state
        As in `FewShotClassifier`.

    Attributes
    ----------
    classes_ : ndarray
        Old and new, sorted. ImageNet's are named as in ``"n02123045 tabby"``.
    new_classes_ : ndarray
    """

    backbone: zoo.BackboneLike | None = zoo.WITH_SOFTMAX
    _: KW_ONLY
    prior: WeightPrior | None = None
    new_share: float | None = None
    base_weights: TableLike | None = None
    base_bias: ArrayLike | None = None
    base_classes: ArrayLike | None = None

    def fit(self, X: Samples, y: PerSample | None = None) -> Self:
        """Learn the new classes. Examples of old classes may be among them, and guard those."""
        return self._fit(self._read_all(X, y))

    def partial_fit(
        self, X: Samples, y: PerSample | None = None, classes: ArrayLike | None = None
    ) -> Self:
        """Add examples and classes, as `FewShotClassifier.partial_fit` does."""
        return self._fit(self._read_all(X, y, partial=True))

    def sample_prior_predictive(
        self, X: Samples, y: PerSample | None = None, *, draws: int = 500, random_state: Seed = None
    ) -> xr.DataTree:
        """Draw from the model that `fit` would build. Its last outcome is "any old class"."""
        return self._prior_predictive(self._read_all(X, y), draws, random_state)

    @property
    def new_classes_(self) -> np.ndarray:
        return self.classes_[self._state.is_new]

    def accuracy(self, X: Samples, y: PerSample | None = None) -> pd.DataFrame:
        """The ``accuracy`` on test ``samples`` of the old classes, the new ones, and all.

        Every prediction is among all classes. A label that names none counts as a miss under "all".
        """
        given, truth = self._read_test(X, y)
        guesses = self._probabilities(given).argmax(axis=1)
        new = self._state.is_new[truth]
        groups = {"old": (truth >= 0) & ~new, "new": (truth >= 0) & new, "all": truth >= -1}
        hits = pd.Series(truth == guesses)
        table = {name: (hits[rows].mean(), rows.sum()) for name, rows in groups.items()}
        frame = pd.DataFrame.from_dict(table, orient="index", columns=["accuracy", "samples"])
        return frame.rename_axis("classes")

    def summary(self) -> pd.DataFrame:
        """Per class that has examples: their number, and whether the class is new."""
        examples = np.bincount(self._state.arrays.labels, minlength=len(self.classes_))
        table = {"examples": examples, "new": self._state.is_new}
        return pd.DataFrame(table, pd.Index(self.classes_, name="class"))[examples > 0]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.prior, WeightPrior | None):
            raise ValueError(
                "prior must be a weight prior such as bt.fewshot.GaussianPrior(); got "
                f"{self.prior!r}."
            )
        if self.new_share is not None:
            validation.probability("new_share", self.new_share)

    def _read_all(self, X: Samples, y: PerSample | None, partial: bool = False) -> Labelled:
        """The examples, with the old classes among their ``classes``."""
        labelled = self._read_labelled(X, y, partial, least_classes=1)
        weights, bias, old_names = self._layer(labelled.earlier, labelled.reader.backbone)
        if (width := labelled.table.values.shape[1]) != weights.shape[1]:
            raise ValueError(
                f"X has {width} features, but the old classes' weights have the shape "
                f"{weights.shape} (classes x features). Use the features that they were trained on."
            )
        names = validation.join_labels(old_names, labelled.classes[labelled.labels])
        classes, positions = np.unique(names, return_inverse=True)
        if len(classes) == len(weights):
            raise ValueError(
                f"The labels {labelled.classes[:10].tolist()} all name old classes, so there "
                "is no class to add. Give the new classes names of their own."
            )
        old = OldClasses(weights, bias, positions[: len(weights)])
        return replace(labelled, classes=classes, labels=positions[len(weights) :], old=old)

    def _pose(self, labelled: Labelled, point: bool) -> posing.Posed:
        X, own, old = labelled.table.values, labelled.labels, labelled.old
        assert old is not None
        prior = (self.prior or GaussianPrior())._for_features(X.shape[1], lambda: old.weights)
        new = np.setdiff1d(own, old.positions)
        is_new = np.isin(own, new)
        labels = np.where(is_new, np.searchsorted(new, own), len(new))
        inputs = LinearInputs(np.zeros((len(new), X.shape[1])), old=old)
        if not self.literal:
            inputs = _centred(X[is_new], labels[is_new], old)
        return posing.literal(X, labels, prior, inputs)

    def _log_frequencies(self, X: np.ndarray | None) -> np.ndarray:
        """The log of each new class's frequency, relative to that of one old class."""
        new = int(self._state.is_new.sum())
        if self.new_share is None:
            return np.zeros(new)
        share, old = validation.probability("new_share", self.new_share), len(self.classes_) - new
        return np.full(new, np.log(share / new / ((1 - share) / old)))

    def _layer(
        self, fitted: Fitted | None, backbone: zoo.BackboneLike | None
    ) -> tuple[np.ndarray, ...]:
        """The old classes' weights, bias and names; those of a fit, if one is given."""
        if fitted is not None and (old := fitted.old) is not None:
            return old.weights, old.bias, fitted.classes[old.positions]
        if self.base_weights is None:
            layer = softmax_layer(backbone)
            weights, bias, names = layer.weights, layer.bias, layer.classes
        else:
            weights = read_weights(self.base_weights)
            bias = np.zeros(len(weights))
            names = np.array([f"class {i}" for i in range(len(weights))])
        if self.base_bias is not None:
            column = getattr(self.base_bias, "detach", lambda: self.base_bias)()
            bias = validation.read_features(np.asarray(column).reshape(-1, 1)).values[:, 0]
        names = np.asarray(names if self.base_classes is None else self.base_classes)
        distinct = len(set(names.ravel()))
        if not len(bias) == names.size == distinct == len(weights) <= _MAX_OLD_CLASSES:
            raise ValueError(
                f"There are weights of {len(weights):,} old classes, {len(bias):,} biases and "
                f"{distinct:,} distinct names. Give base_bias and base_classes one "
                f"entry for each row of the weights, of which there may be {_MAX_OLD_CLASSES:,}."
            )
        return weights, bias.astype(float), validation.read_labels(names, len(weights))

    def _saved_parameters(self) -> dict[str, Any]:
        """The layer is saved among the arrays, so these say only which parts of it were given."""
        settings = super()._saved_parameters()
        module = not isinstance(self.backbone, str)
        return settings | {name: module or settings[name] is not None for name in _BASE}

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored = super()._restore(saved)
        for name, value in zip(_BASE, restored._layer(restored._state, None), strict=True):
            setattr(restored, name, value if getattr(restored, name) else None)
        return restored


def _centred(X: np.ndarray, labels: np.ndarray, old: OldClasses) -> LinearInputs:
    """Where the prior puts new classes, given their examples.

    This is weight imprinting (Qi et al., 2018): a class's weights point along its mean, and are as
    long as the old classes'. The mean is first centred over features and whitened by the
    within-class scatter. Unfamiliar images get low logits from all old classes, so the new
    classes' intercept is set from the old classes' logits of the labelled examples.
    """
    rows, counts = X - X.mean(axis=1, keepdims=True), np.bincount(labels)
    directions = means = group_means(rows, labels)
    if np.any(residuals := rows - means[labels]):
        directions = solve_scatter(residuals, means, len(rows) - len(counts))
    middle = old.weights.mean(axis=0)
    shift = np.linalg.norm(old.weights - middle, axis=1).mean() * unit_rows(directions)
    # A class's mean lies nearer to its own examples than to new ones.
    settings = zoo.constants()["online"]
    own = np.vecdot(shift, means) * counts / (counts + settings["within"])
    margins = own + group_means(X @ middle[:, None] - old.rival(X), labels)[:, 0]
    odds = settings["odds_per_old_class"] * len(old.weights)
    return LinearInputs(shift, None, float(np.log1p(odds) - margins.mean()), old)
