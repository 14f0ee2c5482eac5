"""``bayes-transfer invariant``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import check_outputs
from bayes_transfer.data.files import printable

if TYPE_CHECKING:
    import pandas as pd

_SAVED_FIT = b"\x89HDF"


def _fitting(text: str, default: str | bool = False, *flags: str) -> Any:
    return typer.Option(*flags, help=text, show_default=default, rich_help_panel="Fitting")


def _reading(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Reading tables")


def _names(text: str) -> Any:
    return _fitting(f"{text} Separate them by commas.")


def invariant(
    table: Annotated[
        Path,
        typer.Argument(help="A CSV, Excel or Parquet table, or a fit written by --save."),
    ],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    environment: Annotated[
        str | None, typer.Option(help="The column that says where each row comes from.")
    ] = None,
    predict: Annotated[
        Path | None, typer.Option(help="A second table, from a new environment, to predict.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The CSV file of predictions.", show_default="predictions.csv"),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as TABLE later.")
    ] = None,
    prob: Annotated[float, typer.Option(help="The probability of intervals.")] = 0.9,
    predictors: Annotated[str | None, _names("The columns to use; by default all others.")] = None,
    ignore: Annotated[str | None, _names("Columns to leave out, such as identifiers.")] = None,
    categorical: Annotated[str | None, _names("Columns whose numbers are codes.")] = None,
    binary: Annotated[
        bool | None,
        _fitting("The kind of target.", "binary if it has two values", "--binary/--numeric"),
    ] = None,
    nonlinear: Annotated[
        bool | None,
        _fitting("Curves for all numbers, or none.", "those that bend", "--nonlinear/--linear"),
    ] = None,
    inference: Annotated[str | None, _fitting("nuts, laplace or map.", "nuts")] = None,
    draws: Annotated[int | None, _fitting("Draws per chain.", "1000")] = None,
    seed: Annotated[int | None, _fitting("The random seed.", "0")] = None,
    decimal: Annotated[str | None, _reading("The decimal mark, if it is ambiguous.")] = None,
    encoding: Annotated[str | None, _reading("Such as cp1251, if not UTF or Western.")] = None,
    sheet: Annotated[str | None, _reading("The sheet of TABLE, if it has several.")] = None,
) -> None:
    """Find the predictors that hold in every environment, and predict at a new one."""
    with plain_messages():
        from bayes_transfer.data.spreadsheet import write_csv
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if out and not predict:
            raise ValueError(
                "--out has nothing to write. Name the table to predict with --predict."
            )
        out = predict and (out or Path("predictions.csv"))
        outputs = {"--out": out, "--report": report, "--save": save}
        check_outputs(outputs, [table, predict or table])
        chosen = {
            "nonlinear": nonlinear,
            "inference": inference,
            "draws": draws,
            "random_state": seed,
        }
        settings = {name: value for name, value in chosen.items() if value is not None}
        reading: dict[str, Any] = {"decimal": decimal, "encoding": encoding}

        if _is_saved_fit(table):
            fitting = (target, environment, predictors, ignore, categorical, binary)
            if settings or any(value is not None for value in fitting):
                raise ValueError(
                    f"{table} is a saved fit, whose settings are fixed. Leave out --target, "
                    "--environment and the fitting options, or pass the table to fit again."
                )
            estimator = _load(table)
            schema = estimator._state.schema
            factors = [
                str(n) for n, levels in zip(schema.names, schema.levels, strict=True) if levels
            ]
            new = predict and _read_new(predict, schema.names, factors, reading)
        else:
            used, unused, codes = map(_split, (predictors, ignore, categorical))
            X, y, site = _read(
                table, target, environment, used, unused, codes, reading | {"sheet": sheet}
            )
            # A fault in the second table is reported before any time is spent on the fit.
            new = predict and _read_new(predict, X.columns.tolist(), _factors(X), reading)
            two = y.nunique() == 2 if binary is None else binary
            kind: Any = bt.InvariantClassifier if two else bt.InvariantRegressor
            estimator = kind(**{"random_state": 0, **settings}).fit(X, y, environment=site)

        typer.echo(printable(estimator.summary()))
        if save:
            estimator.save(save)
            typer.echo(f"Saved the fit to {printable(save)}")
        if report:
            estimator.report(report, prob=prob)
            typer.echo(f"Wrote the report to {printable(report)}")
        if out:
            write_csv(predictions := _predictions(estimator, new, prob), out)
            typer.echo(f"Wrote {len(predictions):,} prediction(s) to {printable(out)}")


def _is_saved_fit(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SAVED_FIT)) == _SAVED_FIT


def _load(path: Path) -> Any:
    estimator = bt.load(path)
    if not isinstance(estimator, bt.InvariantRegressor | bt.InvariantClassifier):
        raise ValueError(
            f"{path} holds a {type(estimator).__name__}. Pass a table, or a fit that this "
            "command saved."
        )
    return estimator


def _split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def _factors(X: pd.DataFrame) -> list[str]:
    from bayes_transfer.data.columns import is_factor

    return [str(name) for name, column in X.items() if is_factor(column)]


def _read(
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
    for name in _factors(X):
        if len(X) > 20 and X[name].nunique() == len(X):
            raise ValueError(
                f"{path}: the column {name!r} has another value in every row, so it cannot predict "
                f"a new one. Leave it out with --ignore {name}."
            )
    return X, table[target], table[environment]


def _read_new(
    path: Path, names: list[Any], factors: list[str], reading: dict[str, Any]
) -> pd.DataFrame:
    from bayes_transfer.data.columns import numbers
    from bayes_transfer.data.tables import read_table

    required = [str(name) for name in names]
    table = read_table(path, required=required, only=True, **reading)
    for name in set(required) - set(factors):
        numbers(table[name], f"{path}: the column {name!r}")
    return table[required].set_axis(names, axis="columns")


def _predictions(estimator: Any, new: Any, prob: float) -> pd.DataFrame:
    import pandas as pd

    interval = estimator.predict_interval(new, prob)
    if "class" not in interval.dims:
        parts = {"prediction": "mean", "lower": "lower", "upper": "upper"}
        columns = {name: interval[part].to_numpy() for name, part in parts.items()}
    else:
        from bayes_transfer.data.columns import label

        second, name = interval.isel({"class": 1}), label(estimator.classes_.tolist()[1])
        parts = {"probability": "mean", "lower": "lower", "upper": "upper"}
        columns = {"prediction": [label(value) for value in estimator.predict(new).tolist()]}
        columns |= {f"{word}_{name}": second[part].to_numpy() for word, part in parts.items()}
    return pd.DataFrame({"row": range(1, len(new) + 1), **columns})
