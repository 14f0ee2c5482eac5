"""What ``classify`` does with a whole batch: its counts, its audit, and its photos in folders."""

from __future__ import annotations

import re
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayes_transfer.runtime.files import atomic_folder, printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet


_option = partial(typer.Option, rich_help_panel="Counts and audits")


Counts = Annotated[Path | None, _option(help="Also write each class's number, with its interval.")]
Sheet = Annotated[Path | None, _option(help="Write a random sample of NEW as a sheet to fill in.")]
Size = Annotated[int, _option(help="The number of images on that sheet.", min=1)]
Audit = Annotated[Path | None, _option(help="The filled-in sheet, which narrows the counts.")]
Precision = Annotated[
    float | None,
    _option(
        help="Mark the predictions that can go unchecked at this precision.", show_default="0.95"
    ),
]
Folders = Annotated[
    Path | None,
    _option(help="Copy the images to accepted/CLASS and unsure/CLASS in this new folder."),
]


def blank_sheet(images: ImageSet, size: int, seed: int) -> pd.DataFrame:
    """A random sample to label. It shows no prediction, which would sway the person who checks."""
    import numpy as np
    import pandas as pd

    rows = np.sort(np.random.default_rng(seed).permutation(len(images))[:size])
    return pd.DataFrame({"image": images.names[rows], "label": None})


def show_counts(counts: pd.DataFrame, prob: float, assumes: str) -> None:
    width = max(len(printable(name)) for name in counts["class"])
    typer.echo(f"Estimated numbers, with {100 * prob:g}% intervals:")
    for name, mean, lower, upper in counts.itertuples(index=False):
        typer.echo(f"  {printable(name):{width}}  {mean:6.0f}  ({lower} to {upper})")
    typer.echo(assumes)


def copy_into_folders(images: ImageSet, results: pd.DataFrame, folder: Path) -> None:
    """A copy keeps its subfolders, so that no two share a name."""
    classes = {
        name: re.sub(r'[<>:"/\\|?*\0-\x1f]|[. ]$|^$', "_", name) for name in results["prediction"]
    }
    with atomic_folder(folder) as scratch:
        for source, name, row in zip(images.files, images.names, results.itertuples(), strict=True):
            parts = [part for part in Path(name).parts if part not in ("..", Path(name).anchor)]
            place = scratch.joinpath(
                "accepted" if row.accepted else "unsure", classes[row.prediction], *parts
            )
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, place)
    typer.echo(f"Copied the images into {printable(folder)}")
