"""What the commands on images share: their options, and the files and labels that they name."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet

Labels = Annotated[
    Path | None,
    typer.Option(help="A table of file and label, for images that are not sorted into folders."),
]
SkipUnreadable = Annotated[
    bool, typer.Option("--skip-unreadable", help="Go on past files that cannot be read.")
]
_SORTED = re.compile(r"(^|/)(accepted|unsure)/[^/]+/")


def find_all(paths: list[Path]) -> ImageSet:
    """The images of one folder, pattern or file, or the files that a shell found for a pattern."""
    from bayes_transfer.data.images.finding import each_once, find_images

    if len(paths) == 1:
        return _without_sorted_copies(find_images(paths[0]))
    files = [file for path in paths for file in find_images(path).files]
    return _without_sorted_copies(find_images(each_once(files)))


def _without_sorted_copies(images: ImageSet) -> ImageSet:
    """Leave out the files that --sort-into wrote, if their originals are among the images too."""
    from bayes_transfer.backbones.cache import content_key

    if not (copies := {row for row, name in enumerate(images.names) if _SORTED.search(name)}):
        return images
    files = enumerate(images.files)
    keys = {row: content_key(file) for row, file in files if os.access(file, os.R_OK)}
    originals = {key for row, key in keys.items() if row not in copies}
    if copies := {row for row in copies if keys.get(row) in originals}:
        warnings.warn(
            f"Skipped {len(copies):,} copies that --sort-into made, such as "
            f"{images.names[min(copies)]}.",
            stacklevel=2,
        )
    return images.take([row for row in range(len(images)) if row not in copies])


def read_by_file(path: Path, reading: dict[str, Any]) -> pd.DataFrame:
    """A table that says something of each file. Its cells stay text, so "007" is not 7.

    Its columns may lack names or share them, since its first line need not be a header.
    """
    from bayes_transfer.data.table_files.reading import TableFile

    file = TableFile.open(path, **reading)
    if file.encoding:
        typer.echo(f"Read {printable(path)} as {file.encoding} text.")
    if len(header := file.cells.columns) < 2:
        raise ValueError(
            f"{path} has one column, but needs one of file names and one that describes them. If "
            "it has those, name its separator with --separator."
        )
    names = [f"{name} ({place})" for place, name in enumerate(header, 1)]
    numbered = replace(file, cells=file.cells.set_axis(names, axis="columns"))
    return numbered.table(names, text=names).set_axis(header, axis="columns")


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """Say which file a fault in a table of labels lies in."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_labelled(
    images: Path, labels: Path | None, skip_unreadable: bool, reading: dict[str, Any]
) -> ImageSet:
    """Images with their labels, from the table of --labels or else from their folders."""
    from bayes_transfer.data.images.finding import find_images
    from bayes_transfer.fewshot.reading import labelled_images

    found = find_images(images, labelled=labels is None)
    if labels is not None:
        table = read_by_file(labels, reading)
        with naming(labels):
            found, names = labelled_images(found, table)
        found = replace(found, labels=names)
    return found.without(found.faults()) if skip_unreadable else found


def read_audit(path: Path, images: ImageSet, reading: dict[str, Any]) -> dict[Path, str | None]:
    """The class of each image that was checked, and None for the others."""
    from bayes_transfer.data.pairing import paired

    table = read_by_file(path, reading)
    with naming(path):
        classes = paired(table, images, "audit", optional=True, strict=True)
    return {file.absolute(): name for file, name in zip(images.files, classes, strict=True)}


def with_faults(images: ImageSet, faults: dict[int, str], results: pd.DataFrame) -> pd.DataFrame:
    """The ``results`` of the readable images, with a row for each other one and its ``error``."""
    import pandas as pd

    rows = pd.RangeIndex(len(images))
    table = results.convert_dtypes(convert_floating=False).set_axis(rows.drop(list(faults)))
    return table.reindex(rows).assign(image=images.names, error=pd.Series(faults, dtype="str"))
