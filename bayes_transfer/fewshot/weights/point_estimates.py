"""MAP softmax weights in NumPy, for any number of tasks that share their labels.

Logits and weights are laid out (task, class, example) and (task, class, feature).
"""

from collections import deque
from collections.abc import Callable

import numpy as np

_MAX_LASSO_STEPS = 20_000
type Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_HISTORY = 8
_MAX_STEPS = 1000
_MAX_BACKTRACKS = 30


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


def minimise(objective: Objective, start: np.ndarray, tolerance: float = 1e-5) -> np.ndarray:
    """The minima (problem, parameter) of an ``objective`` that gives values and gradients.

    It is L-BFGS on many small problems at once, where a loop would be all overhead.
    A problem stops moving once no element of its gradient exceeds ``tolerance``, or rounding
    hides all further descent, so its result does not depend on the others.
    """
    position = start.copy()
    value, gradient = objective(position)
    moving, scale = np.ones(len(start), bool), np.ones((len(start), 1))
    history: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY)
    for _ in range(_MAX_STEPS):
        moving &= np.abs(gradient).max(axis=1) > tolerance
        if not moving.any():
            break
        step, weights = -gradient * moving[:, None], []
        for moved, turned, inverse in reversed(history):
            weights.append(inverse * _dot(moved, step))
            step -= weights[-1] * turned
        step *= scale
        for (moved, turned, inverse), weight in zip(history, reversed(weights), strict=True):
            step += (weight - inverse * _dot(turned, step)) * moved

        for _ in range(_MAX_BACKTRACKS):
            with np.errstate(over="ignore", invalid="ignore"):
                new_value, new_gradient = objective(position + step)
            failed = ~(new_value <= value + 1e-4 * _dot(gradient, step)[:, 0])
            if not failed.any():
                break
            step[failed] *= 0.3
        step[failed], new_value[failed], new_gradient[failed] = 0, value[failed], gradient[failed]
        moving &= new_value < value

        turned = new_gradient - gradient
        curvature = _dot(step, turned)
        curved = curvature > 1e-300
        history.append((step, turned, np.divide(1, curvature, 0 * curvature, where=curved)))
        np.divide(curvature, _dot(turned, turned), scale, where=curved)
        position, value, gradient = position + step, new_value, new_gradient
    return position


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)[:, None]
