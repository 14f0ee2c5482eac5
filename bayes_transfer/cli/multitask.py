"""``bayes-transfer multitask``."""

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

_OUT = Path("predictions.csv")


def multitask(
    table: Annotated[
        Path, typer.Argument(help="The rows of all tasks: CSV, Excel or Parquet. Or a saved fit.")
    ],
    target: Annotated[
        str | None, typer.Option(help="The column to predict. It may have empty cells.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The column that names each row's task.")] = None,
    predict: Annotated[
        Path | None,
        typer.Option(help="A table to predict.", show_default="the rows of TABLE with no target"),
    ] = None,
    in_task: Annotated[
        str | None,
        typer.Option(help="The task of all rows of --predict.", show_default="its task column"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The CSV file of predictions.", show_default=str(_OUT))
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[Path | None, typer.Option(help="Also save the fit, for later use.")] = None,
    prob: Annotated[float, typer.Option(help="The probability of intervals.")] = 0.9,
    invariant: Annotated[
        str | None, names_option("The invariant set; by default it is inferred.")
    ] = None,
    predictors: Annotated[
        str | None, names_option("The columns to use; by default all others.")
    ] = None,
    ignore: Annotated[
        str | None, names_option("Columns to leave out, such as identifiers.")
    ] = None,
    categorical: Annotated[str | None, names_option("Columns whose numbers are codes.")] = None,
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
    """Predict in a task with few labelled rows, by borrowing from others. Cells may be empty."""
    with plain_messages():
        from bayes_transfer.data.spreadsheet import write_csv
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if in_task is not None and not predict:
            raise ValueError("--in-task is for the rows of a second table. Name it with --predict.")
        options: dict[str, Any] = {
            "invariant": None if invariant is None else split_names(invariant),
            "nonlinear": nonlinear,
            "inference": inference,
            "draws": draws,
            "random_state": seed,
        }
        settings = {name: value for name, value in options.items() if value is not None}
        reading: dict[str, Any] = {"decimal": decimal, "encoding": encoding}

        rows: tuple[pd.DataFrame, Any] | None = None
        if saved := is_saved_fit(table):
            if settings or any((target, predictors, ignore, categorical)):
                raise ValueError(
                    f"{table} is a saved fit, whose settings are fixed. Leave out --target and the "
                    "fitting options, or pass the table to fit again."
                )
            estimator = _load(table)
            schema, task = estimator._state.schema, task or estimator._state.task_column
            names, known = schema.names, estimator.tasks_
            factors = [str(n) for n, levels in zip(names, schema.levels, strict=True) if levels]
        else:
            if target is None or task is None or target == task:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that names each row's task with --task."
                )
            used, unused, codes = map(split_names, (predictors, ignore, categorical))
            X, y, sites = read_training_table(
                table, target, task, used, unused, codes, reading | {"sheet": sheet}
            )
            names, factors, known = X.columns.tolist(), factors_of(X), _labels(sites)
            if y.isna().any():
                rows = _numbered(X)[y.isna().to_numpy()], sites[y.isna()]

        # A fault in the second table is reported before any time is spent on the fit.
        if predict:
            new = _numbered(read_new_table(predict, names, factors, reading))
            rows = new, _tasks(predict, new, task, in_task, known, reading)
        if out and not rows:
            raise ValueError(
                f"--out has nothing to write: {table} has no rows without a target. Name a table "
                "to predict with --predict."
            )
        out = (out or _OUT) if rows else None
        check_outputs({"--out": out, "--report": report, "--save": save}, [table, predict or table])

        if not saved:
            estimator = bt.MultiTaskRegressor(**{"random_state": 0, **settings})
            estimator.fit(X.join(sites), y, task=task)
        typer.echo(printable(estimator.summary()))
        if out and rows:
            write_csv(_predictions(estimator, *rows, prob), out)
            typer.echo(f"Wrote {len(rows[0]):,} prediction(s) to {printable(out)}")
        if report:
            estimator.report(report, prob=prob)
            typer.echo(f"Wrote the report to {printable(report)}")
        if save:
            estimator.save(save)
            typer.echo(f"Saved the fit to {printable(save)}")


def _load(path: Path) -> Any:
    if not isinstance(estimator := bt.load(path), bt.MultiTaskRegressor):
        raise ValueError(
            f"{path} holds a {type(estimator).__name__}. Pass a table, or a saved multi-task fit."
        )
    return estimator


def _numbered(X: pd.DataFrame) -> pd.DataFrame:
    return X.set_axis(range(1, len(X) + 1))


def _labels(sites: pd.Series) -> list[str]:
    from bayes_transfer.data.columns import factorize

    return factorize(sites)[1]


def _tasks(
    path: Path,
    new: pd.DataFrame,
    column: str | None,
    name: str | None,
    known: list[str],
    reading: dict[str, Any],
) -> list[str]:
    """The task of each row of the second table."""
    from bayes_transfer.data.tables import read_table
    from bayes_transfer.multitask.inputs import task_positions

    if name is not None:
        labels = [name] * len(new)
    else:
        remedy = "Name its column of tasks with --task, or the task of all rows with --in-task."
        if column is None:
            raise ValueError(f"The tasks of the rows of {path} are not known. {remedy}")
        try:
            table = read_table(path, required=[column], only=True, text=[column], **reading)
        except ValueError as error:
            raise ValueError(f"{error} {remedy}") from error
        labels = table[column].tolist()
    return [known[position] for position in task_positions(new, labels, known)]


def _predictions(estimator: Any, new: pd.DataFrame, tasks: Any, prob: float) -> pd.DataFrame:
    table = estimator.predict_interval(new, list(tasks), prob).to_dataframe()
    table.insert(0, "task", list(tasks))
    return table.rename(columns={"mean": "prediction"}).reset_index(names="row")
