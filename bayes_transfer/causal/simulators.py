"""Simulated data of known direction: pairs with the flaws of measured ones, and a clip of ink."""

import numpy as np
from scipy import ndimage, special
from scipy.interpolate import CubicSpline

from bayes_transfer.causal.samples import LEAST_ROWS, standardised
from bayes_transfer.data import validation
from bayes_transfer.runtime.types import Seed

_STEPS_PER_FRAME = 4
_DROPS = 12
# Of red, green and blue light, by a unit of ink.
_ABSORPTION = np.array([1.6, 1.3, 0.6])


def simulate_pair(
    n_rows: int = 500,
    random_state: Seed = None,
    *,
    family: str | None = None,
    common_cause: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """A random cause, and its effect under a random mechanism.

    In the ``family`` called ``"spline"``, the cause is a mixture of normals, the mechanism a random
    spline, and the noise normal. In an ``"experiment"``, such as a growth curve, the cause was set
    on a grid. An ``"irregular"`` pair may have skewed or heavy-tailed noise, a bent scale or some
    confounding. By default the family is drawn at random, and is mostly the first. Any pair may
    have outliers or be rounded, and some have no direction that could be found.

    With ``common_cause``, neither causes the other: both are effects of a hidden third variable.
    """
    rows = validation.positive_integer("n_rows", n_rows, least=LEAST_ROWS)
    validation.flag("common_cause", common_cause)
    rng = validation.random_generator(random_state)
    family = str(rng.choice([*FAMILIES], p=_SHARES)) if family is None else family
    source, mechanism = FAMILIES[validation.one_of("family", family, tuple(FAMILIES))]
    cause = standardised(source(rows, rng))
    first = mechanism(cause, rng) if common_cause else cause
    return _recorded(first, rng), _recorded(mechanism(cause, rng), rng)


def _clusters(rows: int, rng: np.random.Generator) -> np.ndarray:
    parts = int(rng.integers(1, 6))
    part = rng.choice(parts, rows, p=rng.dirichlet(np.full(parts, 2)))
    centres, widths = rng.normal(0, rng.uniform(0.5, 4), parts), rng.lognormal(0, 0.5, parts)
    return rng.normal(centres[part], widths[part])


def _spline_effect(cause: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    signal = standardised(_spline(cause, rng.normal(size=rng.integers(2, 7))))
    noise = rng.normal(size=len(cause))
    if rng.random() < 0.5:
        noise = standardised(noise * _spline(cause, rng.uniform(0.2, 1, rng.integers(2, 5))))
    return standardised(signal + rng.uniform(0.1, 2) * noise)


def _spline(x: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """A natural cubic spline, whose even knots reach one unit beyond the values."""
    knots = np.linspace(x.min() - 1, x.max() + 1, len(heights))
    return CubicSpline(knots, heights, bc_type="natural")(x)


def _design(rows: int, rng: np.random.Generator) -> np.ndarray:
    """Times or doses, in equal or in growing steps."""
    levels = np.linspace(0, 1, int(np.exp(rng.uniform(np.log(4), np.log(200)))))
    if rng.random() < 0.3:
        levels = np.exp(rng.uniform(1, 5) * levels)
    return rng.permutation(np.resize(rng.permutation(levels), rows))


def _response(cause: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Growth or saturation, with a spread that may rise with the level."""
    signal = _curve(cause, rng)
    level = signal - signal.min() + rng.uniform(0.1, 2)
    noise = standardised(level ** rng.uniform(0, 1) * _noise(len(cause), rng))
    return standardised(signal + np.exp(rng.uniform(np.log(0.08), np.log(1.5))) * noise)


def _measured(rows: int, rng: np.random.Generator) -> np.ndarray:
    match rng.integers(5):
        case 0:
            return rng.random(rows)
        case 1:
            return rng.beta(rng.uniform(0.7, 5), rng.uniform(0.7, 5), rows)
        case 2:
            return rng.lognormal(0, rng.uniform(0.2, 1), rows)
        case 3:
            return _noise(rows, rng)
        case _:
            return _clusters(rows, rng)


def _irregular_effect(cause: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    signal, noise = _curve(cause, rng), _noise(len(cause), rng)
    if rng.random() < 0.2:  # The noise depends on the cause, as under some confounding.
        noise = standardised(noise + rng.normal() * (cause + rng.normal(size=len(cause))))
    if rng.random() < 0.45:
        driver = signal if rng.random() < 0.5 else _curve(cause, rng)
        noise = standardised(noise * np.exp(rng.uniform(0.2, 0.9) * np.tanh(driver / 2) * 2))
    effect = standardised(signal + np.exp(rng.uniform(np.log(0.1), np.log(2))) * noise)
    return _bend(effect, rng) if rng.random() < 0.25 else effect


def _noise(rows: int, rng: np.random.Generator) -> np.ndarray:
    match rng.integers(7):
        case 0:
            values = rng.random(rows)
        case 1:
            values = rng.standard_t(rng.uniform(3, 8), rows)
        case 2:
            values = rng.gamma(rng.uniform(1, 6), size=rows)
        case 3:
            values = _clusters(rows, rng)
        case _:
            values = rng.normal(size=rows)
    return standardised(values) * rng.choice([-1, 1])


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
    """The values as they might be recorded: sometimes with outliers, sometimes rounded."""
    if rng.random() < 0.08:
        values = values + (rng.random(len(values)) < 0.01) * rng.normal(0, 3, len(values))
    if rng.random() < 0.25:
        cell = rng.uniform(0.03, 0.4)
        values = cell * np.round(values / cell)
    return values


FAMILIES = {
    "spline": (_clusters, _spline_effect),
    "experiment": (_design, _response),
    "irregular": (_measured, _irregular_effect),
}
_SHARES = (0.68, 0.24, 0.08)


def simulate_ink(
    n_frames: int = 8, size: int = 160, *, stirring: float = 0.01, random_state: Seed = None
) -> np.ndarray:
    """Frames of drops that spread in water, in the order of time, as uint8 (frame, y, x, colour).

    This process cannot run backwards (thesis, Figure 5.3). The concentration diffuses, and is
    carried by a steady, incompressible flow whose typical speed is ``stirring`` widths of the
    picture per frame. The amount of ink stays the same: what leaves at one edge comes in at the
    other. Light passes through it by the Beer-Lambert law.

    Examples
    --------
    >>> order_frames(simulate_ink(random_state=0)[::-1]).order  # doctest: +SKIP
    """
    n_frames = validation.positive_integer("n_frames", n_frames, least=2)
    size = validation.positive_integer("size", size, least=32)
    stirring = validation.within("stirring", stirring, 0, 0.1)
    rng = validation.random_generator(random_state)
    grid, ink = np.indices((size, size)), np.zeros((size, size))
    for centre in rng.uniform(0.1, 0.9, (_DROPS, 2, 1, 1)):
        distance = np.hypot(*(grid / size - centre)) / rng.uniform(0.02, 0.06)
        ink += rng.uniform(1, 3) * np.exp(-(distance**4))
    # The flow is the curl of a smooth random stream function, at a root mean square speed of one.
    stream = ndimage.gaussian_filter(rng.normal(size=(size, size)), size / 10, mode="wrap")
    down, across = (np.roll(stream, -1, axis) - np.roll(stream, 1, axis) for axis in (0, 1))
    flow = np.array([across, -down]) / np.sqrt(np.mean(down**2 + across**2))
    origins = grid - flow * stirring * size / _STEPS_PER_FRAME
    frames = []
    for _ in range(n_frames):
        frames.append(np.round(255 * np.exp(-ink[..., None] * _ABSORPTION)).astype(np.uint8))
        for _ in range(_STEPS_PER_FRAME):
            carried = ndimage.map_coordinates(ink, origins, order=1, mode="grid-wrap")
            ink = ndimage.gaussian_filter(carried, 0.008 * size, mode="wrap")
    return np.array(frames)
