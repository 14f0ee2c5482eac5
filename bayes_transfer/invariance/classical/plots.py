"""The picture that motivates the gene-deletion protocol (thesis, Figure 3.8)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_transfer.data.validation import read_features
from bayes_transfer.invariance.classical.base import fit_line
from bayes_transfer.invariance.classical.deletions import check_genes, read_deleted

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_deletion(
    expression: pd.DataFrame, deleted: Any, *, gene: Any, target: Any, ax: Axes | None = None
) -> Axes:
    """The ``target`` against one ``gene``, with that gene's deletion set apart.

    The line is fitted to the wild type and the other deletions. If the gene causes the target, its
    deletion tends to lie near the line; otherwise the target stays at its usual level.
    ``expression`` and ``deleted`` are as in `evaluate_deletions`, and again the rows in which the
    target itself was deleted are left out.
    """
    from bayes_transfer.diagnostics.figures import new_axes, short_label

    check_genes(expression, [gene, target])
    if gene == target:
        raise ValueError(f"gene and target are both {gene!r}. Name two different genes.")
    places, perturbed = read_deleted(deleted, expression.columns, len(expression))
    held, unused = (places == expression.columns.get_loc(name) for name in (gene, target))
    if not held.any():
        raise ValueError(f"{gene!r} was not deleted in any row. Choose a gene named in deleted.")
    x, y = read_features(expression[[gene, target]]).values.astype(float).T
    ax, others = ax or new_axes(5, 4), perturbed & ~held & ~unused
    ax.scatter(x[others], y[others], s=9, alpha=0.5, color="C3", label="other deletions")
    ax.scatter(x[~perturbed], y[~perturbed], s=9, alpha=0.5, color="C0", label="wild type")
    ax.scatter(x[held], y[held], s=70, marker="D", color="C2", label=f"{short_label(gene)} deleted")
    fitted, ends = others | ~perturbed, np.array([x[~unused].min(), x[~unused].max()])
    line = fit_line(x[fitted, None], y[fitted])
    ax.plot(ends, line.predict(ends[:, None]), color="0.3", label="fit without that deletion")
    ax.set_xlabel(f"Expression of {short_label(gene)}")
    ax.set_ylabel(f"Expression of {short_label(target)}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(fontsize=8)
    return ax
