"""Simulated pairs of a cause and its effect, with the flaws of measured ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from bayes_transfer.causal.samples import LEAST_ROWS, standardised
from bayes_transfer.data import validation


def simulate_pair(n_rows: int = 500, random_state: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """A random cause, and its effect under a random mechanism.

    The noise may be skewed or heavy-tailed, vary with the cause, or pass through a curve with it.
    Some pairs also have a hidden common cause, errors of measurement, outliers or rounding. So most
    break the assumptions of any one method, and some have no direction that could be found.
    """
    rows = validation.positive_integer("n_rows", n_rows, least=LEAST_ROWS)
    rng = validation.random_generator(random_state)
    cause, noise = _cause(rows, rng), _noise(rows, rng)
    if rng.random() < 0.2:  # As in a textbook.
        signal = cause if rng.random() < 0.4 else _curve(cause, rng)
        return cause, signal + rng.uniform(0.2, 1.2) * noise
    if rng.random() < 0.2:
        hidden = rng.normal(size=rows)
        cause = standardised(cause + rng.uniform(0.2, 0.7) * hidden)
        noise = standardised(noise + rng.normal() * hidden)
    signal = _curve(cause, rng)
    if rng.random() < 0.45:
        driver = signal if rng.random() < 0.5 else _curve(cause, rng)
        noise = standardised(noise * np.exp(rng.uniform(0.2, 0.9) * np.tanh(driver / 2) * 2))
    effect = standardised(signal + np.exp(rng.uniform(np.log(0.1), np.log(2))) * noise)
    if rng.random() < 0.35:
        effect = _bend(effect, rng)
    if rng.random() < 0.25:
        cause = cause + rng.uniform(0.03, 0.3) * rng.normal(size=rows)
    return _recorded(cause, rng), _recorded(effect, rng)


def _cause(rows: int, rng: np.random.Generator) -> np.ndarray:
    match rng.integers(6):
        case 0:
            values = rng.normal(size=rows)
        case 1:
            values = rng.random(rows)
        case 2:
            values = rng.beta(rng.uniform(0.7, 5), rng.uniform(0.7, 5), rows)
        case 3:
            values = rng.lognormal(0, rng.uniform(0.2, 1), rows)
        case 4:
            values = _noise(rows, rng)
        case _:
            values = _mixture(rows, int(rng.integers(2, 6)), rng)
    return standardised(values) * rng.choice([-1, 1])


def _noise(rows: int, rng: np.random.Generator) -> np.ndarray:
    match rng.integers(7):
        case 0:
            values = rng.random(rows)
        case 1:
            values = rng.standard_t(rng.uniform(3, 8), rows)
        case 2:
            values = rng.gamma(rng.uniform(1, 6), size=rows)
        case 3:
            values = _mixture(rows, 2, rng)
        case _:
            values = rng.normal(size=rows)
    return standardised(values) * rng.choice([-1, 1])


def _mixture(rows: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    part = rng.choice(parts, rows, p=rng.dirichlet(np.full(parts, 3)))
    return rng.normal(rng.normal(0, 1.5, parts)[part], rng.uniform(0.3, 1.2, parts)[part])


def _curve(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    match rng.integers(6):
        case 0:
            values = x
        case 1:
            values = (x - rng.normal()) ** rng.integers(2, 4) + rng.normal() * x
        case 2:
            values = np.cos(np.outer(x, rng.normal(0, 1.2, 6)) + rng.uniform(0, 7, 6)).sum(axis=1)
        case _:
            values = _bend(x, rng)
    return standardised(values) * rng.choice([-1, 1])


def _bend(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A rising curve that grows, saturates, has a threshold, or has steps."""
    x = x * rng.choice([-1, 1])
    match rng.integers(4):
        case 0:
            values = np.exp(rng.uniform(0.2, 1) * np.minimum(x, 4))
        case 1:
            values = np.log(x - x.min() + rng.uniform(0.05, 1))
        case 2:
            values = np.logaddexp(0, rng.uniform(1, 5) * (x - rng.normal(0, 0.6)))
        case _:
            steps = special.expit(rng.uniform(1, 4, 2) * (x[:, None] - rng.normal(0, 0.8, 2)))
            values = steps @ rng.random(2) + 0.02 * x
    return standardised(values)


def _recorded(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.08:
        values = values + (rng.random(len(values)) < 0.01) * rng.normal(0, 3, len(values))
    if rng.random() < 0.25:
        cell = rng.uniform(0.03, 0.4)
        values = cell * np.round(values / cell)
    return values
