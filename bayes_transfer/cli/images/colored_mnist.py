"""``bayes-transfer colored-mnist``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def colored_mnist(
    mnist: Annotated[
        Path,
        typer.Argument(
            help="An .npz file with MNIST's `images` and `labels`, or Keras's mnist.npz."
        ),
    ],
    seeds: Annotated[int, typer.Option(help="The number of runs.")] = 5,
    method: Annotated[
        list[str] | None,
        typer.Option(help="irm, vrex or group_dro; may be repeated.", show_default="irm"),
    ] = None,
) -> None:
    """Train with and without invariance on digits whose colour misleads; print the accuracies."""
    from bayes_transfer.data import validation
    from bayes_transfer.irm import colored_table
    from bayes_transfer.runtime.progress import progress

    methods = [validation.one_of("--method", m, colored_table.NAMES) for m in method or ["irm"]]
    seeds, data = validation.positive_integer("--seeds", seeds), colored_table.read_mnist(mnist)
    bar = progress(range(seeds), "Running", "seed", True)
    runs = [colored_table.one_seed(*data, methods, seed) for seed in bar]
    typer.echo(colored_table.summarise(runs).to_string())
    typer.echo(
        f"\nAccuracy in per cent over {seeds} seed(s); training is on held-out rows. A model "
        "that was selected on the test environment has seen it: its figure is no test."
    )
