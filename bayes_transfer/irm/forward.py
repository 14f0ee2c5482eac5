"""A trained network's outputs in NumPy, so that a saved fit predicts without Torch."""

import numpy as np

_CHUNK = 4096


def features(layers: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The last hidden layer's activations. Torch numbers the linear layers 0, 2, 4, ..."""
    parts = np.array_split(rows, len(rows) // _CHUNK + 1)
    for i, part in enumerate(parts):
        for place in range(0, len(layers), 2):
            part = np.maximum(part @ layers[f"{place}.weight"].T + layers[f"{place}.bias"], 0)
        parts[i] = part
    return np.concatenate(parts)


def apply(head: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The last layer, whose last row is its bias."""
    return hidden @ head[:-1] + head[-1]


def logits(outputs: np.ndarray) -> np.ndarray:
    """One logit per class. A single output is the second class's, and the first class's is 0."""
    return np.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs
