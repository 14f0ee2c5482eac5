"""``bayes-transfer invariant``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import options
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import given, load_fit
from bayes_transfer.cli.outputs import check_outputs, unused
from bayes_transfer.cli.tables import shared
from bayes_transfer.cli.tables.columns import describe

_KINDS = ["InvariantRegressor", "InvariantClassifier"]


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
    out: options.Out = None,
    report: shared.Report = None,
    effects: shared.Effects = None,
    save: shared.Save = None,
    keep_data: shared.KeepData = None,
    prob: shared.Prob = 0.9,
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
    """Find the predictors that hold in every environment, and predict at a new one."""
    with plain_messages():
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if out and not predict:
            raise ValueError(
                "--out has nothing to write. Name the table to predict with --predict."
            )
        outputs = {"--out": out, "--report": report, "--effects": effects, "--save": save}
        check_outputs(outputs, [table, predict], _KINDS)
        settings = given(nonlinear=nonlinear, inference=inference, draws=draws, random_state=seed)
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

        read = []
        if saved := shared.is_saved_fit(table):
            refused = bool(settings or extras) or any(
                v is not None for v in (target, environment, classes, ordered, *choices)
            )
            estimator = load_fit(table, _KINDS, refused)
            schema, extras = shared.saved_schema(estimator._state, missing), estimator._state.named
            environment, predict_sheet = extras.get("site"), predict_sheet or sheet
            screen &= estimator.screen
        else:
            if target is None or environment is None or target == environment:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that says where each row comes from with --environment."
                )
            file, data = shared.read_training_table(
                table,
                target,
                environment,
                choices,
                reading | {"sheet": sheet},
                extras,
                missing,
                screen,
            )
            settings |= {"missing_values": file.missing or None, "screen": screen}
            if ordered:
                data, classes = shared.with_order(data, target, ordered), True
            checked = shared.grouped(data, target, environment, extras, classes, settings)
            schema, classes = checked.schema, checked.classes is not None
            roles = {"target": target, "environment": environment, **extras}
            read.append(describe(file, data, roles, schema))

        # A fault in the second table is reported before any time is spent on the fit.
        if predict:
            reading |= {"sheet": predict_sheet}
            query = shared.Query.open(predict, schema, reading, environment, extras, screen)
            read.append(describe(query.file, query.X, shared.sizes(extras), schema, new=True))
            outputs["--out"] = out or unused(options.OUT, "--out")
            check_outputs(outputs, [], _KINDS)
        if not saved:
            kind: Any = bt.InvariantClassifier if classes else bt.InvariantRegressor
            estimator = kind(**{"random_state": 0, **settings})
            estimator.fit(data, target, environment=environment, **extras)
        shared.deliver(
            estimator,
            outputs,
            prob,
            keep_data,
            read,
            lambda path: query.beside(
                shared.interval_table(estimator.predict_interval(query.X, prob)), path
            ),
        )
