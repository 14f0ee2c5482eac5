"""Options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import bayes_transfer as bt

BACKBONE_HELP = "dinov2-small, resnet18, resnet50, a timm name, or the .nc file that train wrote."


def fitting(text: str, default: str) -> Any:
    """An option that shapes the fit. Its own default is None, so that a saved fit can refuse it."""
    return typer.Option(help=text, show_default=default, rich_help_panel="Fitting")


def given(**options: Any) -> dict[str, Any]:
    """The options that were not left out."""
    return {name: value for name, value in options.items() if value is not None}


def load_fit(path: Path, kinds: list[str], refused: bool) -> Any:
    """The saved fit at ``path``. ``refused`` says that fitting options were given too."""
    if refused:
        raise ValueError(
            f"{path} is a saved fit, whose settings are fixed. Leave out the fitting options, or "
            "pass the data to fit again."
        )
    if type(fit := bt.load(path)).__name__ not in kinds:
        raise ValueError(
            f"{path} holds a {type(fit).__name__}, not a {' or '.join(kinds)}. Pass a fit that "
            "this command's --save wrote, or the data to fit."
        )
    return fit


def read_prior(text: str) -> Any:
    """The saved prior, if ``text`` names a file, and otherwise the text."""
    if not text.lower().endswith(".nc"):
        return text
    if not type(prior := bt.load(text)).__name__.endswith("Prior"):
        raise ValueError(f"{text} holds a {type(prior).__name__}. Pass the file of a saved prior.")
    return prior


OUT = Path("predictions.csv")


def reader(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="Reading tables")


Out = Annotated[
    Path | None,
    typer.Option(help="The predictions: .csv, .tsv, .xlsx or .parquet.", show_default=str(OUT)),
]
Encoding = Annotated[str | None, reader("Such as cp1251, if it is not UTF-8 or Windows-1252.")]
Separator = Annotated[str | None, reader("One character or tab, if it is not found.")]
Sheet = Annotated[str | None, reader("The sheet, if the workbook has several.")]
