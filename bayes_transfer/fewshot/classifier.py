"""The few-shot classifier: it validates, calls the model and the inference, and labels results."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import validation
from bayes_transfer.data.columns import label
from bayes_transfer.data.pairing import paired
from bayes_transfer.fewshot import pool, reporting, selection, task, zoo
from bayes_transfer.fewshot.batches import BatchQuestions
from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.estimator import Setup
from bayes_transfer.fewshot.features import softmax_weights
from bayes_transfer.fewshot.inputs import LinearInputs
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.priors import Priors, shipped_priors
from bayes_transfer.fewshot.reading import Labelled
from bayes_transfer.fewshot.shortcuts import cues, environments
from bayes_transfer.fewshot.shortcuts.discovery import discount_shortcuts
from bayes_transfer.fewshot.shortcuts.model import Environments
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.fewshot.weights.gaussian import GaussianPrior
from bayes_transfer.inference.deferred import pm


class FewShotClassifier(BatchQuestions):
    """Bayesian softmax classification from a few examples per class.

    A pretrained network turns images into features; a prior learnt from other classes and the
    labelled examples give a posterior over the softmax weights; predictions average over it.

    Wherever a method takes ``X``, it is images (a folder, a list of paths, or a uint8 array
    N x H x W or N x H x W x 3) or a 2-D table of features.

    Parameters
    ----------
    backbone, framing
        As in `extract_features`, or None for embeddings from elsewhere. ``"auto"`` is the backbone
        with which features are tagged, and otherwise ``"dinov2-small"``; a weight prior needs
        softmax weights, and gets ``"resnet18"``. For an array of another width than that
        backbone's, it is None.
    prior
        ``"hierarchical"`` centres each class's weights on its mean and infers a temperature; it
        is calibrated without tuning. Or one of the weight priors in `bayes_transfer.fewshot`,
        which is fitted to the backbone's own softmax weights unless it is fitted already.
        ``"isotropic"`` is ``GaussianPrior()``, the choice of Rojas-Carulla (2018, chapter 4).
    literal
        Use a weight prior just as it was fitted, as the thesis does. It is then too narrow to give
        calibrated probabilities, so by default the scale of the weights is inferred.
    class_frequencies
        How common the classes are among new images: ``"uniform"``, ``"observed"`` (as among the
        labelled ones), a dict from class to frequency, or ``"batch"`` to infer them from the very
        images that are predicted. It can be changed after the fit.
    priors
        Other priors for variables of `model_`, as in ``{"temperature": pm.LogNormal.dist(2, 1)}``.
    model
        A function that takes the default ``pm.Model`` and returns the one to fit and predict from.
    inference, draws, tune, chains, target_accept
        As in `bayes_transfer.sample`. MAP gives probabilities but no intervals.
    device
        For the backbone and the sampler. By default each goes where it is faster.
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
        backbone: Any = "auto",
        *,
        framing: str = "whole",
        prior: str | WeightPrior = "hierarchical",
        literal: bool = False,
        class_frequencies: Any = "uniform",
        priors: Mapping[str, Any] | None = None,
        model: Callable[[pm.Model], pm.Model] | None = None,
        inference: str = "auto",
        draws: int = 1000,
        tune: int | None = None,
        chains: int | None = None,
        target_accept: float | None = None,
        device: str | None = None,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.backbone = backbone
        self.framing = framing
        self.prior = prior
        self.literal = literal
        self.class_frequencies = class_frequencies
        self.priors = priors
        self.model = model
        self.inference = inference
        self.draws = draws
        self.tune = tune
        self.chains = chains
        self.target_accept = target_accept
        self.device = device
        self.progressbar = progressbar
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        group: Any = None,
        unlabelled: Any = None,
        environment: Any = None,
    ) -> Self:
        """Learn from labelled examples. A folder with one subfolder per class needs no ``y``.

        Near-copies are found, count as one example and are held out together. ``group`` names
        further examples that belong together, such as a burst or an occasion.

        ``unlabelled`` images or rows of the same classes sharpen the posterior, most of all at one
        or two examples per class. They may be the very ones that are to be classified.

        ``environment`` says which camera or site each example comes from: one label per example,
        or ``"subfolders"`` for a folder laid out as class/environment/image. Whatever goes with
        the class more in one environment than in another is then discounted; see `shortcuts_`.
        """
        return self._fit(
            X, y, False, 2, group=group, unlabelled=unlabelled, environment=environment
        )

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        *,
        group: Any = None,
        unlabelled: Any = None,
        environment: Any = None,
    ) -> Self:
        """Add examples, of known classes or new ones, and perhaps more ``unlabelled`` ones.

        The result is that of one `fit` to all examples so far, whose features are kept, so nothing
        is forgotten. scikit-learn's ``classes`` is not needed: a class joins with its examples.
        """
        arguments = {"group": group, "unlabelled": unlabelled, "environment": environment}
        return self._fit(X, y, True, 2, may_add=True, **arguments)

    def sample_prior_predictive(
        self,
        X: Any,
        y: Any = None,
        *,
        group: Any = None,
        unlabelled: Any = None,
        environment: Any = None,
        draws: int = 500,
        random_state: Any = None,
    ) -> xr.DataTree:
        """Draw from the model that `fit` would build, before it has seen the labels.

        The groups are ``prior``, ``prior_predictive`` and ``observed_data``. The class means in
        ``scores`` do come from the labels, each example's own left out.
        """
        arguments = {"group": group, "unlabelled": unlabelled, "environment": environment}
        return self._prior_predictive(X, y, 2, draws, random_state, **arguments)

    @property
    def shortcuts_(self) -> xr.Dataset:
        """What a fit with ``environment`` discounted; it may have found nothing.

        ``presence`` (shortcut, sample) runs from 0 to 1 between the shortcut's two looks, and
        ``rate`` (shortcut, environment, class) is its mean. ``probability`` is the chance that it
        is a real shortcut; it is NaN for one that comes in degrees, which passed a test instead.
        """
        return environments.describe(self._state)

    def novelty_score(self, X: Any) -> xr.DataArray:
        """From 0 to 1 over ``sample``: high for images that belong to none of the classes.

        It estimates the share of the classes' own images that look less unusual, so flagging
        scores above 0.95 wrongly flags up to about one in twenty of those. With one example per
        class few scores get that high, so go by their order.
        """
        table = self._read(X)
        return xr.DataArray(
            self._fitted.novelty_score(table.values), {"sample": table.samples}, "sample", "novelty"
        )

    def suggest(self, pool: Any, n: int = 10) -> pd.DataFrame:
        """The ``n`` images or rows of ``pool`` to label next, best first, indexed by sample.

        ``position`` is the place in ``pool``. ``information`` is what the label is expected to
        tell of the class of another sample from the pool, in nats, given the labels above it.
        Samples that are labelled already, and copies, are passed over.
        """
        n, table = validation.positive_integer("n", n), self._read(pool)
        rows, information = selection.suggest(
            self._state, self._predictive(table.values), table.values, n
        )
        found = {"position": rows, "information": information}
        return pd.DataFrame(found, pd.Index(table.samples[rows], name="sample"))

    def check_labels(self) -> pd.DataFrame:
        """The labelled examples, those most likely to carry a wrong label first.

        ``mistake`` is that probability, judged with the example held out; it is empty for a class's
        only example. ``flagged`` says if it is above 0.2, and ``suggested`` is the likeliest
        other class. The fit itself takes every label as given.
        """
        return reporting.label_table(self._state)

    def _pose(
        self,
        given: Labelled,
        point: bool,
        group: Any = None,
        unlabelled: Any = None,
        environment: Any = None,
        may_add: bool = False,
        **_: Any,
    ) -> Setup:
        if environment is not None and (unlabelled is not None or self.prior != "hierarchical"):
            raise ValueError(
                "`environment` needs prior='hierarchical' and no `unlabelled`: the other priors "
                "and unlabelled examples would bring the shortcut back. Leave them out."
            )
        if unlabelled is not None and self.prior != "hierarchical":
            raise ValueError(
                "Only prior='hierarchical' can learn from unlabelled examples: the other priors "
                "say nothing of where images lie. Use it, or leave out `unlabelled`."
            )
        X, backbone = given.table.values, given.reader.backbone
        priors, prior = self._priors_for(backbone, X.shape[1])
        classes, labels = validation.read_classes(given.names)
        self._fixed_frequencies(classes, labels)
        named, others = _read_groups(group, given), _read_unlabelled(unlabelled, given)
        sites, places = environments.environments_of(environment, given, may_add)

        support = Support.fit(X, labels, Embedding.fit(X, priors.nuisance), named)
        hyperprior, found, shots = priors.hyperprior(support.embedding.directional), None, None
        if places is not None:
            filters = cues.shipped_filters(zoo.card_of(backbone))
            found, support, shots = discount_shortcuts(X, support, places, filters)
        strangeness = hyperprior.strangeness_mean, hyperprior.strangeness_sd
        novelty = NoveltyScale.fit(support.held_out_strangeness, *strangeness)
        if prior is None:
            posed, support = task.hierarchical(X, support, hyperprior, others, point, shots)
        elif self.literal:
            posed = task.literal(
                X, labels, prior, LinearInputs(np.zeros((len(classes), X.shape[1])))
            )
        else:
            posed = task.with_inferred_scale(X, support, prior, point)
        if found is not None:
            term, rows = Environments.of(found, labels)
            with_term = replace(posed.task, rows=posed.task.rows | rows, environments=term)
            posed = replace(posed, task=with_term)
        fields = {"support": support, "novelty": novelty, "shortcuts": found, "named": named}
        others_kept = others if len(others) else None
        return posed, classes, fields | {"unlabelled": others_kept, "environments": tuple(sites)}

    def _default_backbone(self) -> str:
        return zoo.DEFAULT if self.prior == "hierarchical" else zoo.WITH_SOFTMAX

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.prior, WeightPrior) and not (
            isinstance(self.prior, str) and self.prior in ("hierarchical", "isotropic")
        ):
            raise ValueError(
                "prior must be one of 'hierarchical', 'isotropic' or a weight prior such as "
                f"bt.fewshot.GaussianPrior(); got {self.prior!r}."
            )
        if self.literal and self.prior == "hierarchical":
            raise ValueError(
                "literal=True applies to weight priors. Pass one, such as 'isotropic'."
            )

    def _priors_for(self, backbone: Any, width: int) -> tuple[Priors, WeightPrior | None]:
        """What the zoo knows of the backbone, and the fitted weight prior if there is to be one."""
        card = zoo.card_of(backbone)
        priors = shipped_priors(card)
        if card is None and backbone is not None:
            from bayes_transfer.fewshot.backbones import check_backbone

            check_backbone(backbone)
        if priors.nuisance is not None and priors.nuisance.shape[1] != width:
            raise ValueError(
                f"X has {width} features, but the backbone {card} gives "
                f"{priors.nuisance.shape[1]}. "
                "Name the backbone that made them, as in backbone='resnet18', or pass "
                "backbone=None. If X is one greyscale image, pass [X]."
            )
        if self.prior == "hierarchical":
            return priors, None
        shipped = priors.base_weights
        prior = self.prior if isinstance(self.prior, WeightPrior) else GaussianPrior()
        prior = prior._fitted_to(lambda: softmax_weights(backbone) if shipped is None else shipped)
        prior._check_width(width, "X has")
        return priors, prior


def _read_unlabelled(unlabelled: Any, given: Labelled) -> np.ndarray:
    features = given.table.values
    parts = [features[:0].astype("f4")]
    if given.earlier is not None and given.earlier.arrays.unlabelled is not None:
        parts.append(given.earlier.arrays.unlabelled)
    if unlabelled is not None:
        parts.append(replace(given.reader, width=None).read(unlabelled).values)
        if parts[-1].shape[1] != features.shape[1]:
            raise ValueError(
                f"unlabelled has {parts[-1].shape[1]} features, but X has "
                f"{features.shape[1]}. Use the same backbone or columns for both."
            )
    rows = np.concatenate(parts)
    return rows[pool.distinct_rows(rows, features, pool.MAX_POOL)]


def _read_groups(group: Any, given: Labelled) -> np.ndarray:
    """A digest of each example's group, so that a saved fit holds no name; 0 where it has none."""
    named, added = np.zeros(len(given.names), np.int64), len(given.given)
    if given.earlier is not None and given.earlier.arrays.named is not None:
        named[:-added] = given.earlier.arrays.named
    if group is None:
        return named
    names = np.asarray(paired(group, given.given, "group", optional=True), dtype=object)
    if names.shape != (added,):
        raise ValueError(
            f"group must hold one name for each of the {added:,} examples, or None for one that "
            f"stands alone; got shape {names.shape}."
        )
    for row in np.flatnonzero(pd.notna(names)):
        if text := label(names[row]):
            named[row - added] = int(hashlib.sha256(text.encode()).hexdigest()[:15], 16)
    return named
