"""``bayes-transfer direction``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import options
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import given
from bayes_transfer.cli.outputs import check_outputs, save_plot
from bayes_transfer.cli.tables import shared
from bayes_transfer.cli.tables.columns import describe
from bayes_transfer.runtime.files import printable


def direction(
    file: Annotated[Path, typer.Argument(help="A CSV, Excel or Parquet table, or an image.")],
    others: Annotated[
        list[str],
        typer.Argument(metavar="X Y | IMAGE", help="Two columns of the table, or a second image."),
    ],
    method: Annotated[str, typer.Option(help="bayes, anm, rcc or ncc.")] = "bayes",
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the scatter plot: .png, .svg or .pdf.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    decimal: shared.DecimalMark = None,
    day_first: shared.DayFirst = None,
    clock: shared.Clock = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
) -> None:
    """Say which of two columns, or of two images, is the cause of the other."""
    with plain_messages():
        from bayes_transfer.data.images.decoding import looks_like_image
        from bayes_transfer.data.table_files.reading import TableFile

        images = len(others) == 1 and (not file.is_file() or looks_like_image(file))
        if not images and len(set(others)) != 2:
            raise ValueError(
                "Pass a table and two different columns, as in `direction data.csv altitude "
                "temperature`, or two images."
            )
        check_outputs({"--plot": plot}, [file, Path(others[0])])
        if images:
            pair: list[Any] = [file, Path(others[0])]
        else:
            reading = given(
                decimal=decimal,
                day_first=day_first,
                clock=clock,
                encoding=encoding,
                separator=separator,
            )
            found = TableFile.open(file, others, sheet=sheet, **reading).screened()
            table = found.table(others, measured=others)
            pair = [table[name] for name in dict.fromkeys(others)]
        result = bt.causal.direction(
            pair[0],
            pair[1],
            method=method,
            proxy=bt.causal.Patches() if images else None,
            random_state=seed,
        )
        typer.echo(printable(result))
        if not images:
            typer.echo(printable(describe(found, table, {})))
        if plot:
            from bayes_transfer.diagnostics.figures import new_figure

            figure = new_figure(5, 4, shown=False)
            result.plot(figure.subplots())
            save_plot(figure, plot)
