"""``bayes-transfer evaluate``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli.images import photos
from bayes_transfer.cli.options import BACKBONE_HELP, read_prior
from bayes_transfer.cli.outputs import check_outputs, save_plot
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_METHOD_HELP = (
    "hierarchical, hierarchical+unlabelled, isotropic, logistic-unregularised, logistic-variance, "
    "logistic-cv, nearest-neighbour, prototypes, simpleshot, or the .nc file of a saved prior. "
    "Repeat it for several; the others are compared with the first."
)


def evaluate(
    labelled: Annotated[Path, typer.Argument(help="A folder with one subfolder per class.")],
    method: Annotated[
        list[str] | None,
        typer.Option(help=_METHOD_HELP, show_default="hierarchical and four baselines"),
    ] = None,
    ways: Annotated[int, typer.Option(help="Classes in an episode.")] = 5,
    shots: Annotated[
        list[int] | None,
        typer.Option(help="Labelled images per class; repeat it for several.", show_default="1, 5"),
    ] = None,
    queries: Annotated[int, typer.Option(help="Scored images per class.")] = 15,
    episodes: Annotated[int, typer.Option(help="The number of episodes.")] = 600,
    backbone: Annotated[str, typer.Option(help=BACKBONE_HELP)] = "auto",
    inference: Annotated[str, typer.Option(help="map, laplace or nuts.")] = "map",
    prob: Annotated[float, typer.Option(help="The probability of the credible sets.")] = 0.9,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    out: Annotated[Path | None, typer.Option(help="Also write all figures to a table.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw them, in a .png, .svg or .pdf file.")
    ] = None,
    *,
    reading: photos.Reading,
) -> None:
    """Score few-shot methods on random episodes of your labelled images."""
    inputs = [labelled, reading.labels, backbone, *(method or [])]
    check_outputs({"--out": out, "--plot": plot}, inputs, out=formats.EVALUATION)
    chosen: dict[str, Any] = {"shots": shots} if shots else {}
    if method:
        chosen["methods"] = {name: read_prior(name) for name in method}
    results = bt.fewshot.evaluate(
        reading.labelled(labelled),
        backbone=backbone,
        ways=ways,
        queries=queries,
        episodes=episodes,
        inference=inference,
        prob=prob,
        random_state=seed,
        **chosen,
    )
    _print(results)
    if out:
        from bayes_transfer.data.table_files.writing import write_table

        write_table(_table(results), out)
        typer.echo(f"Wrote the figures to {printable(out)}")
    if plot:
        from matplotlib.figure import Figure

        save_plot(bt.fewshot.plot_evaluation(results, Figure()), plot)


def _table(results: xr.Dataset) -> pd.DataFrame:
    """A row per number of shots, method and measure, with the difference from the first method."""
    order = ["shots", "classifier", "measure", "estimate"]
    measures = results[results["measure"].values.tolist()].to_dataarray("measure")
    paired = results["difference"].isel(versus=0, drop=True)
    own, difference = (
        values.transpose(*order).to_series().unstack(sort=False) for values in (measures, paired)
    )
    table = own.join(difference.add_prefix("difference_"))
    return table.assign(versus=results["versus"].values[0]).reset_index().round(6)


def _print(results: xr.Dataset) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(values: xr.DataArray, form: str, scale: int = 1) -> str:
        mean, lower, upper = scale * values.to_numpy()
        spread = (upper - lower) / 2
        return "n/a" if values.isnull().any() else f"{mean:{form}} ±{spread:{form[-3:]}}"

    attrs = results.attrs
    headers = ("Accuracy, %", "vs first", "NLL", "Brier", "ECE", "Coverage, %")
    for shots in results["shots"].values:
        title = f"{attrs['ways']}-way {shots}-shot, {attrs['episodes']} episodes, 95% intervals"
        table = Table("Method", *headers, title=title, box=box.SIMPLE_HEAD, pad_edge=False)
        for i, method in enumerate(results["classifier"].values):
            own = results.sel(classifier=method, shots=shots)
            paired = own["difference"].sel(measure="accuracy").isel(versus=0)
            table.add_row(
                Text(printable(method)),
                cell(own["accuracy"], ".1f", 100),
                cell(paired, "+.1f", 100) if i else "",
                *(cell(own[name], ".3f") for name in ("nll", "brier", "ece")),
                cell(own["coverage"], ".1f", 100),
            )
        Console(width=max(Console().width, 120)).print(table)
