"""``bayes-transfer multitask``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import options
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import given, load_fit
from bayes_transfer.cli.outputs import check_outputs, unused
from bayes_transfer.cli.tables import shared
from bayes_transfer.cli.tables.columns import describe

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.table_files.reading import TableFile

_KINDS = ["MultiTaskRegressor", "MultiTaskClassifier"]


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
    out: options.Out = None,
    report: shared.Report = None,
    effects: shared.Effects = None,
    save: shared.Save = None,
    keep_data: shared.KeepData = None,
    prob: shared.Prob = 0.9,
    invariant: Annotated[
        str | None, shared.names_option("The invariant set; by default it is inferred.")
    ] = None,
    predictors: shared.Predictors = None,
    ignore: shared.Ignore = None,
    categorical: shared.Categorical = None,
    classes: shared.Classes = None,
    ordered: shared.Ordered = None,
    family: shared.Family = None,
    group: shared.Group = None,
    exposure: shared.Exposure = None,
    trials: shared.Trials = None,
    interactions: shared.Interactions = None,
    nonlinear: shared.Nonlinear = None,
    inference: shared.Inference = None,
    draws: shared.Draws = None,
    seed: shared.Seed = None,
    missing: shared.Missing = None,
    no_screen: shared.NoScreen = False,
    decimal: shared.DecimalMark = None,
    day_first: shared.DayFirst = None,
    clock: shared.Clock = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    predict_sheet: shared.PredictSheet = None,
) -> None:
    """Predict in a task with few labelled rows, by borrowing from others. Cells may be empty."""
    with plain_messages():
        import numpy as np

        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        outputs = {"--out": out, "--report": report, "--effects": effects, "--save": save}
        check_outputs(outputs, [table, predict], _KINDS)
        if in_task is not None and not predict:
            raise ValueError("--in-task is for the rows of a second table. Name it with --predict.")
        settings = given(
            invariant=None if invariant is None else shared.split_names(invariant),
            nonlinear=nonlinear,
            inference=inference,
            draws=draws,
            random_state=seed,
        )
        settings |= shared.model_settings(family, interactions)
        choices, screen = (predictors, ignore, categorical), not no_screen
        extras = given(group=group, exposure=exposure, trials=trials)
        reading = given(
            decimal=decimal,
            day_first=day_first,
            clock=clock,
            encoding=encoding,
            separator=separator,
        )

        query: Any = None
        read = []
        if saved := shared.is_saved_fit(table):
            refused = any((settings, extras, target, ordered, classes is not None, *choices))
            estimator = load_fit(table, _KINDS, refused)
            schema, extras = shared.saved_schema(estimator._state, missing), estimator._state.named
            task, screen = task or extras.get("site"), screen and estimator.screen
            known, predict_sheet = estimator.tasks_, predict_sheet or sheet
        else:
            if target is None or task is None or target == task:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that names each row's task with --task."
                )
            file, data = shared.read_training_table(
                table, target, task, choices, reading | {"sheet": sheet}, extras, missing, screen
            )
            settings |= {"missing_values": file.missing or None, "screen": screen}
            if ordered:
                data, classes = shared.with_order(data, target, ordered), True
            checked = shared.grouped(
                data, target, task, extras, classes, settings, role="task", keep_unlabelled=True
            )
            schema, known, classes = checked.schema, checked.groups, checked.classes is not None
            read.append(describe(file, data, {"target": target, "task": task, **extras}, schema))
            positions, rows = checked.numbers(checked.parts[0])
            if len(lines := data.index[positions[np.isnan(rows.target)]]):
                used = [target, *(name for name in schema.names if name not in schema.left_out)]
                query = shared.Query(file, data.loc[lines], used, lines)

        # A fault in the second table is reported before any time is spent on the fit.
        if predict:
            reading |= {"sheet": predict_sheet}
            query = shared.Query.open(predict, schema, reading, task, extras, screen)
            roles = {"task": None if in_task else task, **shared.sizes(extras)}
            read.append(describe(query.file, query.X, roles, schema, new=True))
        if query:
            tasks = _tasks(query.file, query.X, task, in_task, known)
            if task == "task" and in_task is None:
                query.used.append(task)
            outputs["--out"] = out or unused(options.OUT, "--out")
            check_outputs(outputs, [], _KINDS)
        elif out:
            raise ValueError(
                f"--out has nothing to write: {table} has no rows without a target. Name a table "
                "to predict with --predict."
            )
        if not saved:
            kind: Any = bt.MultiTaskClassifier if classes else bt.MultiTaskRegressor
            estimator = kind(**{"random_state": 0, **settings})
            estimator.fit(data, target, task=task, **extras)
        shared.deliver(
            estimator,
            outputs,
            prob,
            keep_data,
            read,
            lambda path: query.beside(_predictions(estimator, query.X, tasks, prob), path),
        )


def _tasks(
    file: TableFile, new: pd.DataFrame, column: str | None, name: str | None, known: list[str]
) -> list[str]:
    """The task of each row to predict."""
    import numpy as np

    from bayes_transfer.data.tables.new_rows import NewRows

    if name is not None:
        labels = [name] * len(new)
    elif column is not None and column in file.cells:
        labels = file.table([column], text=[column])[column].loc[new.index].tolist()
    else:
        raise ValueError(
            f"The tasks of the rows of {file.path} are not known. Name its column of tasks with "
            "--task, or the task of all rows with --in-task."
        )
    return [known[position] for position in NewRows(new, new, np.zeros(0)).tasks(labels, known)]


def _predictions(estimator: Any, X: pd.DataFrame, tasks: list[str], prob: float) -> pd.DataFrame:
    table = shared.interval_table(estimator.predict_interval(X, tasks, prob))
    table.insert(0, "task", tasks)
    return table
