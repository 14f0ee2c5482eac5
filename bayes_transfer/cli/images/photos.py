"""What the commands on images share: their options, and the files and labels that they name."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bayes_transfer.cli.options import Encoding, Separator, Sheet
from bayes_transfer.runtime.files import printable
from bayes_transfer.runtime.notices import warn

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet

SkipUnreadable = Annotated[
    bool, typer.Option("--skip-unreadable", help="Go on past files that cannot be read.")
]
_SORTED = re.compile(r"(^|/)(accepted|unsure)/[^/]+/")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that say how to read images, and the tables that describe them."""

    labels: Annotated[
        Path | None,
        typer.Option(
            help="A table of file and label, for images that are not sorted into folders."
        ),
    ] = None
    skip_unreadable: SkipUnreadable = False
    encoding: Encoding = None
    separator: Separator = None
    sheet: Sheet = None

    def table(self, path: Path) -> pd.DataFrame:
        """A table that says something of each file. Its cells stay text, so "007" is not 7.

        Its columns may lack names or share them, since its first line need not be a header.
        """
        from bayes_transfer.data.table_files.reading import TableFile

        file = TableFile.open(
            path, encoding=self.encoding, separator=self.separator, sheet=self.sheet
        )
        if file.encoding:
            typer.echo(f"Read {printable(path)} as {file.encoding} text.")
        if len(header := file.cells.columns) < 2:
            raise ValueError(
                f"{path} has one column, but needs one of file names and one that describes them. "
                "If it has those, name its separator with --separator."
            )
        names = [f"{name} ({place})" for place, name in enumerate(header, 1)]
        numbered = replace(file, cells=file.cells.set_axis(names, axis="columns"))
        return numbered.table(names, text=names).set_axis(header, axis="columns")

    def labelled(self, folder: Path) -> ImageSet:
        """Images with their labels, from the table of --labels or else from their folders."""
        from bayes_transfer.data.images.finding import find_images
        from bayes_transfer.fewshot.reading import labelled_images

        found = find_images(folder, labelled=self.labels is None)
        if self.labels is not None:
            table = self.table(self.labels)
            with _naming(self.labels):
                found, names = labelled_images(found, table)
            found = replace(found, labels=names)
        return found.without(self.faults(found))

    def by_file(self, path: Path, images: ImageSet, what: str, **rules: bool) -> dict[Path, object]:
        """What a table says of each image that it lists. The ``rules`` are those of `paired`."""
        from bayes_transfer.data.pairing import paired

        table, unlisted = self.table(path), object()
        with _naming(path):
            values = paired(table, images, what, absent=unlisted, **rules)
        pairs = zip(images.files, values, strict=True)
        return {file.absolute(): value for file, value in pairs if value is not unlisted}

    def faults(self, images: ImageSet) -> dict[int, str]:
        """The images to skip, with the cause of each."""
        return images.faults() if self.skip_unreadable else {}


class Photos:
    """The images to classify, and what the command's other files say of them."""

    unit = "image"

    def __init__(self, new: list[Path], reading: Reading) -> None:
        self.reading, self.listed = reading, find_all(new)
        self.faults = reading.faults(self.listed)
        self.samples = self.listed.without(self.faults)

    def examples(self, folder: Path, groups: str | None, unlabelled: Path | None) -> dict[str, Any]:
        """The arguments of ``fit``."""
        group = self.reading.table(Path(groups)) if groups else None
        examples, pool = self.reading.labelled(folder), unlabelled and find_all([unlabelled])
        pool = pool and pool.without(self.reading.faults(pool))
        return {"X": examples, "group": group, "unlabelled": pool}

    def audit(self, path: Path) -> dict[Path, object]:
        return self.reading.by_file(path, self.samples, "audit", optional=True, strict=True)

    def groups(self, by: str) -> dict[Path, object]:
        if by != "subfolders":
            return self.reading.by_file(Path(by), self.samples, "by")
        files = [file.absolute() for file in self.samples.files]
        top = os.path.commonpath([file.parent for file in files])
        return {file: next(iter(file.parent.relative_to(top).parts), None) for file in files}

    def sheet(self, sheet: pd.DataFrame) -> pd.DataFrame:
        return sheet.rename_axis("image").reset_index()

    def beside(self, results: pd.DataFrame, out: Path) -> pd.DataFrame:
        """Each image's name, followed by its ``results``."""
        table = results.assign(image=self.samples.names)[["image", *results]]
        return (
            with_faults(self.listed, self.faults, table) if self.reading.skip_unreadable else table
        )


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
        warn(
            f"Skipped {len(copies):,} copies that --sort-into made, such as "
            f"{images.names[min(copies)]}."
        )
    return images.take([row for row in range(len(images)) if row not in copies])


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Say which file a fault in a table of labels lies in."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def with_faults(images: ImageSet, faults: dict[int, str], results: pd.DataFrame) -> pd.DataFrame:
    """The ``results`` of the readable images, with a row for each other one and its ``error``."""
    import pandas as pd

    rows = pd.RangeIndex(len(images))
    table = results.convert_dtypes(convert_floating=False).set_axis(rows.drop(list(faults)))
    return table.reindex(rows).assign(image=images.names, error=pd.Series(faults, dtype="str"))
