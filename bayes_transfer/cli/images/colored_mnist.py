"""``bayes-transfer colored-mnist``: the slides' table, which says how each model was chosen."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bayes_transfer as bt

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_NAMES = {"irm": "IRM", "vrex": "V-REx", "group_dro": "group DRO"}
# What a model was selected on, and the column of ``candidates_`` that this minimises.
_CHOICES = {
    "training environments (default)": "extrapolated_loss",
    "training environments' loss": "loss",
    "TEST environment": "validation_loss",
}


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
    import pandas as pd

    from bayes_transfer.data import validation
    from bayes_transfer.runtime.progress import progress

    methods = [validation.one_of("--method", m, _NAMES) for m in method or ["irm"]]
    seeds, data = validation.positive_integer("--seeds", seeds), _read_mnist(mnist)
    bar = progress(range(seeds), "Running", "seed", True)
    runs = pd.concat(pd.DataFrame(_one_seed(*data, methods, seed)).T for seed in bar)
    runs = runs.set_axis(["training", "test"], axis=1).rename_axis(["model", "selected on"])
    grouped = (100 * runs).groupby(level=[0, 1], sort=False)
    means, spreads = grouped.mean().map("{:.1f}".format), grouped.std().map(" +- {:.1f}".format)
    typer.echo((means if seeds == 1 else means + spreads).to_string())
    typer.echo(
        f"\nAccuracy in per cent over {seeds} seed(s); training is on held-out rows. A model "
        "that was selected on the test environment has seen it: its figure is no test."
    )


def _read_mnist(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The images and digits in an ``.npz`` file."""
    import numpy as np

    advice = "Pass an .npz file with `images` and `labels`, or Keras's mnist.npz."
    try:
        with np.load(path) as arrays:
            for images, labels in (("images", "labels"), ("x_train", "y_train")):
                if images in arrays and labels in arrays:
                    return arrays[images], arrays[labels]
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path}. {advice}") from error
    raise ValueError(f"{path} holds no digits. {advice}")


def _one_seed(
    images: np.ndarray, digits: np.ndarray, methods: list[str], seed: int
) -> dict[tuple[str, str], pd.Series]:
    """The training and test accuracies, by model and by what it was selected on."""
    task, rows = bt.irm.colored_mnist(images, digits, random_state=seed), {}
    shown = ["accuracy", "validation_accuracy"]

    def candidates(method: str, X: np.ndarray, X_test: np.ndarray) -> pd.DataFrame:
        # The test set only adds columns, so one fit serves every rule of selection.
        model = bt.irm.IRMClassifier(method, image_size=X.shape[1], random_state=seed)
        return model.fit(X, task.y, task.environment, validation=(X_test, task.y_test)).candidates_

    for method in methods:
        table = candidates(method, task.X, task.X_test)
        rows["ERM", "nothing"] = table.loc[0, shown]
        for choice, column in _CHOICES.items():
            rows[_NAMES[method], choice] = table.loc[table[column].idxmin(), shown]
    oracle = candidates("erm", task.X_oracle, task.X_test_oracle)
    return rows | {("greyscale oracle", "nothing"): oracle.loc[0, shown]}
