"""Read and check what the few-shot estimators are given: samples or features, and their labels."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import SampleSet, embed, find_samples, is_samples
from bayes_transfer.backbones.zoo import BackboneLike
from bayes_transfer.data import validation
from bayes_transfer.data.columns import label
from bayes_transfer.data.environments import read_environments, require_several
from bayes_transfer.data.images.finding import ImageSet, PerSample, find_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.texts import TextSet, find_texts
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.fewshot.centres import pool
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.fitted import Fitted, Source, model_coords
from bayes_transfer.fewshot.model.hyperpriors import shipped_priors
from bayes_transfer.fewshot.model.posing import OldClasses
from bayes_transfer.labels.audits import Audit
from bayes_transfer.labels.covariates import Covariate
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ImagesLike, TableLike

type Samples = ImagesLike | TableLike | SampleSet | FeatureTable
type Descriptions = str | Mapping[str | int, str | Iterable[str]] | pd.Series

MAX_CLASSES = 1000
MAX_EXAMPLES = 10_000


@dataclass(frozen=True)
class Labelled:
    """Everything that a fit learns from, checked. It includes the examples of an ``earlier`` fit.

    Attributes
    ----------
    labels : each example's position in ``classes``
    given : the samples or rows of this call, which come last
    reader : the one that reads further samples as these were read
    named : a digest of each example's ``group``, or 0 if it has none
    environment : each example's position in ``environments``
    descriptions : (class, feature), if the classes are described
    """

    table: FeatureTable
    classes: np.ndarray
    labels: np.ndarray
    given: SampleSet | FeatureTable
    reader: Reader
    earlier: Fitted | None
    named: np.ndarray | None = None
    unlabelled: np.ndarray | None = None
    environments: tuple[str, ...] = ()
    environment: np.ndarray | None = None
    old: OldClasses | None = None
    descriptions: np.ndarray | None = None

    @property
    def coords(self) -> dict[str, np.ndarray]:
        """Examples keep their names if ArviZ can index by those and netCDF can store them."""
        samples = self.table.samples
        names = samples if samples.dtype.kind in "iuU" else np.array([str(s) for s in samples])
        examples = names if len(np.unique(names)) == len(names) else np.arange(len(names))
        return model_coords(examples, self.classes, self.old, self.environments)

    def with_groups(self, group: PerSample | None) -> Labelled:
        """Groups are kept as digests, so that a saved fit holds none of their names."""
        named, added = np.zeros(len(self.labels), np.int64), len(self.given)
        if self.earlier is not None and self.earlier.arrays.named is not None:
            named[: len(named) - added] = self.earlier.arrays.named
        if group is not None:
            names = np.asarray(paired(group, self.given, "group", optional=True), dtype=object)
            if names.shape != (added,):
                raise ValueError(
                    f"group must hold one name for each of the {added:,} examples, or None for one "
                    f"that stands alone; got shape {names.shape}."
                )
            for row in np.flatnonzero(pd.notna(names)):
                if text := label(names[row]):
                    named[row - added] = int(hashlib.sha256(text.encode()).hexdigest()[:15], 16)
        return replace(self, named=named)

    def with_unlabelled(self, unlabelled: Samples | None) -> Labelled:
        """Rows that repeat, or that are labelled too, are left out."""
        features = self.table.values
        parts = [features[:0].astype("f4")]
        if self.earlier is not None and self.earlier.arrays.unlabelled is not None:
            parts.append(self.earlier.arrays.unlabelled)
        if unlabelled is not None:
            parts.append(replace(self.reader, width=None).read(unlabelled).values)
            if parts[-1].shape[1] != features.shape[1]:
                raise ValueError(
                    f"unlabelled has {parts[-1].shape[1]} features, but X has "
                    f"{features.shape[1]}. Use the same backbone or columns for both."
                )
        rows = np.concatenate(parts)
        rows = rows[pool.distinct_rows(rows, features, pool.MAX_POOL)]
        return replace(self, unlabelled=rows if len(rows) else None)

    def with_environments(self, environment: PerSample | None, partial: bool) -> Labelled:
        """A ``partial`` fit may have only one environment so far."""
        earlier, known = self.earlier, np.zeros(0, str)
        if earlier is not None and (environment is None) != (earlier.arrays.shortcuts is None):
            raise ValueError(
                "Either all examples have an environment or none has, but the earlier ones were "
                f"given {'with' if environment is None else 'without'} `environment`. Do the same "
                "here, or start again with fit."
            )
        if environment is None:
            return self
        if earlier is not None and earlier.arrays.shortcuts is not None:
            known = np.array(earlier.environments)[earlier.arrays.shortcuts.environment]
        names, positions = read_environments(environment, len(self.given), self.given, known)
        if not partial:
            require_several(names, len(positions))
        if len(names) == 1:
            warn(
                f"All examples so far come from the environment {names[0]!r}, so no shortcut can "
                "be found yet. Add examples from another."
            )
        elif np.unique([self.labels, positions], axis=1).shape[1] == len(self.classes):
            warn(
                "Each class comes from a single environment, so what belongs to a class cannot be "
                "told from what belongs to its environment. Label each class in at least two."
            )
        return replace(self, environments=tuple(names), environment=positions)


@dataclass(frozen=True, kw_only=True)
class Batch(FeatureTable):
    """New samples that have been read, so that several questions about them read them only once.

    ``truth`` holds positions among the classifier's classes, and -1 where a class is unknown or is
    none of them. It comes from test labels if the batch is ``tested``, and else from the audit.
    """

    given: SampleSet | None
    audit: Audit
    covariates: tuple[Covariate, ...]
    truth: np.ndarray
    tested: bool

    @property
    def group(self) -> Covariate | None:
        """What the batch is counted by."""
        return self.covariates[0] if self.covariates else None


@dataclass(frozen=True)
class Reader:
    """Turns samples into features, and refuses those that come from another source.

    After a fit, they must also match its ``signature``, ``columns`` and ``width``.
    """

    estimator: str
    backbone: BackboneLike | None
    source: Source
    device: str | None
    progressbar: bool
    signature: np.ndarray | None = None
    columns: np.ndarray | None = None
    width: int | None = None

    def find(self, X: Samples) -> SampleSet | FeatureTable:
        """List the samples without embedding them, so that bad labels are refused at once."""
        if isinstance(X, FeatureTable) or not is_samples(X):
            return self.read(X)
        return find_samples(X, self._network())

    def read(self, X: Samples) -> FeatureTable:
        return self._read(X)[0]

    def labelled(
        self, X: Samples, y: PerSample | None, earlier: Fitted | None, least_classes: int
    ) -> Labelled:
        """The examples to fit to, after those of an ``earlier`` fit."""
        given: SampleSet | FeatureTable
        if is_samples(X):
            given, names = labelled_samples(X, y, self._network(), 1 if earlier else least_classes)
        else:
            names = validation.labels_of(given := self.read(X), y)
        if earlier is not None and len(earlier.samples):
            names = validation.join_labels(earlier.classes[earlier.arrays.labels], names)
        classes, labels = validation.read_classes(names, least_classes)
        if len(classes) > MAX_CLASSES or len(names) > MAX_EXAMPLES:
            raise ValueError(
                f"There are {len(names):,} examples of {len(classes):,} classes; the limits are "
                f"{MAX_EXAMPLES:,} examples and {MAX_CLASSES:,} classes. Fit to a subset."
            )
        table, signature = self._read(given)
        table = replace(table, values=table.values.astype(float))
        if earlier is not None:
            samples = np.append(earlier.samples.astype(object), table.samples.astype(object))
            if table.samples.dtype.kind in "iu" and earlier.samples.dtype.kind in "iu":
                samples = samples.astype(int)
            values = np.concatenate([earlier.arrays.features, table.values])
            table = FeatureTable(values, samples, earlier.columns)
        width = table.values.shape[1]
        reader = replace(self, signature=signature, columns=table.columns, width=width)
        return Labelled(table, classes, labels, given, reader, earlier)

    def described(
        self, X: Samples | None, y: PerSample | None, earlier: Fitted | None, given: Descriptions
    ) -> Labelled:
        """`labelled`, with each class's description. A class may then have no example."""
        if zoo.reads(self.backbone) == "images":
            raise ValueError(
                f"The backbone {self.backbone if isinstance(self.backbone, str) else 'in use'} "
                f"cannot read descriptions. For images, pass backbone={zoo.FOR_BOTH!r}; for texts, "
                f"{zoo.FOR_TEXTS!r} or the model that made the features."
            )
        labelled = None
        if X is not None and (earlier or not isinstance(X, Sized) or len(X)):
            labelled = self.labelled(X, y, earlier, least_classes=1)
        names = np.zeros(0, str) if labelled is None else labelled.classes[labelled.labels]
        classes, texts = read_descriptions(given, names, zoo.reads(self.backbone) == "both")
        settings = self._network(), self.source.framing, self.device, self.progressbar
        each = unit_rows(embed(find_texts(texts), *settings)[0].to_numpy().astype(float))
        vectors = unit_rows(pd.DataFrame(each).groupby(texts.index).mean().to_numpy())
        if labelled is None:
            table = FeatureTable(vectors[:0], np.zeros(0, int), None)
            reader = replace(self, width=vectors.shape[1])
            labelled = Labelled(table, classes, np.zeros(0, int), table, reader, None)
        if (width := labelled.table.values.shape[1]) != vectors.shape[1]:
            raise ValueError(
                f"X has {width} features, but the backbone {self.backbone} gives "
                f"{vectors.shape[1]}. Name the backbone that made them."
            )
        labels = validation.class_positions(names, classes)
        return replace(labelled, classes=classes, labels=labels, descriptions=vectors)

    def _network(self) -> BackboneLike:
        if self.backbone is None:
            raise ValueError(
                "X holds images or texts, but with backbone=None only a 2-D table of features can "
                f"be used. Name a backbone, such as {zoo.DEFAULT!r} or {zoo.FOR_TEXTS!r}. A fit "
                "saved with your own module or folder needs it back: set_params(backbone=...)."
            )
        return self.backbone

    def _read(self, X: Samples) -> tuple[FeatureTable, np.ndarray | None]:
        signature = self.signature
        if is_samples(X):
            given = find_samples(X, network := self._network())
            settings = network, self.source.framing, self.device, self.progressbar
            features, signature = embed(given, *settings, expected=signature)
            X = replace(validation.read_features(features), gaps=getattr(given, "gaps", None))
        elif (tagged := source_of(X)) and self.source.backbone and tagged != self.source:
            raise ValueError(
                f"These features come from {tagged.backbone} with framing={tagged.framing!r}, but "
                f"this classifier takes those of {self.source.backbone} with framing="
                f"{self.source.framing!r}. Give extract_features the same backbone and framing, "
                "or pass the samples themselves."
            )
        table = X if isinstance(X, FeatureTable) else validation.read_features(X, self.columns)
        if self.width not in (None, table.values.shape[1]):
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {self.estimator} is expecting "
                f"{self.width} features as input. Use the same backbone or columns as in fit. If X "
                "is one greyscale image, pass [X]."
            )
        return table, signature


def labelled_samples(
    X: Samples, y: PerSample | None, backbone: BackboneLike | None, least_classes: int = 2
) -> tuple[SampleSet, np.ndarray]:
    """Images or texts, as the backbone reads them, and their labels."""
    found = find_samples(X, backbone, labelled=y is None, least_classes=least_classes)
    if isinstance(found, TextSet):
        return found, validation.labels_of(found, y)
    return labelled_images(found, y)


def labelled_images(X: Samples, y: PerSample | None) -> tuple[ImageSet, np.ndarray]:
    """Images and their labels, from ``y`` or from their folders. ``y`` may label part of one."""
    images = find_images(X, labelled=y is None)
    if y is None or isinstance(y, str) or not images.listed:
        return images, validation.labels_of(images, y)
    labels = paired(y, images, "y", optional=True)
    rows = np.flatnonzero(labels.notna() & (labels.astype(str).str.strip() != ""))
    if not len(rows):
        raise ValueError("None of the images has a label. Fill in the labels of some of them.")
    if len(rows) < len(images):
        warn(
            f"Only the {len(rows):,} of {len(images):,} images that have a label are used. Others, "
            f"such as {np.delete(images.names, rows)[:3].tolist()}, have none."
        )
    return images.take(rows.tolist()), validation.labels_of(rows, labels.array[rows])


def read_descriptions(
    given: Descriptions, labels: np.ndarray, photos: bool
) -> tuple[np.ndarray, pd.Series]:
    """The sorted classes of both, and the descriptions, indexed by their classes' positions."""
    if isinstance(given, str):
        validation.one_of("descriptions", given, ["names"])
        words = {name: re.sub(r"[\s_/-]+", " ", label(name)) for name in np.unique(labels).tolist()}
        given = {name: f"a photo of {text}" if photos else text for name, text in words.items()}
    if not isinstance(given, Mapping | pd.Series):
        raise TypeError(
            "descriptions must be 'names' or a dict from class to text, such as "
            f"{{'fox': 'a photo of a red fox'}}; got {type(given).__name__}."
        )
    pairs = [(name, text) for name, own in given.items() for text in _several(name, own)]
    if len({name for name, _ in pairs}) < 2 and len(set(labels)) < 2:
        raise ValueError(
            "At least two classes are needed. Add examples of another class, or give "
            "`descriptions` as a dict that names them all."
        )
    names = validation.read_labels([name for name, _ in pairs], len(pairs))
    joined = validation.join_labels(labels, names) if len(labels) else names
    classes, positions = validation.read_classes(joined)
    texts = pd.Series([text for _, text in pairs], positions[len(labels) :])
    if len(lacking := np.delete(classes, texts.index)) or len(classes) > MAX_CLASSES:
        raise ValueError(
            f"descriptions has none for the classes {lacking[:20].tolist()}; it names "
            f"{np.unique(names)[:20].tolist()}. Describe every class, if only by its name, and at "
            f"most {MAX_CLASSES:,}."
        )
    return classes, texts


def _several(name: object, own: object) -> list[str]:
    texts: list = list(own) if isinstance(own, Iterable) and not isinstance(own, str) else [own]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"The description of {name!r} is {own!r}. Give it a text, or several.")
    return texts


def choose_source(
    X: Samples, backbone: BackboneLike | None, framing: str, default: str
) -> tuple[BackboneLike | None, Source]:
    """The backbone for a fit to ``X``, and the source that its features will be said to have.

    ``"auto"`` is the backbone that made ``X``, if that can be known. Untagged features are taken
    for those of the ``default`` only if they have its width.
    """
    tagged = source_of(X)
    if backbone == "auto" and tagged:
        backbone = zoo.named_by(tagged.backbone)
    elif backbone == "auto" and is_samples(X):
        backbone = default
    elif backbone == "auto":
        nuisance = shipped_priors(default).nuisance
        width = validation.read_features(X).values.shape[1]
        backbone = default if nuisance is not None and nuisance.shape[1] == width else None
    if tagged and backbone is None:
        return None, tagged
    return backbone, Source(zoo.tag_of(backbone), framing)


def source_of(X: Samples) -> Source | None:
    """The backbone and framing with which `extract_features` tagged these features, if it did."""
    attrs = getattr(X, "attrs", {})
    tagged = "backbone" in attrs and "framing" in attrs
    return Source(attrs["backbone"], attrs["framing"]) if tagged else None
