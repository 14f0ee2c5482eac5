"""Episodes of real features, for the benchmarks."""

import numpy as np

import bayes_transfer as bt
from models.image_sets import scoring_sets


def scoring_features(folder, backbone, only=None):
    """Yield the name, features and labels of each image set that no prior was fitted on."""
    for data in scoring_sets(folder):
        if not only or data.name in only:
            features = bt.extract_features(data.images, backbone).to_numpy().astype(float)
            yield data.name, features, data.labels


def draw_episode(rng, X, labels, shots, queries=15):
    """Labelled features and classes, then query features and classes; ``shots`` is per class."""
    classes = rng.choice(np.unique(labels), len(shots), replace=False)
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in classes]
    labelled = [rows[:n] for rows, n in zip(members, shots, strict=True)]
    new = [rows[n : n + queries] for rows, n in zip(members, shots, strict=True)]

    def stack(groups):
        return X[np.concatenate(groups)], np.repeat(np.arange(len(shots)), list(map(len, groups)))

    return *stack(labelled), *stack(new)
