"""The few-shot classifier: it validates, calls the model and the inference, and labels results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import Self

import joblib
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import softmax_weights
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.fewshot.centres.descriptions import Described
from bayes_transfer.fewshot.centres.embedding import Embedding
from bayes_transfer.fewshot.centres.support import NoveltyScale, Support
from bayes_transfer.fewshot.estimator import SoftmaxEstimator
from bayes_transfer.fewshot.model import posing
from bayes_transfer.fewshot.model.hyperpriors import ShippedPriors, priors_for, shipped_cues
from bayes_transfer.fewshot.model.posing import LinearInputs
from bayes_transfer.fewshot.reading import Batch, Descriptions, Labelled, Samples
from bayes_transfer.fewshot.review import checks, counting, mistakes, suggestions
from bayes_transfer.fewshot.review.report import UNCHECKED, Report
from bayes_transfer.fewshot.shortcuts.discovery import discount_shortcuts
from bayes_transfer.inference.changes import ModelChange, Priors
from bayes_transfer.inference.deferred import pm
from bayes_transfer.labels.audits import check_evidence
from bayes_transfer.labels.batch import Batch as LabelsBatch
from bayes_transfer.labels.covariates import read_covariates
from bayes_transfer.labels.estimator import PredictedLabels
from bayes_transfer.labels.reporting import Tally
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.gaussian import GaussianPrior
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import Seed, TableLike


@with_constructor
class FewShotClassifier(SoftmaxEstimator):
    """Bayesian softmax classification from a few examples per class.

    A pretrained network turns images or texts into features; a prior learnt from other classes and
    the labelled examples give a posterior over the softmax weights; predictions average over it.

    Wherever a method takes ``X``, it is images (a folder, a list of paths, or a uint8 array
    N x H x W or N x H x W x 3), texts (a list, an array or a Series of strings) or a 2-D table of
    features. Strings are texts if the backbone reads only those, as ``"minilm"`` does.

    Parameters
    ----------
    backbone, framing
        As in `extract_features`, or None for embeddings from elsewhere. ``"auto"`` is the backbone
        with which features are tagged, and otherwise ``"dinov2-small"``; a weight prior needs
        softmax weights, and gets ``"resnet18"``. For an array of another width than that
        backbone's, it is None.
    descriptions
        ``"names"``, or a dict that gives each class a description or several. They are the prior
        for the class's centre, as far as the examples bear them out. A described class needs no
        example. The backbone must read texts, or be ``"siglip"``.
    prior
        ``"hierarchical"`` centres each class's weights on its mean and infers a temperature; it
        is calibrated without tuning. Or one of the weight priors in `bayes_transfer.fewshot`,
        which is fitted to the backbone's own softmax weights unless it is fitted already.
        ``"isotropic"`` is ``GaussianPrior()``, the choice of Rojas-Carulla (2018, chapter 4).
    literal
        Use a weight prior just as it was fitted, as the thesis does. It is then too narrow to give
        calibrated probabilities, so by default the scale of the weights is inferred.
    class_frequencies
        How common the classes are among new samples: ``"uniform"``, ``"observed"`` (as among the
        labelled ones), a dict from class to frequency, or ``"batch"`` to infer them from the very
        samples that are predicted. It can be changed after the fit.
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

    backbone: zoo.BackboneLike | None = "auto"
    _: KW_ONLY
    descriptions: Descriptions | None = None
    prior: str | WeightPrior = "hierarchical"
    class_frequencies: str | Mapping[str | int, float] | pd.Series = "uniform"

    def fit(
        self,
        X: Samples,
        y: PerSample | None = None,
        *,
        group: PerSample | None = None,
        unlabelled: Samples | None = None,
        environment: PerSample | None = None,
    ) -> Self:
        """Learn from labelled examples. A folder with one subfolder per class needs no ``y``.

        Near-copies are found, count as one example and are held out together. ``group`` names
        further examples that belong together, such as a burst or an occasion.

        ``unlabelled`` samples of the same classes sharpen the posterior, most of all at one
        or two examples per class. They may be the very ones that are to be classified.

        ``environment`` says which camera or site each example comes from: one label per example,
        or ``"subfolders"`` for a folder laid out as class/environment/image. Whatever goes with
        the class more in one environment than in another is then discounted; see `shortcuts_`.

        With a dict of ``descriptions``, ``X`` may be an empty list.
        """
        return self._fit(self._read_all(X, y, group, unlabelled, environment))

    def partial_fit(
        self,
        X: Samples,
        y: PerSample | None = None,
        classes: ArrayLike | None = None,
        *,
        group: PerSample | None = None,
        unlabelled: Samples | None = None,
        environment: PerSample | None = None,
    ) -> Self:
        """Add examples, of known classes or new ones, and perhaps more ``unlabelled`` ones.

        The result is that of one `fit` to all examples so far, whose features are kept, so nothing
        is forgotten. scikit-learn's ``classes`` is not needed: a class joins with its examples.
        """
        return self._fit(self._read_all(X, y, group, unlabelled, environment, partial=True))

    def sample_prior_predictive(
        self,
        X: Samples,
        y: PerSample | None = None,
        *,
        group: PerSample | None = None,
        unlabelled: Samples | None = None,
        environment: PerSample | None = None,
        draws: int = 500,
        random_state: Seed = None,
    ) -> xr.DataTree:
        """Draw from the model that `fit` would build, before it has seen the labels.

        The groups are ``prior``, ``prior_predictive`` and ``observed_data``. The class means in
        ``scores`` do come from the labels, each example's own left out.
        """
        labelled = self._read_all(X, y, group, unlabelled, environment)
        return self._prior_predictive(labelled, draws, random_state)

    @property
    def shortcuts_(self) -> xr.Dataset:
        """What a fit with ``environment`` discounted; it may have found nothing.

        ``presence`` (shortcut, sample) runs from 0 to 1 between the shortcut's two looks, and
        ``rate`` (shortcut, environment, class) is its mean. ``probability`` is the chance that it
        is a real shortcut; it is NaN for one that comes in degrees, which passed a test instead.
        """
        return checks.shortcuts(self._state)

    def novelty_score(self, X: Samples) -> xr.DataArray:
        """From 0 to 1 over ``sample``: high for samples that belong to none of the classes.

        It estimates the share of the classes' own samples that look less unusual, so flagging
        scores above 0.95 wrongly flags up to about one in twenty of those. With one example per
        class few scores get that high, so go by their order. With no example it is NaN.
        """
        table = self._read(X)
        scores = self._fitted.novelty_score(table.values)
        return table.spread(xr.DataArray(scores, {"sample": table.samples}, "sample", "novelty"))

    def suggest(self, pool: Samples, n: int = 10) -> pd.DataFrame:
        """The ``n`` samples of ``pool`` to label next, best first, indexed by sample.

        ``position`` is the place in ``pool``. ``information`` is what the label is expected to
        tell of the class of another sample from the pool, in nats, given the labels above it.
        Samples that are labelled already, and copies, are passed over.
        """
        n, table = validation.positive_integer("n", n), self._read(pool)
        rows, information = suggestions.suggest(
            self._state, self._predictive(table.values), table.values, n
        )
        found = {
            "position": table.gaps.kept[rows] if table.gaps else rows,
            "information": information,
        }
        return pd.DataFrame(found, pd.Index(table.samples[rows], name="sample"))

    def check_labels(self) -> pd.DataFrame:
        """The labelled examples, those most likely to carry a wrong label first.

        ``mistake`` is that probability, judged with the example held out; it is empty for a class's
        only example. ``flagged`` says if it is above 0.2, and ``suggested`` is the likeliest
        other class. The fit itself takes every label as given.
        """
        return mistakes.table(self._state)

    def summary(self) -> pd.DataFrame:
        """Per class: its examples, its assumed frequency, and how its examples fare when held out.

        The held-out columns are empty for a class with one independent example. With descriptions,
        ``description_share`` is how much of the class's centre its description gives.
        """
        shares = self._shares(self._state.classes, self._state.arrays.labels)
        return checks.by_class(self._state, self._predictive(), shares)

    def predicted_labels(
        self,
        X: Samples,
        audit: PerSample | None = None,
        covariates: TableLike | PerSample | None = None,
        *,
        priors: Priors | None = None,
        model: ModelChange | None = None,
    ) -> PredictedLabels:
        """The model of the true classes of ``X``, from which its counts and effects follow.

        Parameters
        ----------
        audit
            The true classes of a random sample of ``X``, which a person has checked: one entry per
            row, None where nobody did; or a mapping from file name to class. It may name classes
            that the classifier lacks, and those samples are used to find more like them.
        covariates
            A table with a row for each sample. Beside a folder, its index names the files.
        priors, model
            They change that model, as the parameters do the classifier's own.
        """
        given = self._find(X)
        known = read_covariates(covariates, given)
        batch = replace(self._read_batch(given, audit), covariates=known)
        return self._new_labels(batch, priors, model)

    def count(
        self,
        X: Samples,
        audit: PerSample | None = None,
        prob: float = 0.9,
        *,
        by: PerSample | None = None,
    ) -> xr.Dataset:
        """How many samples of ``X`` belong to each class: ``mean``, ``lower`` and ``upper``.

        The interval allows for unknown shares and for the classifier's own errors. The attribute
        ``assumes`` says what it rests on. ``audit`` is as in `predicted_labels`, and ``by`` gives
        each sample's group in the same way.
        """
        prob, batch = validation.probability("prob", prob), self._read_batch(X, audit, by)
        return self._labels(batch).count(prob, batch.group)

    def count_draws(
        self,
        X: Samples,
        audit: PerSample | None = None,
        *,
        by: PerSample | None = None,
        priors: Priors | None = None,
        model: ModelChange | None = None,
    ) -> xr.DataTree:
        """The posterior of `count_model`, with the draws of ``count`` in ``predictions``."""
        batch = self._read_batch(X, audit, by)
        labels = self._new_labels(batch, priors, model) if priors or model else self._labels(batch)
        return labels.count_draws(batch.group)

    def count_model(
        self, X: Samples, audit: PerSample | None = None, *, by: PerSample | None = None
    ) -> pm.Model:
        """The PyMC model of the true classes of ``X``, behind `count` and `accept`."""
        return self._labels_batch(self._read_batch(X, audit, by)).model()

    def accept(
        self,
        X: Samples,
        precision: float = 0.95,
        audit: PerSample | None = None,
        *,
        by: PerSample | None = None,
        closed_set: bool = False,
    ) -> xr.DataArray:
        """Which samples' predictions can go unchecked: bool over ``sample``.

        They are as many as possible such that, with a posterior probability of 95%, at least
        ``precision`` of them are right. If no set is that reliable, none is accepted. An audited
        sample is accepted if its prediction was right. ``audit`` and ``by`` are as in `count`.
        It needs an audit, unless ``closed_set`` states that ``X`` holds no other class.
        """
        precision = validation.probability("precision", precision)
        batch = self._read_batch(given := self._find(X), audit, by)
        check_evidence(bool(batch.audit), closed_set)
        guess = self._probabilities(batch).argmax(axis=1)
        accepted = self._labels(batch)._accept(guess, precision, closed_set)
        return gaps.spread(accepted) if (gaps := getattr(given, "gaps", None)) else accepted

    def _read_all(
        self,
        X: Samples,
        y: PerSample | None,
        group: PerSample | None,
        unlabelled: Samples | None,
        environment: PerSample | None,
        partial: bool = False,
    ) -> Labelled:
        labelled = self._read_labelled(X, y, partial, 2, self.descriptions)
        empty = np.delete(labelled.classes, labelled.labels).tolist()
        if empty and not (environment is None and unlabelled is None):
            raise ValueError(
                f"`unlabelled` and `environment` need an example of every class, but {empty[:20]} "
                "have none. Label one of each, or leave those out."
            )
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
        self._shares(labelled.classes, labelled.labels)
        labelled = labelled.with_groups(group).with_unlabelled(unlabelled)
        return labelled.with_environments(environment, partial)

    def _fit(self, labelled: Labelled) -> Self:
        if super()._fit(labelled)._state.unchecked:
            warn(UNCHECKED)
        return self

    def _pose(self, labelled: Labelled, point: bool) -> posing.Posed:
        X, labels, backbone = labelled.table.values, labelled.labels, labelled.reader.backbone
        priors, prior = self._priors_for(backbone, X.shape[1])
        described, vectors = None, labelled.descriptions
        embedding = Embedding.fit(X if vectors is None else np.r_[X, vectors], priors.nuisance)
        if vectors is None:
            support = Support.fit(X, labels, embedding, labelled.named)
            hyperprior = priors.hyperprior(embedding.directional)
        else:
            assert priors.descriptions is not None and priors.described is not None
            given = X, labels, embedding, labelled.named, vectors, priors.descriptions
            (described, support), hyperprior = Described.fit(*given), priors.described
        if labelled.environment is not None:
            cues = shipped_cues(zoo.card_of(backbone))
            found, support, shots = discount_shortcuts(X, support, labelled.environment, cues)
            posed = posing.hierarchical(X, support, hyperprior, None, point, shots, described)
            posed = posed.with_shortcuts(found)
        elif prior is None:
            posed = posing.hierarchical(
                X, support, hyperprior, labelled.unlabelled, point, None, described
            )
        elif self.literal:
            inputs = LinearInputs(np.zeros((len(labelled.classes), X.shape[1])))
            posed = replace(posing.literal(X, labels, prior, inputs), support=support)
        else:
            posed = posing.with_inferred_scale(X, support, prior, point)
        strangeness = hyperprior.strangeness_mean, hyperprior.strangeness_sd
        return replace(posed, novelty=NoveltyScale.fit(support.held_out_strangeness, *strangeness))

    def _labels_batch(self, batch: Batch) -> LabelsBatch:
        even = replace(self._predictive(), log_frequencies=np.zeros(len(self.classes_)))
        return counting.labels_batch(self._state, even, batch)

    def _new_labels(
        self, batch: Batch, priors: Priors | None = None, model: ModelChange | None = None
    ) -> PredictedLabels:
        labels = PredictedLabels(priors=priors, model=model, progressbar=self.progressbar)
        labels.set_params(random_state=self._state.seed + 1)
        return labels._fit(self._labels_batch(batch))

    def _labels(self, batch: Batch) -> PredictedLabels:
        """The last two batches' fits are kept, since a report asks several things of them."""
        digest = joblib.hash((batch.values, batch.samples, batch.audit, batch.covariates))
        kept = self._cached("labels", lambda _: dict[str, PredictedLabels]())
        kept[digest] = kept.pop(digest) if digest in kept else self._new_labels(batch)
        if len(kept) > 2:
            del kept[next(iter(kept))]
        return kept[digest]

    def _report(self, batch: Batch | None, prob: float) -> Report:
        report = super()._report(batch, prob)
        if batch is None or batch.tested or not batch.audit:
            return report
        return replace(report, audited=self._labels(batch)._true_classes)

    def _tally(self, report: Report, precision: float, closed_set: bool) -> Tally | None:
        if (batch := report.batch) is None:
            return None
        guess = report.probabilities.argmax(axis=1)
        return self._labels(batch)._tally(guess, report.prob, batch.group, precision, closed_set)

    def _log_frequencies(self, X: np.ndarray | None) -> np.ndarray:
        shares = self._shares(self.classes_, self._state.arrays.labels)
        if shares is None and X is not None and len(X):
            posterior = self._labels(self._read_batch(X)).idata_["posterior"]
            shares = posterior["share"].mean(["chain", "draw"]).to_numpy()
        return np.zeros(len(self.classes_)) if shares is None else np.log(shares / shares.max())

    def _shares(self, classes: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """The checked ``class_frequencies``, or None if they are to be inferred from each batch."""
        if isinstance(given := self.class_frequencies, str):
            validation.one_of("class_frequencies", given, ("uniform", "observed", "batch"))
            if given == "batch":
                return None
        return validation.read_frequencies(
            given, classes, np.bincount(labels, minlength=len(classes))
        )

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.prior, WeightPrior) and not (
            isinstance(self.prior, str) and self.prior in ("hierarchical", "isotropic")
        ):
            raise ValueError(
                "prior must be one of 'hierarchical', 'isotropic' or a weight prior such as "
                f"bt.fewshot.GaussianPrior(); got {self.prior!r}."
            )
        if self.descriptions is not None and self.prior != "hierarchical":
            raise ValueError(
                "Only prior='hierarchical' can use descriptions. Leave one of them out."
            )
        if self.literal and self.prior == "hierarchical":
            raise ValueError(
                "literal=True applies to weight priors. Pass one, such as 'isotropic'."
            )

    def _priors_for(
        self, backbone: zoo.BackboneLike | None, width: int
    ) -> tuple[ShippedPriors, WeightPrior | None]:
        """What the zoo knows of the backbone, and the fitted weight prior if there is to be one."""
        card, priors = zoo.card_of(backbone), priors_for(backbone)
        if card is None and backbone is not None:
            from bayes_transfer.backbones.networks import check_backbone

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
        return priors, prior._for_features(
            width, lambda: softmax_weights(backbone) if shipped is None else shipped
        )
