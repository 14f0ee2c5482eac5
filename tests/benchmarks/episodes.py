"""Episodes of real features, for the benchmarks."""

from dataclasses import dataclass

import numpy as np

import bayes_transfer as bt
from bayes_transfer.backbones import zoo
from models.image_sets import scoring_sets
from tests.benchmarks import blind_sets


@dataclass(frozen=True)
class Features:
    """Where ``later`` marks a second occasion, those rows are new and the others are labelled."""

    name: str
    X: np.ndarray
    labels: np.ndarray
    later: np.ndarray | None = None
    domains: np.ndarray | None = None

    def part(self, name, rows):
        return Features(name, self.X[rows], self.labels[rows], self.later[rows])

    def episode(self, rng, shots, queries=15):
        """Labelled rows and classes, then new ones; ``shots`` and ``queries`` are per class."""
        labelled, new = [], []
        classes = rng.choice(np.unique(self.labels), len(shots), replace=False)
        for label, n, wanted in np.broadcast(classes, shots, queries):
            rows = rng.permutation(np.flatnonzero(self.labels == label))
            later = np.arange(len(rows)) >= n if self.later is None else self.later[rows]
            labelled.append(rows[~later][:n])
            new.append(rows[later][:wanted])

        def stack(groups):
            return self.X[np.concatenate(groups)], np.arange(len(shots)).repeat([*map(len, groups)])

        return *stack(labelled), *stack(new)


def scoring_features(folder, backbone, only=None):
    """Each image set that no prior was fitted on, with the groceries as vegetables and cartons."""
    for data in scoring_sets(folder):
        names = ["vegetables", "cartons"] if data.name == "groceries" else [data.name]
        names += ["groceries"] * (data.name == "groceries" and "groceries" in (only or ""))
        if wanted := [name for name in names if not only or name in only]:
            X = bt.extract_features(data.images, backbone).to_numpy().astype(float)
            whole = Features(data.name, X, data.labels, data.later, data.domains)
            for name in wanted:
                split = name != data.name
                yield whole.part(name, data.groups == (name == "cartons")) if split else whole


def blind_features(folder, backbone, only=None):
    """Each set that took no part in the design: texts or images, whichever the backbone reads."""
    texts = zoo.reads(backbone) == "texts"
    for data in (blind_sets.text_sets if texts else blind_sets.image_sets)(folder):
        if not only or data.name in only:
            X = bt.extract_features(data.texts if texts else data.images, backbone)
            yield Features(data.name, X.to_numpy().astype(float), data.labels)
