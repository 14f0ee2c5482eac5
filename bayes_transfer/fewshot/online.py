"""Old and new classes together: the thesis's online setting."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.fewshot.estimator import SoftmaxEstimator
from bayes_transfer.fewshot.extended import ExtendedPosterior, OldClasses
from bayes_transfer.fewshot.features import softmax_layer
from bayes_transfer.fewshot.weights.base import WeightPrior, read_weights
from bayes_transfer.fewshot.weights.densities import Examples
from bayes_transfer.fewshot.weights.gaussian import GaussianPrior
from bayes_transfer.inference.small_models import blas_threads_for

_BASE = ("base_weights", "base_bias", "base_classes")
_MAX_OLD_CLASSES = 30_000


class OnlineClassifier(SoftmaxEstimator):
    """Add classes to a pretrained softmax layer, from a few examples of each.

    The old classes keep their weights. The new ones get the prior that those weights suggest, and
    are fitted in a softmax over all classes, so that they neither swamp the old ones nor lose to
    them. It predicts as `FewShotClassifier` does, over old and new classes.

    Parameters
    ----------
    backbone
        One that has a softmax layer; or any, or None, if ``base_weights`` are given.
    prior
        A weight prior, by default ``GaussianPrior()``. Unless it is fitted already, it is fitted
        to the old classes' weights.
    new_share
        The share of new images that you expect to be of the new classes, such as 0.5. By default
        every class is equally common, so five new ones beside ImageNet's get 0.5% and seldom win.
    base_weights, base_bias, base_classes
        The layer to extend, instead of the backbone's: its weights (class, feature), and
        optionally a bias and a name for each class. New classes get the mean bias.
    inference, draws, device, progressbar, random_state
        As in `FewShotClassifier`.

    Attributes
    ----------
    classes_ : ndarray
        Old and new, sorted. ImageNet's are named as in ``"n02123045 tabby"``.
    new_classes_ : ndarray
    """

    def __init__(
        self,
        backbone: Any = "resnet18",
        *,
        prior: WeightPrior | None = None,
        new_share: float | None = None,
        base_weights: Any = None,
        base_bias: Any = None,
        base_classes: Any = None,
        inference: str = "nuts",
        draws: int = 1000,
        device: str | None = None,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.backbone = backbone
        self.prior = prior
        self.new_share = new_share
        self.base_weights = base_weights
        self.base_bias = base_bias
        self.base_classes = base_classes
        self.inference = inference
        self.draws = draws
        self.device = device
        self.progressbar = progressbar
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the new classes. Examples of old classes may be among them, and guard those."""
        return self._fit(X, y, extend=False)

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Add examples and classes, as `FewShotClassifier.partial_fit` does."""
        return self._fit(X, y, extend=True)

    @property
    def new_classes_(self) -> np.ndarray:
        return self.classes_[self._extended.is_new]

    def accuracy(self, X: Any, y: Any = None) -> pd.DataFrame:
        """The ``accuracy`` on test ``samples`` of the old classes, the new ones, and all.

        Every prediction is among all classes. A label that names none counts as a miss under "all".
        """
        truth, guesses = self._truth_and_guesses(X, y)
        new = self._extended.is_new[truth]
        groups = {"old": (truth >= 0) & ~new, "new": (truth >= 0) & new, "all": truth >= -1}
        hits = pd.Series(truth == guesses)
        table = {name: (hits[rows].mean(), rows.sum()) for name, rows in groups.items()}
        frame = pd.DataFrame.from_dict(table, orient="index", columns=["accuracy", "samples"])
        return frame.rename_axis("classes")

    @property
    def _extended(self) -> ExtendedPosterior:
        assert isinstance(self._posterior, ExtendedPosterior)
        return self._posterior

    def _fit(self, X: Any, y: Any, extend: bool) -> Self:
        self._check_parameters()
        prior = GaussianPrior() if self.prior is None else self.prior
        if not isinstance(prior, WeightPrior):
            raise ValueError(
                f"prior must be a weight prior such as bt.fewshot.GaussianPrior(); got {prior!r}."
            )
        if self.new_share is not None:
            validation.probability("new_share", self.new_share)
        rng = validation.random_generator(self.random_state)
        weights, bias, old_names = self._layer(extend)
        given = self._read_labelled(X, y, extend, least_classes=1)
        features = given.table.values
        if features.shape[1] != weights.shape[1]:
            raise ValueError(
                f"X has {features.shape[1]} features, but the old classes' weights have the shape "
                f"{weights.shape} (classes x features). Use the features that they were trained on."
            )
        prior = prior._fitted_to(lambda: weights)
        prior._check_width(features.shape[1], "X has")

        classes, positions = np.unique(
            validation.join_labels(old_names, given.names), return_inverse=True
        )
        old = OldClasses(weights, bias, positions[: len(weights)])
        new = np.setdiff1d(positions, old.positions)
        if not len(new):
            raise ValueError(
                f"The labels {np.unique(given.names)[:10].tolist()} all name old classes, so there "
                "is no class to add. Give the new classes names of their own."
            )
        own = positions[len(weights) :]
        labels = np.where(np.isin(own, new), np.searchsorted(new, own), len(new))
        examples = Examples(features, np.zeros((len(own), len(new))), old.rival(features), labels)
        with blas_threads_for(features.size):
            posterior = ExtendedPosterior.infer(
                prior,
                examples,
                self.inference,
                coords={"example": given.examples, "class": classes[new]},
                draws=self.draws,
                rng=rng,
                progressbar=self.progressbar,
                frequencies=self._frequencies(len(new), len(weights)),
                old=old,
            )
            return self._finish(posterior, classes, given, rng)

    def _frequencies(self, new: int, old: int) -> np.ndarray:
        """Of each new class, and last of any one old class."""
        share = new / (new + old) if self.new_share is None else self.new_share
        return np.append(np.full(new, share / new), (1 - share) / old)

    def _layer(self, extend: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The old classes' weights, bias and names."""
        if extend and hasattr(self, "_fitted"):
            old = self._extended.old
            return old.weights, old.bias, self.classes_[old.positions]
        if self.base_weights is None:
            layer = softmax_layer(self.backbone)
            weights, bias, names = layer.weights, layer.bias, layer.classes
        else:
            weights = read_weights(self.base_weights)
            bias = np.zeros(len(weights))
            names = np.array([f"class {i}" for i in range(len(weights))])
        if self.base_bias is not None:
            column = (
                self.base_bias.detach() if hasattr(self.base_bias, "detach") else self.base_bias
            )
            bias = validation.read_features(np.asarray(column).reshape(-1, 1)).values[:, 0]
        names = np.asarray(names if self.base_classes is None else self.base_classes)
        if (
            not len(bias)
            == names.size
            == len(set(names.ravel()))
            == len(weights)
            <= _MAX_OLD_CLASSES
        ):
            raise ValueError(
                f"There are weights of {len(weights):,} old classes, {len(bias):,} biases and "
                f"{len(set(names.ravel())):,} distinct names. Give base_bias and base_classes one "
                f"entry for each row of the weights, of which there may be {_MAX_OLD_CLASSES:,}."
            )
        return weights, bias.astype(float), validation.read_labels(names, len(weights))

    def _settings(self) -> dict[str, Any]:
        """The layer is saved among the arrays, so these say only which parts of it were given."""
        settings = super()._settings()
        module = not isinstance(self.backbone, str)
        return settings | {name: module or settings[name] is not None for name in _BASE}

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored = super()._restore(saved)
        for name, value in zip(_BASE, restored._layer(extend=True), strict=True):
            setattr(restored, name, value if getattr(restored, name) else None)
        return restored
