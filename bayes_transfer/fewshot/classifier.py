"""The few-shot classifier: it validates, calls the model and the inference, and labels results."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import find_images, is_images
from bayes_transfer.fewshot import pool, reporting, selection, zoo
from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.estimator import Labelled, SoftmaxEstimator
from bayes_transfer.fewshot.features import softmax_weights
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.priors import IsotropicPrior, Priors, shipped_priors
from bayes_transfer.fewshot.shortcuts import cues, environments
from bayes_transfer.fewshot.shortcuts.discovery import discount_shortcuts
from bayes_transfer.fewshot.shortcuts.model import model_data
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.task import Task
from bayes_transfer.fewshot.task_posterior import TaskPosterior
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.fewshot.weights.densities import Examples
from bayes_transfer.fewshot.weights.posterior import WeightPosterior
from bayes_transfer.inference.small_models import blas_threads_for


class FewShotClassifier(SoftmaxEstimator):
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
        chapter 4) learns from the backbone's own softmax weights. Or one of the weight priors in
        `bayes_transfer.fewshot`; unless it is fitted already, it is fitted to those weights.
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
        prior: str | WeightPrior = "hierarchical",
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

    def fit(
        self, X: Any, y: Any = None, *, unlabelled: Any = None, environment: Any = None
    ) -> Self:
        """Learn from labelled examples. A folder with one subfolder per class needs no ``y``.

        ``unlabelled`` images or rows of the same classes sharpen the posterior, most of all at one
        or two examples per class. They may be the very ones that are to be classified.

        ``environment`` says which camera or site each example comes from: one label per example,
        or ``"subfolders"`` for a folder laid out as class/environment/image. Whatever goes with
        the class more in one environment than in another is then discounted; see `shortcuts_`.
        """
        return self._fit(X, y, unlabelled, environment, extend=False)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        *,
        unlabelled: Any = None,
        environment: Any = None,
    ) -> Self:
        """Add examples, of known classes or new ones, and perhaps more ``unlabelled`` ones.

        The result is that of one `fit` to all examples so far, whose features are kept, so nothing
        is forgotten. scikit-learn's ``classes`` is not needed: a class joins with its examples.
        """
        return self._fit(X, y, unlabelled, environment, extend=True)

    @property
    def shortcuts_(self) -> xr.Dataset:
        """What a fit with ``environment`` discounted; it may have found nothing.

        ``presence`` (shortcut, sample) runs from 0 to 1 between the shortcut's two looks, and
        ``rate`` (shortcut, environment, class) is its mean. ``probability`` is the chance that it
        is a real shortcut; it is NaN for one that comes in degrees, which passed a test instead.
        """
        check_is_fitted(self)
        return environments.describe(self._fitted)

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
        rows, information = selection.suggest(self._fitted, table.values, n)
        found = {"position": rows, "information": information}
        return pd.DataFrame(found, pd.Index(table.samples[rows], name="sample"))

    def check_labels(self) -> pd.DataFrame:
        """The labelled examples, those most likely to carry a wrong label first.

        ``mistake`` is that probability, judged with the example held out; it is empty for a class's
        only example. ``flagged`` says if it is above 0.2, and ``suggested`` is the likeliest
        other class. The fit itself takes every label as given.
        """
        check_is_fitted(self)
        return reporting.label_table(self._fitted)

    def _fit(self, X: Any, y: Any, unlabelled: Any, environment: Any, extend: bool) -> Self:
        self._check_parameters()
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
        rng = validation.random_generator(self.random_state)
        priors, prior = self._priors()
        given = self._read_labelled(X, y, extend, least_classes=2)
        features = given.table.values
        self._check_width(features.shape[1], priors, prior)
        classes, labels = validation.read_classes(given.names)
        counts = np.bincount(labels)
        frequencies = validation.read_frequencies(self.class_frequencies, classes, counts)
        others = self._read_unlabelled(unlabelled, given, extend)
        earlier = getattr(self, "_fitted", None) if extend else None
        sites, places = environments.environments_of(environment, given, earlier, extend)
        options: dict[str, Any] = {
            "coords": {"example": given.examples, "class": classes},
            "draws": self.draws,
            "rng": rng,
            "progressbar": self.progressbar,
            "frequencies": frequencies,
        }

        with blas_threads_for(features.size + others.size):
            support = Support.fit(features, labels, Embedding.fit(features, priors.nuisance))
            shortcuts = shots = None
            if places is not None:
                filters = cues.shipped_filters(zoo.card_of(self.backbone))
                shortcuts, support, shots = discount_shortcuts(features, support, places, filters)
                options["coords"]["environment"] = sites
            hyperprior = priors.hyperprior(support.embedding.directional)
            strangeness = hyperprior.strangeness_mean, hyperprior.strangeness_sd
            novelty = NoveltyScale.fit(support.held_out_strangeness, *strangeness)
            posterior: Posterior
            if isinstance(prior, WeightPrior):
                offsets = np.tile(np.log(counts), (len(labels), 1))
                examples = Examples(features, offsets, offsets[:, :0], labels)
                posterior = WeightPosterior.infer(prior, examples, self.inference, **options)
            else:
                task = (
                    Task.with_hierarchical_prior(
                        features, support, novelty, hyperprior, others, shots
                    )
                    if prior is None
                    else Task.with_isotropic_prior(features, support, novelty, prior)
                )
                if shortcuts is not None:
                    task = replace(task, data=task.data | model_data(shortcuts, labels))
                posterior, support = (
                    TaskPosterior.infer(task, self.inference, **options),
                    task.support,
                )
            summaries = {"support": support, "novelty": novelty, "unlabelled": others}
            found = {"environments": tuple(sites), "shortcuts": shortcuts}
            return self._finish(posterior, classes, given, rng, **summaries, **found)

    def _read_unlabelled(self, unlabelled: Any, given: Labelled, extend: bool) -> np.ndarray:
        features = given.table.values
        parts = [features[:0].astype("f4")]
        if extend and hasattr(self, "_fitted") and self._fitted.unlabelled is not None:
            parts.append(self._fitted.unlabelled)
        if unlabelled is not None:
            if is_images(unlabelled):
                parts.append(self._embed(find_images(unlabelled), given.signature)[0].values)
            else:
                parts.append(validation.read_features(unlabelled, given.table.columns).values)
            if parts[-1].shape[1] != features.shape[1]:
                raise ValueError(
                    f"unlabelled has {parts[-1].shape[1]} features, but X has "
                    f"{features.shape[1]}. Use the same backbone or columns for both."
                )
        rows = np.concatenate(parts)
        return rows[pool.distinct_rows(rows, features, pool.MAX_POOL)]

    def _check_parameters(self) -> None:
        if not isinstance(self.prior, WeightPrior) and not (
            isinstance(self.prior, str) and self.prior in ("hierarchical", "isotropic")
        ):
            raise ValueError(
                "prior must be one of 'hierarchical', 'isotropic' or a weight prior such as "
                f"bt.fewshot.GaussianPrior(); got {self.prior!r}."
            )
        super()._check_parameters()

    def _priors(self) -> tuple[Priors, WeightPrior | IsotropicPrior | None]:
        """What the zoo knows of the backbone, and the prior unless it is the hierarchical one."""
        card = zoo.card_of(self.backbone)
        priors = shipped_priors(card)
        if card is None and self.backbone is not None:
            from bayes_transfer.fewshot.backbones import check_backbone

            check_backbone(self.backbone)
        if isinstance(self.prior, WeightPrior):
            return priors, self.prior._fitted_to(lambda: softmax_weights(self.backbone))
        if self.prior == "hierarchical":
            return priors, None
        return priors, priors.isotropic or IsotropicPrior.fit(softmax_weights(self.backbone))

    def _check_width(
        self, width: int, priors: Priors, prior: WeightPrior | IsotropicPrior | None
    ) -> None:
        known = prior if isinstance(prior, IsotropicPrior) else priors.isotropic
        if known is not None and len(known.mean) != width:
            raise ValueError(
                f"X has {width} features, but the backbone {self._backbone_name()} gives "
                f"{len(known.mean)}. Name the backbone that made them, or pass backbone=None. "
                "If X is one greyscale image, pass [X]."
            )
        if isinstance(prior, WeightPrior):
            prior._check_width(width, "X has")
