"""Class probabilities and draws from them, for arrays that hold many posterior draws."""

import numpy as np

# Predictions use at most this many posterior draws, which gives a Monte Carlo error of about 0.01.
PREDICTIVE_DRAWS = 1000
# A block of this many logits stays in a processor's cache through the steps of a softmax.
BLOCK = 2**17


def softmax(logits: np.ndarray) -> np.ndarray:
    """The softmax over axis 1, in place. A floor keeps every probability above zero in float32."""
    logits -= logits.max(axis=1, keepdims=True)
    np.exp(np.maximum(logits, -70, out=logits), out=logits)
    logits *= 1 / logits.sum(axis=1, keepdims=True)
    return logits


def choose(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Draw classes from ``probabilities`` (draw, class, row), by inverting their distribution
    function at the ``uniform`` numbers (draw, row)."""
    chosen, rest = np.zeros(uniform.shape, np.int16), uniform.copy()
    for outcome in range(probabilities.shape[1] - 1):
        rest -= probabilities[:, outcome]
        chosen += rest > 0
    return chosen
