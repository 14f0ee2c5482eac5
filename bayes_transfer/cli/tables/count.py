"""``bayes-transfer count``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bayes_transfer as bt
from bayes_transfer.cli.counting import Counting, read_sheet, row_names
from bayes_transfer.cli.outputs import check_outputs
from bayes_transfer.cli.tables.options import Reading, split_names
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd


def count(
    table: Annotated[
        Path, typer.Argument(help="A CSV, Excel or Parquet table with a row for each prediction.")
    ],
    prediction: Annotated[
        str | None, typer.Option(help="The column of predicted labels.", show_default="prediction")
    ] = None,
    probabilities: Annotated[
        str,
        typer.Option(help="Without --prediction, use any columns named by this and a class."),
    ] = "probability_",
    key: Annotated[
        str | None,
        typer.Option(
            "--id", help="The column that names the rows.", show_default="image, or their numbers"
        ),
    ] = None,
    checked: Annotated[
        str | None, typer.Option(help="A column of true labels, in place of --audit.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="Count in each group of this column.")] = None,
    covariates: Annotated[
        str | None, typer.Option(help="Columns whose effects to estimate, separated by commas.")
    ] = None,
    categorical: Annotated[
        str | None, typer.Option(help="Those of them whose numbers are codes.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write which predictions can go unchecked.")
    ] = None,
    effects: Annotated[Path | None, typer.Option(help="Also write the table of effects.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    prob: Annotated[float, typer.Option(help="The probability of intervals.")] = 0.9,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    *,
    counting: Counting,
    reading: Reading,
) -> None:
    """Count the true classes behind any classifier's predictions, with credible intervals."""
    from bayes_transfer.data.table_files.reading import TableFile
    from bayes_transfer.data.table_files.writing import write_table
    from bayes_transfer.data.validation import probability

    probability("--prob", prob)
    precision = counting.checked_precision(bool(out), bool(counting.audit or checked))
    outputs = {"--out": out, "--effects": effects, "--report": report} | counting.outputs
    check_outputs(outputs, [table, counting.audit], out=formats.ACCEPTED)
    factors = split_names(categorical) + ([by] if by else [])
    given = list(dict.fromkeys(split_names(covariates) + factors))
    if checked and counting.audit:
        raise ValueError("--checked and --audit both give the true labels. Pass one of them.")
    if effects and not given:
        raise ValueError("--effects has nothing to write. Name columns with --covariates or --by.")

    file = TableFile.open(
        table, [*filter(None, [prediction, key, checked]), *given], **vars(reading)
    )
    scored = [name for name in file.names if name.startswith(probabilities) and not prediction]
    if len(scored) < 2 and (prediction := prediction or "prediction") not in file.names:
        raise ValueError(
            f"{table} has the columns {file.names[:40]}. Name that of the predicted labels with "
            "--prediction, or the start of the probabilities' names with --probabilities."
        )
    key = key or ("image" if "image" in file.names else None)
    text = [*filter(None, [prediction, key, checked])]
    rows = file.table([*text, *given, *scored * (not prediction)], text=text, categorical=factors)
    rows.index = row_names(rows[key], table) if key else _row_numbers(file.cells, rows)
    if prediction:
        predictions = rows[prediction]
    else:
        predictions = rows[scored].rename(columns=lambda name: name.removeprefix(probabilities))
    audit = rows[checked] if checked else None
    if counting.audit:
        audit = read_sheet(counting.audit, key or "row", reading.encoding)["label"].to_dict()

    labels = bt.PredictedLabels(random_state=seed).fit(predictions, audit, rows[given])
    counting.show(labels, by, prob)
    if given and (covariates or effects):
        found = labels.effects(prob)
        typer.echo(f"\nDifferences in each class's share:\n{printable(found.round(3).to_string())}")
        if effects:
            write_table(found.reset_index(), effects)
    if out or counting.precision is not None:
        accepted = labels.accept(precision, closed_set=counting.closed_set).to_series()
        typer.echo(f"{accepted.sum()} can go unchecked at a precision of {precision:g}.")
        if out:
            guess = labels.classes_[labels._state.batch.predictions.guess]
            result = accepted.to_frame().assign(prediction=guess)[["prediction", "accepted"]]
            write_table(result.rename_axis(key or "row").reset_index(), out)
    counting.write_sheet(labels, by, lambda sheet: sheet.rename_axis(key or "row").reset_index())
    if report:
        labels.report(report, prob, by, precision=precision, closed_set=counting.closed_set)
        typer.echo(f"Wrote the report to {printable(report)}")


def _row_numbers(cells: pd.DataFrame, rows: pd.DataFrame) -> pd.Index:
    """They count from 1 below the header, and are text like any other name."""
    import pandas as pd

    return pd.Index(cells.index.get_indexer(rows.index) + 1).astype(str)
