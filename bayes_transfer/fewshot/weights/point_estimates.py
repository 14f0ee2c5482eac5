"""MAP softmax weights in NumPy, for any number of tasks that share their labels.

Logits and weights are laid out (task, class, example) and (task, class, feature).
"""

import numpy as np

from bayes_transfer.inference.batched import minimise

_MAX_LASSO_STEPS = 20_000


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per task, the negative log likelihood; and its gradient in the logits."""
    examples = np.arange(len(labels))
    shifted = logits - logits.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    total = gradient.sum(axis=1, keepdims=True)
    gradient /= total
    gradient[:, labels, examples] -= 1
    return (np.log(total[:, 0]) - shifted[:, labels, examples]).sum(axis=1), gradient


def span_coordinates(labelled: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both sets of rows (task, row, feature) along the principal axes of the labelled ones."""
    if labelled.shape[1] >= labelled.shape[2]:
        axes = np.linalg.eigh(labelled.mT @ labelled)[1]
        return labelled @ axes, new @ axes
    squares, axes = np.linalg.eigh(labelled @ labelled.mT)
    spanned = squares > 1e-12 * squares[:, -1:]
    lengths = np.sqrt(np.where(spanned, squares, 1))[:, None]
    axes *= spanned[:, None]
    return axes * lengths, new @ labelled.mT @ (axes / lengths)


def ridge_weights(
    design: np.ndarray, labels: np.ndarray, degrees: float = np.inf, width: int = 0
) -> np.ndarray:
    """The mode under a standard normal prior, or a multivariate t on ``width`` features.

    It is found soonest if the columns of ``design`` (task, example, feature) are orthogonal.
    """
    shape = (len(design), labels.max() + 1, design.shape[2])
    precision = 1 + width / degrees
    scale = (precision + np.square(design).sum(axis=1, keepdims=True) / (2 * shape[1])) ** -0.5

    def objective(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = position.reshape(shape) * scale
        loss, slope = cross_entropy(weights @ design.mT, labels)
        squares = np.vecdot(weights, weights)
        if np.isfinite(degrees):
            pull = ((degrees + width) / (degrees + squares))[..., None] * weights
            squares = (degrees + width) * np.log1p(squares / degrees)
        else:
            pull = weights
        gradient = (slope @ design + pull) * scale
        return loss + squares.sum(axis=1) / 2, gradient.reshape(position.shape)

    return minimise(objective, np.zeros((shape[0], shape[1] * shape[2]))).reshape(shape) * scale


def lasso_weights(
    design: np.ndarray, labels: np.ndarray, offsets: np.ndarray, classes: int
) -> np.ndarray:
    """The mode under standard Laplace priors, by accelerated proximal gradient with restarts.

    ``offsets`` are added to the logits; any of its rows beyond ``classes`` have no weights.
    """
    weights = np.zeros((len(design), classes, design.shape[2]))
    ahead, age = weights.copy(), np.zeros((len(design), 1, 1))
    # A softmax's curvature is at most one half.
    step = 2 / np.maximum(np.linalg.norm(design, 2, axis=(1, 2)) ** 2, 1e-12)[:, None, None]
    result, open_tasks = weights.copy(), np.arange(len(design))
    for _ in range(_MAX_LASSO_STEPS):
        logits = offsets.copy()
        logits[:, :classes] += ahead @ design.mT
        moved = ahead - step * (cross_entropy(logits, labels)[1][:, :classes] @ design)
        moved -= np.clip(moved, -step, step)
        descent, change = moved - ahead, moved - weights
        age = (age + 1) * ((descent * change).sum(axis=(1, 2), keepdims=True) >= 0)
        result[open_tasks] = weights = moved
        ahead = moved + age / (age + 3) * change
        if not (going := np.abs(descent).max(axis=(1, 2)) > 1e-4 * step[:, 0, 0]).all():
            if not going.any():
                break
            open_tasks, design, offsets, weights, ahead, age, step = (
                array[going] for array in (open_tasks, design, offsets, weights, ahead, age, step)
            )
    return result
