"""``bayes-transfer multitask``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import tables
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import check_outputs, given, load_fit

if TYPE_CHECKING:
    import pandas as pd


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
    out: tables.Out = None,
    report: tables.Report = None,
    save: tables.Save = None,
    prob: tables.Prob = 0.9,
    invariant: Annotated[
        str | None, tables.names_option("The invariant set; by default it is inferred.")
    ] = None,
    predictors: tables.Predictors = None,
    ignore: tables.Ignore = None,
    categorical: tables.Categorical = None,
    nonlinear: tables.Nonlinear = None,
    inference: tables.Inference = None,
    draws: tables.Draws = None,
    seed: tables.Seed = None,
    decimal: tables.DecimalMark = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
) -> None:
    """Predict in a task with few labelled rows, by borrowing from others. Cells may be empty."""
    with plain_messages():
        from bayes_transfer.data.tables.columns import factorize
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if in_task is not None and not predict:
            raise ValueError("--in-task is for the rows of a second table. Name it with --predict.")
        settings = given(
            invariant=None if invariant is None else tables.split_names(invariant),
            nonlinear=nonlinear,
            inference=inference,
            draws=draws,
            random_state=seed,
        )
        choices = (predictors, ignore, categorical)
        reading: dict[str, Any] = {"decimal": decimal, "encoding": encoding}

        rows: tuple[Any, ...] = ()
        if saved := tables.is_saved_fit(table):
            estimator = load_fit(table, ["MultiTaskRegressor"], any((settings, target, *choices)))
            schema, task = estimator._state.schema, task or estimator._state.task_column
            known = estimator.tasks_
        else:
            if target is None or task is None or target == task:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that names each row's task with --task."
                )
            X, y, sites = tables.read_training_table(
                table, target, task, choices, reading | {"sheet": sheet}
            )
            schema, known = tables.schema_of(X), factorize(sites)[1]
            if y.isna().any():
                rows = _numbered(X)[y.isna().to_numpy()], sites[y.isna()]

        # A fault in the second table is reported before any time is spent on the fit.
        if predict:
            new = _numbered(tables.read_new_table(predict, schema, reading))
            rows = new, _tasks(predict, new, task, in_task, known, reading)
        if out and not rows:
            raise ValueError(
                f"--out has nothing to write: {table} has no rows without a target. Name a table "
                "to predict with --predict."
            )
        outputs = {
            "--out": (out or tables.OUT) if rows else None,
            "--report": report,
            "--save": save,
        }
        check_outputs(outputs, [table, predict or table])

        if not saved:
            estimator = bt.MultiTaskRegressor(**{"random_state": 0, **settings})
            estimator.fit(X.join(sites), y, task=task)
        tables.deliver(estimator, outputs, prob, lambda: _predictions(estimator, *rows, prob=prob))


def _numbered(X: pd.DataFrame) -> pd.DataFrame:
    return X.set_axis(range(1, len(X) + 1))


def _tasks(
    path: Path,
    new: pd.DataFrame,
    column: str | None,
    name: str | None,
    known: list[str],
    reading: dict[str, Any],
) -> list[str]:
    """The task of each row of the second table."""
    import numpy as np

    from bayes_transfer.data.tables.new_rows import NewRows
    from bayes_transfer.data.tables.reading import read_table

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
    return [known[position] for position in NewRows(new, new, np.zeros(0)).tasks(labels, known)]


def _predictions(estimator: Any, new: pd.DataFrame, tasks: Any, *, prob: float) -> pd.DataFrame:
    table = estimator.predict_interval(new, list(tasks), prob).to_dataframe()
    table.insert(0, "task", list(tasks))
    return table.rename(columns={"mean": "prediction"}).reset_index(names="row")
