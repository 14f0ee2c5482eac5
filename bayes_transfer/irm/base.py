"""What the estimators share: tables or images as centred rows of numbers, and the fit's file."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps
from sklearn.utils import Tags

from bayes_transfer import storage
from bayes_transfer.data import columns, validation
from bayes_transfer.data.columns import Schema
from bayes_transfer.data.environments import read_environments, require_several
from bayes_transfer.data.images.decoding import UnreadableImageError, decode
from bayes_transfer.data.images.finding import ImageSet, find_images, is_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.sites import SiteTable
from bayes_transfer.data.validation import read_target
from bayes_transfer.estimator.base import Contents, Estimator
from bayes_transfer.regression.design import disclosure
from bayes_transfer.regression.design.encoding import Encoding, informative
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, ImagesLike, TableLike

MAX_COLUMNS = 4096
MAX_CELLS = 2**30


@dataclass(frozen=True)
class Layout:
    """The encoding of new rows: the ``kept`` predictors by ``encoding``, or the ``kept`` pixels.

    Pixels are those of RGB squares of this ``side``, scaled from 0 to 1, minus their ``mean``.
    """

    kept: np.ndarray
    encoding: Encoding | None = None
    side: int | None = None
    mean: np.ndarray | None = None

    def rows(
        self, X: TableLike | ImagesLike, schema: Schema | None, estimator: str, progressbar: bool
    ) -> np.ndarray:
        if self.side is not None:
            if not has_pixels(X):
                raise ValueError(f"This {estimator} was fitted to images, so X must be images too.")
            return self.from_pixels(_pixels(find_images(X), self.side, progressbar))
        assert schema is not None
        if has_pixels(X):
            raise ValueError(f"This {estimator} was fitted to a table, so X must be a table too.")
        return self.from_values(schema.select(self.kept).values(schema.match(X, estimator)))

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.take(self.kept, axis=1) / np.float32(255) - self.mean

    def from_values(self, values: np.ndarray) -> np.ndarray:
        assert self.encoding is not None
        return self.encoding.design(self.encoding.terms(values))[:, 1:]


@dataclass(frozen=True)
class Examples:
    """``y`` holds numbers, or positions in ``classes``; ``schema`` is None for images."""

    X: np.ndarray
    y: np.ndarray
    environment: np.ndarray
    environments: list[str]
    classes: np.ndarray | None
    schema: Schema | None
    layout: Layout

    def __post_init__(self) -> None:
        if self.classes is not None:
            validation.read_classes(self.classes)
        elif not informative(self.y[:, None]).all():
            raise ValueError("The target is the same in every row, so there is nothing to predict.")


def has_pixels(X: object) -> bool:
    return not columns.is_dask(X) and is_images(X)


def read_table(
    X: TableLike, y: ColumnLike, environment: ColumnLike, categorical: bool = False
) -> Examples:
    table = SiteTable.read(X, y, environment, categorical=categorical)
    require_several(table.sites, table.counts.sum())
    _check_size(table.counts.sum(), len(table.schema.names))
    joined = table.sample(whole=True)
    joined = joined[np.argsort(joined.extras.index)]
    values, target, site = joined.values, joined.target, joined.site
    classes = None
    if table.classes is not None:
        classes = validation.read_labels(table.classes, len(table.classes))
        if len(classes) >= columns.MAX_LEVELS:
            raise ValueError(
                f"y has {columns.MAX_LEVELS} classes or more, which is beyond the limit. Merge "
                "some, or use IRMRegressor if it is a measurement."
            )
    kept = _varying(disclosure.usable(values))
    layout = Layout(kept, _shareable_encoding(values[:, kept], table.schema.select(kept)))
    rows = layout.from_values(values[:, kept])
    schema = disclosure.with_rounded_ranges(table.schema, (~np.isnan(values)).sum(axis=0))
    return Examples(rows, target, site, table.sites, classes, schema, layout)


def _shareable_encoding(values: np.ndarray, schema: Schema) -> Encoding:
    """An encoding that discloses no single row, though it saves a Gaussian to impute gaps from."""
    values = disclosure.with_rare_values_rounded(values)
    encoding = Encoding.learn(values, schema)
    _check_size(len(values), len(encoding.source))
    encoding = encoding.with_gaps(values)
    counts = len(values), (~np.isnan(values)).sum(axis=0), disclosure.unusual_rows(values)
    as_one_site = (np.array([part]) for part in (encoding.moments, *counts))
    moments = disclosure.SiteMoments.of(encoding, schema, *as_one_site)
    return encoding.with_moments(moments.shareable(False)[0]) if moments.exposes_rows else encoding


def read_images(
    X: ImagesLike,
    y: ColumnLike,
    environment: ColumnLike,
    categorical: bool,
    side: int,
    progressbar: bool,
) -> Examples:
    images = find_images(X, labelled=y is None and categorical)
    classes = None
    if categorical:
        classes, target = np.unique(validation.labels_of(images, y), return_inverse=True)
    names, group = read_environments(environment, len(images), images)
    require_several(names, len(images))
    if not categorical:
        target = read_target(paired(y, images, "y"), len(images))
    _check_size(len(images), 3 * side**2, most=3 * 224**2)
    pixels = _pixels(images, side, progressbar)
    kept = _varying(np.ptp(pixels, axis=0) > 0)
    layout = Layout(kept, side=side, mean=(pixels.mean(axis=0)[kept] / 255).astype("f4"))
    return Examples(layout.from_pixels(pixels), target, group, names, classes, None, layout)


def _varying(mask: np.ndarray) -> np.ndarray:
    if not mask.any():
        raise ValueError("All samples are identical. Check that X was loaded as intended.")
    return np.flatnonzero(mask)


def _check_size(rows: int, width: int, most: int = MAX_COLUMNS) -> None:
    if width > most or int(rows) * width > MAX_CELLS:
        raise ValueError(
            f"X comes to {rows:,} rows of {width:,} numbers; the limits are {most:,} in a row and "
            f"{MAX_CELLS:,} in all. Use fewer samples or columns, or a smaller image_size."
        )


def _pixels(images: ImageSet, side: int, progressbar: bool) -> np.ndarray:
    """uint8 (image, pixel): the central square of each, resized."""
    pixels, faults = np.empty((len(images), side, side, 3), np.uint8), {}
    for index, source in enumerate(progress(images.sources, "Reading", "image", progressbar)):
        if isinstance(source, np.ndarray) and source.shape in ((side, side), (side, side, 3)):
            pixels[index] = np.atleast_3d(source)
            continue
        try:
            square = ImageOps.fit(decode(source, side), (side, side), Image.Resampling.BICUBIC)
            pixels[index] = np.asarray(square)
        except UnreadableImageError as error:
            faults[index] = str(error)
    if faults:
        raise images.unreadable(faults)
    return pixels.reshape(len(images), -1)


@dataclass(frozen=True)
class Fitted:
    """A fit: how inputs become rows, and each estimator's own ``arrays`` and JSON ``facts``."""

    schema: Schema | None
    layout: Layout
    environments: list[str]
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, examples: Examples, arrays: dict[str, np.ndarray], **facts: object) -> Self:
        return cls(examples.schema, examples.layout, examples.environments, arrays, facts)


class EnvironmentEstimator(Estimator[Fitted]):
    """An estimator that is fitted with ``environment``."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _contents(self, data: bool) -> Contents:
        fitted = self._state
        settings = {
            "schema": fitted.schema and vars(fitted.schema),
            "environments": fitted.environments,
            "facts": fitted.facts,
        }
        groups = {"layout": storage.pack(fitted.layout), "arrays": storage.pack(fitted.arrays)}
        return settings, groups

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        given = super()._parameters_from(saved)
        return {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        settings = saved.settings
        return Fitted(
            settings["schema"] and Schema(**settings["schema"]),
            storage.unpack(Layout, saved.groups["layout"]),
            settings["environments"],
            storage.unpack(dict[str, np.ndarray], saved.groups["arrays"]),
            settings["facts"],
        )

    def _adopt(self, fitted: Fitted) -> Self:
        schema = fitted.schema
        self._name_features(schema.names if schema else None, bool(schema and schema.named))
        self.environments_ = list(fitted.environments)
        return super()._adopt(fitted)

    def _rows(self, X: TableLike | ImagesLike, progressbar: bool = False) -> np.ndarray:
        return self._state.layout.rows(X, self._state.schema, type(self).__name__, progressbar)
