"""``bayes-transfer invariant``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import check_outputs
from bayes_transfer.cli.tables import (
    factors_of,
    fitting_option,
    is_saved_fit,
    names_option,
    read_new_table,
    read_training_table,
    reading_option,
    split_names,
)
from bayes_transfer.data.files import printable

if TYPE_CHECKING:
    import pandas as pd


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
    predictors: Annotated[
        str | None, names_option("The columns to use; by default all others.")
    ] = None,
    ignore: Annotated[
        str | None, names_option("Columns to leave out, such as identifiers.")
    ] = None,
    categorical: Annotated[str | None, names_option("Columns whose numbers are codes.")] = None,
    binary: Annotated[
        bool | None,
        fitting_option("The kind of target.", "binary if it has two values", "--binary/--numeric"),
    ] = None,
    nonlinear: Annotated[
        bool | None,
        fitting_option(
            "Curves for all numbers, or none.", "those that bend", "--nonlinear/--linear"
        ),
    ] = None,
    inference: Annotated[str | None, fitting_option("nuts, laplace or map.", "nuts")] = None,
    draws: Annotated[int | None, fitting_option("Draws per chain.", "1000")] = None,
    seed: Annotated[int | None, fitting_option("The random seed.", "0")] = None,
    decimal: Annotated[str | None, reading_option("The decimal mark, if it is ambiguous.")] = None,
    encoding: Annotated[
        str | None, reading_option("Such as cp1251, if not UTF or Western.")
    ] = None,
    sheet: Annotated[str | None, reading_option("The sheet of TABLE, if it has several.")] = None,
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

        if is_saved_fit(table):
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
            new = predict and read_new_table(predict, schema.names, factors, reading)
        else:
            used, unused, codes = map(split_names, (predictors, ignore, categorical))
            X, y, site = read_training_table(
                table, target, environment, used, unused, codes, reading | {"sheet": sheet}
            )
            # A fault in the second table is reported before any time is spent on the fit.
            new = predict and read_new_table(predict, X.columns.tolist(), factors_of(X), reading)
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


def _load(path: Path) -> Any:
    estimator = bt.load(path)
    if not isinstance(estimator, bt.InvariantRegressor | bt.InvariantClassifier):
        raise ValueError(
            f"{path} holds a {type(estimator).__name__}. Pass a table, or a fit that this "
            "command saved."
        )
    return estimator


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
