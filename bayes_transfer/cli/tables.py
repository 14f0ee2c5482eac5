"""What the commands on tables share: their options, and reading the first and second table."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    import pandas as pd

_SAVED_FIT = b"\x89HDF"


def fitting_option(text: str, default: str | bool = False, *flags: str) -> Any:
    return typer.Option(*flags, help=text, show_default=default, rich_help_panel="Fitting")


def reading_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Reading tables")


def names_option(text: str) -> Any:
    return fitting_option(f"{text} Separate them by commas.")


def is_saved_fit(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SAVED_FIT)) == _SAVED_FIT


def split_names(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def factors_of(X: pd.DataFrame) -> list[str]:
    from bayes_transfer.data.columns import is_factor

    return [str(name) for name, column in X.items() if is_factor(column)]


def read_training_table(
    path: Path,
    target: str | None,
    environment: str | None,
    predictors: list[str],
    ignored: list[str],
    categorical: list[str],
    reading: dict[str, Any],
) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
    from bayes_transfer.data.tables import read_table

    if target is None or environment is None or target == environment:
        raise ValueError(
            "Name two different columns: the one to predict with --target, and the one that says "
            "where each row comes from with --environment."
        )
    if both := sorted({target, environment, *predictors, *categorical} & set(ignored)):
        raise ValueError(f"--ignore names {both}, which other options need. Take them out of it.")
    table = read_table(
        path,
        required=[target, environment, *predictors, *categorical],
        only=bool(predictors),
        ignored=ignored,
        text=[environment],
        **reading,
    )
    X = table.astype(dict.fromkeys(categorical, "category")).drop(columns=[target, environment])
    for name in factors_of(X):
        if len(X) > 20 and X[name].nunique() == len(X):
            raise ValueError(
                f"{path}: the column {name!r} has another value in every row, so it cannot predict "
                f"a new one. Leave it out with --ignore {name}."
            )
    return X, table[target], table[environment]


def read_new_table(
    path: Path, names: list[Any], factors: list[str], reading: dict[str, Any]
) -> pd.DataFrame:
    from bayes_transfer.data.columns import numbers
    from bayes_transfer.data.tables import read_table

    required = [str(name) for name in names]
    table = read_table(path, required=required, only=True, **reading)
    for name in set(required) - set(factors):
        numbers(table[name], f"{path}: the column {name!r}")
    return table[required].set_axis(names, axis="columns")
