"""The plot that shows whether a representation is invariant."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_transfer.data.validation import positive_integer, read_groups, read_numbers
from bayes_transfer.diagnostics.figures import new_axes, short_label
from bayes_transfer.runtime.types import ColumnLike

_LEAST_ROWS = 5


def plot_label_given_representation(
    representation: ColumnLike,
    y: ColumnLike,
    environment: ColumnLike,
    *,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """The mean label in bins of a representation, with one curve for each environment.

    The curves coincide if the representation is invariant. Use rows that were not trained on.

    Parameters
    ----------
    representation
        One number per row, such as a regressor's prediction or a classifier's probability.
    y
        A numeric target, or for a class whether each row belongs to it.
    environment
        One label per row.
    bins
        They are shared by all environments, and hold equal numbers of rows in all. A point needs
        five rows, and its bar reaches two standard errors each way.
    """
    values, labels = read_numbers("representation", representation), read_numbers("y", y)
    if values.shape[1] != 1 or labels.shape != values.shape:
        raise ValueError(
            f"representation and y must each hold one number per row; got shapes {values.shape} "
            f"and {labels.shape}. For a classifier, pass one column of predict_proba."
        )
    codes, names = read_groups("environment", environment, len(values))
    edges = np.quantile(values, np.linspace(0, 1, positive_integer("bins", bins) + 1)[1:-1])
    rows = pd.DataFrame({"value": values[:, 0], "label": labels[:, 0]})
    cells = rows.groupby([codes, np.searchsorted(edges, values[:, 0])])
    points = cells.mean().assign(error=2 * cells["label"].sem())[cells.size() >= _LEAST_ROWS]
    if points.empty:
        raise ValueError(f"No bin has {_LEAST_ROWS} rows of one environment. Use fewer bins.")
    ax = ax or new_axes(5, 4)
    for code, curve in points.groupby(level=0):
        name = f"environment {short_label(names[code])}"
        ax.errorbar(curve["value"], curve["label"], curve["error"], marker="o", label=name)
    ax.set(xlabel="Representation", ylabel="Mean label given the representation")
    ax.legend(frameon=False, fontsize=8)
    return ax
