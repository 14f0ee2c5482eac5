"""The gene-deletion study (thesis, 3.2.8): predict what a deletion does, without seeing it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import BaseEstimator, clone

from bayes_transfer.data.validation import positive_integer, random_generator, read_features, within
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning, Predictor, fit_line
from bayes_transfer.invariance.classical.scoring import lasso_screen
from bayes_transfer.invariance.classical.search import SubsetSearch
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PARENTS = 2
_DEPTH = 5.0
_STRESS = 3.0
_LAYOUT = ("obser/data", "inter/data", "ids/genes", "ids/mutants")
# The thesis's rule: a deletion is causal if it takes the target into a tail of this probability.
_TAIL = 0.01
_FACTS = ["target", "deleted", "causal", "correlation", "correlation_pvalue", "kept", "accepted"]
_METHODS = ["invariant", "pooled", "mean", "oracle"]


@dataclass(frozen=True, repr=False)
class KnockoutPanel:
    """``expression`` (sample x gene) and each sample's ``deleted`` gene, missing in the wild type.

    ``causes`` gives each gene's direct and indirect causes, where they are known.
    """

    expression: pd.DataFrame
    deleted: pd.Series
    causes: dict[str, set[str]] | None = None

    def __repr__(self) -> str:
        return (
            f"KnockoutPanel({self.expression.shape[1]} genes, {self.deleted.isna().sum()} "
            f"wild-type samples, {self.deleted.notna().sum()} deletions)"
        )


def simulate_knockouts(
    n_genes: int = 200,
    n_wild_type: int = 160,
    n_deletions: int = 150,
    *,
    stressed: float = 0.0,
    random_state: Seed = None,
) -> KnockoutPanel:
    """A random linear gene network, sampled in the wild type and once per deleted gene.

    Each gene is a weighted sum of up to two earlier genes plus Gaussian noise, and has variance 1
    in the wild type, of which its parents explain 50% to 90%. A deletion sets its gene to -5.
    A share ``stressed`` of the genes responds to any deletion with three times its usual noise.
    """
    n_genes = positive_integer("n_genes", n_genes, least=2)
    n_wild_type = positive_integer("n_wild_type", n_wild_type)
    if positive_integer("n_deletions", n_deletions) > n_genes:
        raise ValueError(f"n_deletions can be at most n_genes, {n_genes}; got {n_deletions}.")
    stressed = within("stressed", stressed, 0, 1)
    rng = random_generator(random_state)
    deleted = np.r_[np.full(n_wild_type, -1), rng.choice(n_genes, n_deletions, replace=False)]
    values = rng.normal(size=(n_genes, len(deleted)))
    values[rng.random(n_genes) < stressed, n_wild_type:] *= _STRESS
    # Row j: gene j as a combination of all genes' noises, in the wild type.
    loadings = np.eye(n_genes)
    ancestors: list[set[int]] = []
    for gene in range(n_genes):
        parents = rng.choice(gene, rng.integers(min(gene, _PARENTS) + 1), replace=False)
        ancestors.append(set(parents).union(*(ancestors[parent] for parent in parents)))
        if parents.size:
            explained = rng.uniform(0.5, 0.9)
            weights = rng.choice([-1, 1], parents.size) * rng.uniform(0.5, 1, parents.size)
            weights *= explained**0.5 / np.linalg.norm(weights @ loadings[parents])
            for table in (loadings, values):
                table[gene] = weights @ table[parents] + (1 - explained) ** 0.5 * table[gene]
        values[gene, deleted == gene] = -_DEPTH
    names = [f"gene_{gene + 1}" for gene in range(n_genes)]
    return KnockoutPanel(
        pd.DataFrame(values.T, columns=names),
        pd.Series([None if gene < 0 else names[gene] for gene in deleted], name="deleted"),
        {
            name: {names[gene] for gene in found}
            for name, found in zip(names, ancestors, strict=True)
        },
    )


def read_kemmeren(path: PathLike) -> KnockoutPanel:
    """Read the yeast data of Kemmeren et al. (2014) from an HDF5 file with these four datasets.

    ``obser/data`` (wild-type samples x genes) and ``inter/data`` (mutants x genes) hold the log
    expression ratios; both may be transposed, as R writes them. ``ids/genes`` names the genes, and
    ``ids/mutants`` the gene that each mutant lacks.
    """
    if not Path(path).expanduser().is_file():
        raise ValueError(f"There is no file {path}. Give the path of your copy of the data.")
    try:
        with h5py.File(Path(path).expanduser(), "r") as file:
            missing = [name for name in _LAYOUT if not isinstance(file.get(name), h5py.Dataset)]
            if missing:
                raise ValueError(f"{path} lacks {missing}. It needs the datasets {_LAYOUT}.")
            wild, mutant = (file[name].astype(float)[()] for name in _LAYOUT[:2])
            genes, mutants = (file[name].asstr("utf-8")[()].ravel() for name in _LAYOUT[2:])
    except (OSError, TypeError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. It must be a whole HDF5 file with numbers in "
            f"{_LAYOUT[:2]} and text in {_LAYOUT[2:]}."
        ) from error
    if wild.shape[1:] != genes.shape or mutant.shape != (len(mutants), len(genes)):
        wild, mutant = wild.T, mutant.T
    if wild.shape[1:] != genes.shape or mutant.shape != (len(mutants), len(genes)):
        raise ValueError(
            f"{path} names {len(genes)} genes and {len(mutants)} mutants, but its tables have the "
            f"shapes {wild.T.shape} and {mutant.T.shape}. Give one name per gene and per mutant."
        )
    return KnockoutPanel(
        pd.DataFrame(np.concatenate([wild, mutant]), columns=genes),
        pd.Series([None] * len(wild) + list(mutants), name="deleted"),
    )


def evaluate_deletions(
    expression: pd.DataFrame,
    deleted: ColumnLike,
    *,
    targets: Collection[Hashable] | None = None,
    causes: Mapping[Hashable, Collection[Hashable]] | None = None,
    screen: int = 10,
    test: str = "robust",
    others: Mapping[str, BaseEstimator] | None = None,
    random_state: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Squared errors of invariant and pooled regression on deletions that they were not shown.

    For each target gene, the Lasso picks ``screen`` predictors. For each of those that was deleted
    somewhere, its deletion's rows are put aside, every method is fitted on the rest, and scored on
    them. The two environments are the wild type and all deletions. Rows in which the target itself
    was deleted are not used.

    Parameters
    ----------
    expression
        One row per sample, one column per gene.
    deleted
        Per row, the gene that was deleted or otherwise acted on; None or NaN for the wild type.
    targets
        The genes to predict; by default all.
    causes
        Each gene's direct and indirect causes, if known. Without them, a gene counts as a cause if
        its deletion takes the target into the top or bottom 1% of the other rows. That rule looks
        at the outcome, so it favours the oracle.
    screen, test
        As in `SubsetSearch`.
    others
        More estimators by name, fitted on the same predictors with ``environment=``.

    Returns
    -------
    One row per target and deleted predictor: whether it is ``causal``; its ``correlation`` with the
    target and ``correlation_pvalue``; whether the search ``kept`` it and ``accepted`` any set; and
    the mean squared error of ``invariant``, ``pooled``, ``mean``, ``oracle`` (pooled, without the
    deleted gene unless it is causal) and the ``others``.
    """
    chosen = list([] if targets is None else [targets] if isinstance(targets, str) else targets)
    named = [*chosen, *(causes or ()), *(g for found in (causes or {}).values() for g in found)]
    _check_genes(expression, named)
    values, genes = read_features(expression).values.astype(float), expression.columns
    places, perturbed = _read_deleted(deleted, genes, len(values))
    screen, others = positive_integer("screen", screen), dict(others or {})
    if taken := [name for name in others if name in _FACTS + _METHODS]:
        raise ValueError(f"The result already has the columns {taken}. Rename them in others.")
    seed = int(random_generator(random_state).integers(2**31))
    search = SubsetSearch(test=test, random_state=seed)

    def problems(target: int) -> Iterator[dict[str, object]]:
        """For each deleted predictor, fit every method without its rows and score it there."""
        rows, rest = places != target, np.delete(np.arange(len(genes)), target)
        y, environment = values[rows, target], perturbed[rows]
        predictors = rest[lasso_screen(values[np.ix_(rows, rest)], y, screen)]
        X = values[np.ix_(rows, predictors)]
        for column, gene in enumerate(predictors):
            held = places[rows] == gene
            if not held.any() or not environment[~held].any():
                continue
            if causes is None:
                low, high = np.quantile(y[~held], [_TAIL, 1 - _TAIL])
                causal = not low <= y[held].mean() <= high
            else:
                causal = genes[gene] in causes.get(genes[target], ())

            training, columns = (X[~held], y[~held]), np.arange(len(predictors))
            with warnings.catch_warnings():
                # The result says where no set was accepted, and where a correlation is undefined.
                warnings.simplefilter("ignore", NoInvariantSetWarning)
                warnings.simplefilter("ignore", stats.ConstantInputWarning)
                search.fit(*training, environment=environment[~held])
                correlation = stats.pearsonr(X[~held, column], y[~held])
            fitted: dict[str, Predictor] = {
                "invariant": search,
                "pooled": fit_line(*training),
                "mean": fit_line(*training, columns[:0]),
                "oracle": fit_line(*training, columns if causal else np.delete(columns, column)),
            }
            for name, other in others.items():
                fitted[name] = clone(other).fit(*training, environment=environment[~held])
            yield {
                "target": genes[target],
                "deleted": genes[gene],
                "causal": causal,
                "correlation": correlation.statistic,
                "correlation_pvalue": correlation.pvalue,
                "kept": column in search.subset_,
                "accepted": search.accepted_,
            } | {name: np.mean((y[held] - f.predict(X[held])) ** 2) for name, f in fitted.items()}

    positions = progress(
        genes.get_indexer(genes if targets is None else chosen), "Evaluating", "gene", progressbar
    )
    records = [record for target in positions for record in problems(target)]
    return pd.DataFrame(records, columns=[*_FACTS, *_METHODS, *others])


def _check_genes(expression: pd.DataFrame, named: list[Hashable]) -> None:
    """Refuse anything but a table with a column for each of the ``named`` genes."""
    if not isinstance(expression, pd.DataFrame):
        raise TypeError("expression must be a DataFrame with one named column per gene.")
    if unknown := [name for name in dict.fromkeys(named) if name not in expression.columns]:
        raise ValueError(f"{unknown[:10]} are not columns of expression. Check the spelling.")


def _read_deleted(
    deleted: ColumnLike, genes: pd.Index, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Per row: the deleted gene's column or -1, and whether anything was deleted."""
    labels = np.asarray(deleted, dtype=object)
    if labels.shape != (n_rows,):
        raise ValueError(
            f"deleted must hold one entry for each of the {n_rows} rows; got shape {labels.shape}."
        )
    perturbed, places = ~pd.isna(labels), genes.get_indexer(labels)
    if perturbed.all():
        raise ValueError("deleted shows no wild-type rows. Mark them with None or NaN.")
    if (places < 0).all():
        raise ValueError(
            f"deleted names no column of expression: it holds {labels[perturbed][:5].tolist()}, "
            f"and the columns begin {genes[:5].tolist()}. Use the same gene names in both."
        )
    return places, perturbed


def plot_deletion(
    expression: pd.DataFrame,
    deleted: ColumnLike,
    *,
    gene: Hashable,
    target: Hashable,
    ax: Axes | None = None,
) -> Axes:
    """The ``target`` against one ``gene``, with that gene's deletion set apart.

    The line is fitted to the wild type and the other deletions. If the gene causes the target, its
    deletion tends to lie near the line; otherwise the target stays at its usual level.
    ``expression`` and ``deleted`` are as in `evaluate_deletions`, and again the rows in which the
    target itself was deleted are left out.
    """
    from bayes_transfer.diagnostics.figures import new_axes, short_label

    _check_genes(expression, [gene, target])
    if gene == target:
        raise ValueError(f"gene and target are both {gene!r}. Name two different genes.")
    places, perturbed = _read_deleted(deleted, expression.columns, len(expression))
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
    ax.legend(fontsize=8)
    return ax
