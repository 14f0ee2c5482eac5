"""Gene-deletion panels: simulated, or read from a copy of the data of Kemmeren et al. (2014)."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from bayes_transfer.data.validation import positive_integer, random_generator, within
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.types import Seed

_PARENTS = 2
_DEPTH = 5.0
_STRESS = 3.0
_LAYOUT = ("obser/data", "inter/data", "ids/genes", "ids/mutants")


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
    """Read the yeast deletion data from an HDF5 file with these four datasets.

    ``obser/data`` (wild-type samples x genes) and ``inter/data`` (mutants x genes) hold the log
    expression ratios; both may be transposed, as R writes them. ``ids/genes`` names the genes, and
    ``ids/mutants`` the gene that each mutant lacks.
    """
    if not Path(path).expanduser().is_file():
        raise ValueError(f"There is no file {path}. Give the path of your copy of the data.")
    try:
        with h5py.File(Path(path).expanduser(), "r") as file:
            if missing := [
                name for name in _LAYOUT if not isinstance(file.get(name), h5py.Dataset)
            ]:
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
