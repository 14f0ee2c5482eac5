"""L-BFGS on many small, independent problems at once, where a loop would be all overhead."""

from collections import deque
from collections.abc import Callable

import numpy as np

type Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_HISTORY = 8
_MAX_STEPS = 1000
_MAX_BACKTRACKS = 30


def minimise(objective: Objective, start: np.ndarray, tolerance: float = 1e-5) -> np.ndarray:
    """The minima (problem, parameter) of an ``objective`` that gives values and gradients.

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
