"""What the commands on images share: their options, and the files and labels that they name."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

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


def find_all(paths: list[Path]) -> ImageSet:
    """The images of one folder, pattern or file, or the files that a shell found for a pattern."""
    from bayes_transfer.data.images.finding import find_images

    if len(paths) == 1:
        return find_images(paths[0])
    return find_images([source for path in paths for source in find_images(path).sources])


def read_by_file(path: Path, reading: dict[str, Any]) -> pd.DataFrame:
    """A table that says something of each file. Its cells stay text, so "007" is not 7."""
    from bayes_transfer.data.tables.reading import TableFile

    file = TableFile.open(path, **reading)
    return file.table(file.names, text=file.names)


def read_labelled(
    images: Path, labels: Path | None, skip_unreadable: bool, reading: dict[str, Any]
) -> ImageSet:
    """Images with their labels, from the table of --labels or else from their folders."""
    from bayes_transfer.data.images.finding import find_images
    from bayes_transfer.data.validation import labels_of

    found = find_images(images, labelled=labels is None)
    if skip_unreadable:
        found = found.without(found.faults())
    if labels is None:
        return found
    table = read_by_file(labels, reading)
    try:
        return replace(found, labels=labels_of(found, table))
    except ValueError as error:
        raise ValueError(f"{labels}: {error}") from error


def with_faults(images: ImageSet, faults: dict[int, str], results: pd.DataFrame) -> pd.DataFrame:
    """The ``results`` of the readable images, with a row for each other one and its ``error``."""
    import pandas as pd

    rows = pd.RangeIndex(len(images))
    table = results.convert_dtypes(convert_floating=False).set_axis(rows.drop(list(faults)))
    return table.reindex(rows).assign(image=images.names, error=pd.Series(faults, dtype="str"))
