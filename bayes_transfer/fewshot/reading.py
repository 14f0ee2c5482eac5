"""Images or features on their way into a few-shot estimator, checked against their source."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import ImageSet, find_images, is_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.fewshot import zoo
from bayes_transfer.fewshot.features import embed_images
from bayes_transfer.fewshot.fitted import Fitted, Source
from bayes_transfer.fewshot.priors import shipped_priors

MAX_CLASSES = 1000
MAX_EXAMPLES = 10_000


@dataclass(frozen=True)
class Labelled:
    """Examples as features, with their classes' ``names``, and the ``reader`` that is now theirs.

    ``given`` are the images or rows of this call. They follow those of an ``earlier`` fit, if any.
    """

    table: FeatureTable
    names: np.ndarray
    given: ImageSet | FeatureTable
    reader: Reader
    earlier: Fitted | None

    @property
    def examples(self) -> np.ndarray:
        """Coordinates that ArviZ can index by and netCDF can store."""
        samples = self.table.samples
        names = samples if samples.dtype.kind in "iuU" else np.array([str(s) for s in samples])
        return names if len(np.unique(names)) == len(names) else np.arange(len(names))


@dataclass(frozen=True)
class Reader:
    """``signature``, ``columns`` and ``width`` are those of a fit, once there is one."""

    estimator: str
    backbone: Any
    source: Source
    device: str | None
    progressbar: bool
    signature: np.ndarray | None = None
    columns: np.ndarray | None = None
    width: int | None = None

    def read(self, X: Any) -> FeatureTable:
        """The features of images, or features that come from the right source."""
        return self._read(X)[0]

    def labelled(self, X: Any, y: Any, earlier: Fitted | None, least_classes: int) -> Labelled:
        """The examples to fit to, after those of an ``earlier`` fit."""
        given: ImageSet | FeatureTable
        if is_images(X):
            given = find_images(
                X, labelled=y is None, least_classes=1 if earlier else least_classes
            )
            given, y = only_labelled(given, y)
        else:
            given = self.read(X)
        names = validation.labels_of(given, y)
        if earlier is not None:
            names = validation.join_labels(earlier.classes[earlier.arrays.labels], names)
        classes, _ = validation.read_classes(names, least_classes)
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
        return Labelled(table, names, given, reader, earlier)

    def _read(self, X: Any) -> tuple[FeatureTable, np.ndarray | None]:
        signature = self.signature
        if is_images(X):
            if self.backbone is None:
                raise ValueError(
                    "X holds images, but with backbone=None only a 2-D table of features can be "
                    f"used. Name a backbone, such as {zoo.DEFAULT!r}. A fit saved with your own "
                    "module needs it back: set_params(backbone=module)."
                )
            options: dict[str, Any] = {"device": self.device, "progressbar": self.progressbar}
            X, signature = embed_images(
                find_images(X), self.backbone, self.source.framing, expected=signature, **options
            )
        elif (tagged := source_of(X)) and self.source.backbone and tagged != self.source:
            raise ValueError(
                f"These features come from {tagged.backbone} with framing={tagged.framing!r}, but "
                f"this classifier takes those of {self.source.backbone} with framing="
                f"{self.source.framing!r}. Give extract_features the same backbone and framing, "
                "or pass the images themselves."
            )
        table = X if isinstance(X, FeatureTable) else validation.read_features(X, self.columns)
        if self.width not in (None, table.values.shape[1]):
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {self.estimator} is expecting "
                f"{self.width} features as input. Use the same backbone or columns as in fit. If X "
                "is one greyscale image, pass [X]."
            )
        return table, signature


def only_labelled(images: ImageSet, y: Any) -> tuple[ImageSet, Any]:
    """Those of a folder's images that ``y`` gives a label, and their labels."""
    if y is None or isinstance(y, str) or not images.listed:
        return images, y
    labels = paired(y, images, "y", optional=True)
    rows = np.flatnonzero(labels.notna() & (labels.astype(str).str.strip() != ""))
    if not len(rows):
        raise ValueError("None of the images has a label. Fill in the labels of some of them.")
    if len(rows) < len(images):
        warnings.warn(
            f"Only the {len(rows):,} of {len(images):,} images that have a label are used. Others, "
            f"such as {np.delete(images.names, rows)[:3].tolist()}, have none.",
            stacklevel=2,
        )
    kept: Any = images.take(rows.tolist())
    return kept, labels.iloc[rows].set_axis([file.absolute() for file in kept.sources])


def automatic_backbone(X: Any, default: str) -> str | None:
    """What ``backbone="auto"`` means for ``X``: the one that made it, if that can be known.

    Untagged features are taken for those of the ``default`` only if they have its width.
    """
    if tagged := source_of(X):
        return zoo.named_by(tagged.backbone)
    if is_images(X):
        return default
    nuisance, features = shipped_priors(default).nuisance, validation.read_features(X).values
    return default if nuisance is not None and nuisance.shape[1] == features.shape[1] else None


def source_of(X: Any) -> Source | None:
    """That with which `extract_features` tagged them."""
    attrs = getattr(X, "attrs", {})
    return (
        Source(attrs["backbone"], attrs["framing"]) if {"backbone", "framing"} <= {*attrs} else None
    )
