"""Options that several commands take, and the loading of the saved fits that they name."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.models import OptionInfo

import bayes_transfer as bt

BACKBONE_HELP = "dinov2-small, resnet18, resnet50, siglip, a timm name, or the .nc file of train."
OUT = Path("predictions.csv")


def fitting(text: str, default: str | bool = True, *flags: str) -> OptionInfo:
    """An option that changes the fit. The help shows ``default``.

    The parameter's own default must be None, so that a saved fit can refuse any given value.
    """
    return typer.Option(*flags, help=text, show_default=default, rich_help_panel="Fitting")


def reader(text: str, *flags: str) -> OptionInfo:
    """An option that says how to read a table file."""
    return typer.Option(*flags, help=text, rich_help_panel="Reading tables")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a parameter that is a dataclass as an option of its own.

    Commands can then share a group of options that is declared once.
    """
    own = inspect.signature(command, eval_str=True).parameters
    kinds: dict[str, type] = {name: parameter.annotation for name, parameter in own.items()}
    groups = {name: kind for name, kind in kinds.items() if is_dataclass(kind)}

    @wraps(command)
    def flattened(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        command(**values)

    parameters = [p for name, p in own.items() if name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group, eval_str=True).parameters.values()
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flattened


def given(**options: Any) -> dict[str, Any]:
    """The options that the user gave, which are those that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def load_fit(path: Path, kinds: list[str], refused: bool) -> Any:
    """The saved fit at ``path``, whose class must be one of ``kinds``.

    ``refused`` says that the user also gave fitting options, which is an error.
    """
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


Out = Annotated[
    Path | None,
    typer.Option(help="The predictions: .csv, .tsv, .xlsx or .parquet.", show_default=str(OUT)),
]
Encoding = Annotated[str | None, reader("Such as cp1251, if it is not UTF-8 or Windows-1252.")]
Separator = Annotated[str | None, reader("One character or tab, if it is not found.")]
Sheet = Annotated[str | None, reader("The sheet, if the workbook has several.")]
