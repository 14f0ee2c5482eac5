"""The slides' table of Colored MNIST, with each figure labelled by how its model was chosen."""

from __future__ import annotations

import zipfile
import zlib

import numpy as np
import pandas as pd

from bayes_transfer.irm.datasets import colored_mnist
from bayes_transfer.irm.networks.estimators import IRMClassifier
from bayes_transfer.irm.networks.selection import RULES
from bayes_transfer.runtime.files import PathLike

NAMES = {"irm": "IRM", "vrex": "V-REx", "group_dro": "group DRO"}
_CHOICES = {
    "training environments (default)": RULES["invariance"][0],
    "training environments' loss": RULES["loss"][0],
    "TEST environment": RULES["validation"][0],
}


def read_mnist(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """The images and digits in an ``.npz`` file."""
    advice = "Pass an .npz file with `images` and `labels`, or Keras's mnist.npz."
    try:
        with np.load(path) as arrays:
            for images, labels in (("images", "labels"), ("x_train", "y_train")):
                if images in arrays and labels in arrays:
                    return arrays[images], arrays[labels]
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path}. {advice}") from error
    raise ValueError(f"{path} holds no digits. {advice}")


def one_seed(images: np.ndarray, digits: np.ndarray, methods: list[str], seed: int) -> pd.DataFrame:
    """Accuracies by model and by what it was selected on."""
    task, rows = colored_mnist(images, digits, random_state=seed), {}

    def candidates(method: str, X: np.ndarray, X_test: np.ndarray) -> pd.DataFrame:
        # The test set only adds columns, so one fit serves every rule of selection.
        model = IRMClassifier(method, image_size=X.shape[1], random_state=seed)
        model.fit(X, task.y, task.environment, validation=(X_test, task.y_test))
        return model.candidates_

    def scores(table: pd.DataFrame, strength: float) -> list[float]:
        return table.loc[strength, ["accuracy", "validation_accuracy"]].tolist()

    for method in methods:
        table = candidates(method, task.X, task.X_test)
        rows["ERM", "nothing"] = scores(table, 0)
        for choice, column in _CHOICES.items():
            rows[NAMES[method], choice] = scores(table, table[column].idxmin())
    rows["greyscale oracle", "nothing"] = scores(
        candidates("erm", task.X_oracle, task.X_test_oracle), 0
    )
    result = pd.DataFrame(rows, ["training", "test"]).T
    return result.rename_axis(["model", "selected on"])


def summarise(runs: list[pd.DataFrame]) -> pd.DataFrame:
    """The mean and standard deviation over seeds, as text in per cent."""
    grouped = (100 * pd.concat(runs)).groupby(level=[0, 1], sort=False)
    means = grouped.mean().map("{:.1f}".format)
    return means if len(runs) == 1 else means + grouped.std().map(" +- {:.1f}".format)
