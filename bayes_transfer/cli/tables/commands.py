"""``bayes-transfer invariant``, ``multitask`` and ``direction``."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bayes_transfer as bt
from bayes_transfer.cli.outputs import check_outputs, save_plot
from bayes_transfer.cli.tables.options import Options, Reading, names_option, split_names
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    from bayes_transfer.cli.tables.job import Query


def invariant(
    table: Annotated[
        Path, typer.Argument(help="A CSV, Excel or Parquet table, or a fit written by --save.")
    ],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    environment: Annotated[
        str | None, typer.Option(help="The column that says where each row comes from.")
    ] = None,
    predict: Annotated[
        Path | None, typer.Option(help="A second table, from a new environment, to predict.")
    ] = None,
    *,
    options: Options,
    reading: Reading,
) -> None:
    """Find the predictors that hold in every environment, and predict at a new one."""
    from bayes_transfer.cli.tables.job import Job

    if options.out and not predict:
        raise ValueError("--out has nothing to write. Name the table to predict with --predict.")
    job = Job("environment", environment, options, reading)
    job.read(table, target, predict)
    if predict:
        job.read_query(predict)
    job.finish()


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
    invariant: Annotated[
        str | None, names_option("The invariant set; by default it is inferred.")
    ] = None,
    *,
    options: Options,
    reading: Reading,
) -> None:
    """Predict in a task with few labelled rows, by borrowing from others. Cells may be empty."""
    from bayes_transfer.cli.tables.job import Job

    if in_task is not None and not predict:
        raise ValueError("--in-task is for the rows of a second table. Name it with --predict.")
    job = Job("task", task, options, reading)
    own = {} if invariant is None else {"invariant": split_names(invariant)}
    job.read(table, target, predict, **own)
    if job.adapted and in_task is not None:
        raise ValueError("An adapted fit predicts at its own site. Leave out --in-task.")
    if predict:
        job.read_query(predict, task=None if in_task else job.site)
    if job.query and job.adapted:
        job.finish()
    elif job.query:
        if job.site == "task" and in_task is None:  # The output has such a column of its own.
            job.query.used.append("task")
        job.finish(task=_tasks(job.query, job.site, in_task, job.sites))
    elif options.out:
        raise ValueError(
            f"--out has nothing to write: {options.adapt or table} has no rows without a target. "
            "Name a table to predict with --predict."
        )
    else:
        job.finish()


def _tasks(query: Query, column: str | None, name: str | None, known: list[str]) -> list[str]:
    """The task of each row to predict, spelt as in the fit: ``name``, or else from ``column``."""
    import numpy as np

    from bayes_transfer.data.tables.new_rows import NewRows

    file, new = query.file, query.X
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
    *,
    reading: Reading,
) -> None:
    """Say which of two columns, or of two images, is the cause of the other."""
    from bayes_transfer.cli.tables.columns import describe
    from bayes_transfer.data.images.decoding import looks_like_image
    from bayes_transfer.data.table_files.reading import TableFile

    images = len(others) == 1 and (not file.is_file() or looks_like_image(file))
    if not images and len(set(others)) != 2:
        raise ValueError(
            "Pass a table and two different columns, as in `direction data.csv altitude "
            "temperature`, or two images."
        )
    check_outputs({"--plot": plot}, [file, Path(others[0])])
    judge = partial(bt.causal.direction, method=method, random_state=seed)
    if images:
        result = judge(file, Path(others[0]), proxy=bt.causal.Patches())
        typer.echo(printable(result))
    else:
        found = TableFile.open(file, others, **vars(reading)).screened()
        table = found.table(others, measured=others)
        result = judge(*(table[name] for name in dict.fromkeys(others)))
        typer.echo(printable(f"{result}\n{describe(found, table, {})}"))
    if plot:
        from bayes_transfer.diagnostics.figures import new_axes

        save_plot(result.plot(new_axes(5, 4, shown=False)).figure, plot)
