"""What the commands on tables share: their options, their first and second table, their output."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bayes_transfer.cli.options import fitting
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.tables.columns import Schema

_SAVED_FIT = b"\x89HDF"
OUT = Path("predictions.csv")


def names_option(text: str) -> Any:
    return typer.Option(help=f"{text} Separate them by commas.", rich_help_panel="Fitting")


def switch(flags: str, text: str, default: str) -> Any:
    """A `fitting` option that is a pair of flags."""
    return typer.Option(flags, help=text, show_default=default, rich_help_panel="Fitting")


def _reading(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Reading tables")


Out = Annotated[
    Path | None, typer.Option(help="The CSV file of predictions.", show_default=str(OUT))
]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report.")]
Save = Annotated[Path | None, typer.Option(help="Also save the fit, to use as TABLE later.")]
Prob = Annotated[float, typer.Option(help="The probability of intervals.")]
Predictors = Annotated[str | None, names_option("The columns to use; by default all others.")]
Ignore = Annotated[str | None, names_option("Columns to leave out, such as identifiers.")]
Categorical = Annotated[str | None, names_option("Columns whose numbers are codes.")]
Nonlinear = Annotated[
    bool | None,
    switch("--nonlinear/--linear", "Curves for all numbers, or none.", "those that bend"),
]
Inference = Annotated[str | None, fitting("nuts, laplace or map.", "nuts")]
Draws = Annotated[int | None, fitting("Draws per chain.", "1000")]
Seed = Annotated[int | None, fitting("The random seed.", "0")]
DecimalMark = Annotated[str | None, _reading("The decimal mark, if it is ambiguous.")]
Encoding = Annotated[str | None, _reading("Such as cp1251, if not UTF or Western.")]
Sheet = Annotated[str | None, _reading("The sheet, if the first file has several.")]


def is_saved_fit(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SAVED_FIT)) == _SAVED_FIT


def split_names(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def schema_of(X: pd.DataFrame) -> Schema:
    """The names and levels of predictors that are yet to be fitted."""
    from bayes_transfer.data.tables.columns import Schema, factorize, is_factor

    levels = [factorize(column)[1] if is_factor(column) else None for _, column in X.items()]
    return Schema(X.columns.tolist(), levels, named=True)


def read_training_table(
    path: Path,
    target: str,
    group: str,
    choices: tuple[str | None, str | None, str | None],
    reading: dict[str, Any],
) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
    """Predictors, target and groups. ``choices`` are --predictors, --ignore and --categorical."""
    from bayes_transfer.data.tables.columns import is_factor
    from bayes_transfer.data.tables.reading import read_table

    predictors, ignored, categorical = map(split_names, choices)
    required = [target, group, *predictors, *categorical]
    if both := sorted(set(required) & set(ignored)):
        raise ValueError(f"--ignore names {both}, which other options need. Take them out of it.")
    table = read_table(
        path, required=required, only=bool(predictors), ignored=ignored, text=[group], **reading
    )
    X = table.astype(dict.fromkeys(categorical, "category")).drop(columns=[target, group])
    for name, column in X.items():
        if is_factor(column) and len(X) > 20 and column.nunique() == len(X):
            raise ValueError(
                f"{path}: the column {name!r} has another value in every row, so it cannot predict "
                f"a new one. Leave it out with --ignore {name}."
            )
    return X, table[target], table[group]


def read_new_table(path: Path, schema: Schema, reading: dict[str, Any]) -> pd.DataFrame:
    """The predictors of ``schema``, from a second table.

    A cell that is written as a known level is that level, though by itself "01" would be a number
    and "none" a gap.
    """
    from bayes_transfer.data.tables.columns import label, numbers
    from bayes_transfer.data.tables.reading import read_table

    names = [str(name) for name in schema.names]
    factors = {name: levels for name, levels in zip(names, schema.levels, strict=True) if levels}
    table = read_table(path, required=names, only=True, text=factors, **reading)
    for name in names:
        if name not in factors:
            numbers(table[name], f"{path}: the column {name!r}")
    strange = {
        name: table[name].notna() & ~table[name].map(label).isin(levels)
        for name, levels in factors.items()
    }
    if unmatched := [name for name, rows in strange.items() if rows.any()]:
        meant = read_table(
            path, required=names, only=True, text=factors.keys() - unmatched, **reading
        )
        for name in unmatched:
            table[name] = table[name].astype(object).mask(strange[name], meant[name].astype(object))
    return table[names].set_axis(schema.names, axis="columns")


def deliver(
    estimator: Any,
    outputs: dict[str, Path | None],
    prob: float,
    predictions: Callable[[], pd.DataFrame],
) -> None:
    """Print the summary and write the files. The fit comes first, since it took longest."""
    from bayes_transfer.data.tables.writing import write_csv

    typer.echo(printable(estimator.summary()))
    if path := outputs["--save"]:
        estimator.save(path)
        typer.echo(f"Saved the fit to {printable(path)}")
    if path := outputs["--out"]:
        write_csv(table := predictions(), path)
        typer.echo(f"Wrote {len(table):,} prediction(s) to {printable(path)}")
    if path := outputs["--report"]:
        estimator.report(path, prob=prob)
        typer.echo(f"Wrote the report to {printable(path)}")
