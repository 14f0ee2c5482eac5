"""Which labelled examples are not independent: near-copies, and the user's bursts or occasions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayes_transfer.backbones import zoo

MAX_FOLDS = 10  # As is usual in cross-validation.
# Two embeddings of one class are near-copies if their squared distance is below this share of the
# mean to the nearest other class. Saving a photo again, resizing it or trimming it moves it less.
_NEAR = 0.1


@dataclass(frozen=True)
class Groups:
    """The weight and the cross-validation fold of each example.

    Attributes
    ----------
    weight : one over the number of its class's examples in its group, so that they count as one
    fold : the fold in which it is held out with its group, or -1 if its class has no other group
    first : whether it is the one that represents its class's examples in its group
    """

    weight: np.ndarray
    fold: np.ndarray
    first: np.ndarray

    @classmethod
    def find(
        cls,
        rows: np.ndarray,
        labels: np.ndarray,
        directional: bool,
        named: np.ndarray | None = None,
    ) -> Self:
        """Join the near-copies among ``rows``, and those with one non-zero number in ``named``.

        A fold takes evenly from every class. It follows from the rows' content, not their order.
        """
        tolerance = copy_distance(rows, labels) * (1 if directional else 1e-9)
        links = [np.zeros((2, 0), int)]
        for label in np.unique(labels):
            own = np.flatnonzero(labels == label)
            near = squared_distances(rows[own]) <= tolerance[label]
            links.append(own[np.array(np.nonzero(near))])
        if named is not None and (given := np.flatnonzero(named)).size:
            _, leader, position = np.unique(named[given], return_index=True, return_inverse=True)
            links.append(np.array([given, given[leader[position]]]))
        pairs = np.concatenate(links, axis=1)
        graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(rows),) * 2)
        group = connected_components(graph, directed=False)[1]

        order = np.argsort(fold_order(rows), kind="stable")
        cell = group * (labels.max() + 1) + labels
        _, leaders, cell, sizes = np.unique(cell[order], True, True, True)
        weight, first = np.empty(len(rows)), np.zeros(len(rows), bool)
        weight[order], first[order[leaders]] = 1 / sizes[cell], True
        return cls(weight, _folds(group, labels, order[first[order]]), first)

    @classmethod
    def independent(cls, labels: np.ndarray, shots: int) -> Self:
        """What `find` gives for equal classes without copies, each sorted by its `fold_order`."""
        fold = np.arange(len(labels)) % shots % MAX_FOLDS - (shots == 1)
        return cls(np.ones(len(labels)), fold, np.ones(len(labels), bool))

    @property
    def held_out(self) -> np.ndarray:
        """Each row's weight if it is held out, and otherwise zero."""
        return self.weight * (self.fold >= 0)

    def shots(self, labels: np.ndarray, classes: int = 0) -> np.ndarray:
        """The number of independent examples of each class, of at least so many ``classes``."""
        return np.bincount(labels[self.first], minlength=classes).astype(float)

    def discount(self, labels: np.ndarray) -> np.ndarray:
        """(row, 1): the factor that puts a held-out row's scores on the scale of the whole fit's.

        A mean of n examples suits a temperature in proportion to ``(n / (n + 1)) ** growth``, and a
        held-out row meets means of one example fewer.
        """
        folds = np.clip(self.shots(labels)[labels], 2, MAX_FOLDS)
        growth = zoo.constants()["temperature"]["growth"]
        return np.where(self.fold >= 0, 1 - 1 / folds**2, 1)[:, None] ** growth

    def splits(self) -> list[np.ndarray]:
        """For each fold, which rows it holds out."""
        return [self.fold == k for k in np.unique(self.fold) if k >= 0]


def fold_order(rows: np.ndarray) -> np.ndarray:
    """The key by which a class's rows are dealt out to the folds."""
    return np.abs(rows).sum(axis=-1)


def squared_distances(rows: np.ndarray) -> np.ndarray:
    """The squared distances between all pairs of rows, which may have leading axes of tasks."""
    rows = rows - rows[..., :1, :]
    lengths = np.vecdot(rows, rows)
    return lengths[..., None] + lengths[..., None, :] - 2 * rows @ rows.mT


def copy_distance(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the squared distance up to which two of its embeddings are near-copies."""
    counts = np.bincount(labels)
    averaging = (labels == np.arange(len(counts))[:, None]) / counts[:, None]
    means = averaging @ rows
    within = np.square(rows - means[..., labels, :]).sum(axis=-1) @ averaging.T
    between = squared_distances(means) + within[..., None] + within[..., None, :]
    own = np.eye(len(counts), dtype=bool) & (len(counts) > 1)
    return _NEAR * np.where(own, np.inf, between).min(axis=-1)


def _folds(group: np.ndarray, labels: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Assign each class's groups to the folds in turn, and likewise those that span classes."""
    spanning = np.bincount(group[leaders]) > 1
    of_group, dealt = np.full(len(spanning), -1), np.zeros(labels.max() + 2, int)
    for row in leaders:
        if of_group[group[row]] < 0:
            dealer = -1 if spanning[group[row]] else labels[row]
            of_group[group[row]], dealt[dealer] = dealt[dealer] % MAX_FOLDS, dealt[dealer] + 1
    fold = of_group[group]
    folds_of_class = np.bincount(np.unique(np.c_[labels, fold], axis=0)[:, 0])
    return np.where(folds_of_class[labels] > 1, fold, -1)
