"""Put shuffled frames of a video in order (thesis, 5.2.2)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform
from tqdm import tqdm

from bayes_transfer.causal.pairs import METHODS, direction
from bayes_transfer.causal.proxies import Patches
from bayes_transfer.data import validation
from bayes_transfer.data.encoding import informative
from bayes_transfer.data.images import find_images

MAX_FRAMES = 100
_EXACT_FRAMES = 14


@dataclass(frozen=True, eq=False)
class Ordering:
    """The result of `order_frames`.

    Attributes
    ----------
    order : the frames' positions in the input, from the first to the last
    probabilities : that the row's frame comes before the column's, judged pair by pair
    cyclic : whether those verdicts go round in a circle, so that no order can satisfy them all
    agreement : the share of them that ``order`` satisfies; near a half, its direction is a guess
    """

    order: np.ndarray
    probabilities: pd.DataFrame
    cyclic: bool
    agreement: float


def order_frames(
    frames: Any,
    *,
    continuity: bool = True,
    method: str = "anm",
    proxy: Patches | None = None,
    random_state: Any = None,
    progressbar: bool = True,
) -> Ordering:
    """Order 2 to 100 frames: a folder, a list of images, or a uint8 array.

    With ``continuity``, similar frames are put side by side, and the causal verdicts only decide
    which end comes first. Without it, the order is the most probable under the verdicts alone: the
    thesis's topological sort, if they have no cycle. ``method`` is as in `direction`.
    """
    validation.one_of("method", method, METHODS)
    proxy = Patches() if proxy is None else proxy
    if not isinstance(proxy, Patches):
        raise TypeError(f"proxy must be None or bt.causal.Patches(count, side); got {proxy!r}.")
    found = find_images(frames)
    if not 2 <= len(found) <= MAX_FRAMES:
        raise ValueError(f"There are {len(found)} frame(s). Pass from 2 to {MAX_FRAMES}.")
    rng = validation.random_generator(0 if random_state is None else random_state)
    first, seed, rows = proxy.read(found.sources[0]), int(rng.integers(2**31)), []
    for frame in map(proxy.read, found.sources):
        rows.append(proxy.project(proxy.draw([first, frame], np.random.default_rng(seed)), frame))
    projections = np.array(rows)

    chances = np.full((len(found), len(found)), 0.5)
    pairs = [*combinations(np.flatnonzero(informative(projections.T)), 2)]
    for i, j in tqdm(pairs, "Pairs of frames", delay=1, disable=not progressbar):
        chances[i, j] = direction(
            *projections[[i, j]], method=method, random_state=seed
        ).probability
        chances[j, i] = 1 - chances[i, j]
    logits = special.logit(chances.clip(1e-6, 1 - 1e-6))
    order = _smoothest(squareform(pdist(projections))) if continuity else best_order(logits)
    if np.triu(logits[np.ix_(order, order)]).sum() < 0:
        order = order[::-1]
    votes = np.sign(chances[np.ix_(order, order)] - 0.5)[np.triu_indices(len(order), 1)]
    cyclic = connected_components(chances > 0.5, connection="strong")[0] < len(order)
    table = pd.DataFrame(chances, found.names, found.names)
    return Ordering(order, table, bool(cyclic), float(votes.mean() + 1) / 2)


def best_order(gains: np.ndarray) -> np.ndarray:
    """The order with the highest sum of ``gains[earlier, later]``, which are antisymmetric.

    It is exact up to 14 items, by dynamic programming over the set that comes first. Beyond, single
    items move until none gains by it, from a start that satisfies all signs if any order does.
    """
    count = len(gains)
    if count > _EXACT_FRAMES:
        return _improved(_peeled(gains), gains)
    inside = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    added, best, last = inside @ gains, np.zeros(2**count), np.zeros(2**count, int)
    for subset in range(1, 2**count):
        items = np.flatnonzero(inside[subset])
        totals = best[subset ^ (1 << items)] + added[subset, items]
        best[subset], last[subset] = totals.max(), items[totals.argmax()]
    order, subset = [], 2**count - 1
    while subset:
        order.append(last[subset])
        subset ^= 1 << last[subset]
    return np.array(order[::-1])


def _peeled(gains: np.ndarray) -> list[int]:
    """Each time, the item that the least weight of verdicts puts after another that is left."""
    left, order = list(range(len(gains))), []
    while left:
        order.append(left.pop(np.maximum(gains[np.ix_(left, left)], 0).sum(axis=0).argmin()))
    return order


def _improved(order: list[int], gains: np.ndarray) -> np.ndarray:
    moved = True
    while moved:
        moved = False
        for item in list(order):
            place = order.index(item)
            order.remove(item)
            totals = np.r_[0, gains[order, item].cumsum()]
            if totals.max() > totals[place] + 1e-9:
                place, moved = int(totals.argmax()), True
            order.insert(place, item)
    return np.array(order)


def _smoothest(distances: np.ndarray) -> np.ndarray:
    """A short path through all frames: the best of nearest-neighbour walks, each uncrossed."""
    count, padded = len(distances), np.pad(distances, (0, 1))
    paths = []
    for start in range(count):
        walk = [start]
        while len(walk) < count:
            walk.append(
                int(np.where(np.isin(range(count), walk), np.inf, distances[walk[-1]]).argmin())
            )
        # The last place, at no distance from any frame, closes the path into a tour.
        tour = np.array([count, *walk, count])
        while True:
            steps = padded[tour[:-1], tour[1:]]
            rewired = padded[np.ix_(tour[:-1], tour[:-1])] + padded[np.ix_(tour[1:], tour[1:])]
            savings = np.triu(steps[:, None] + steps - rewired, 1)
            if savings.max() <= 1e-9 * steps.sum():
                break
            i, j = np.unravel_index(savings.argmax(), savings.shape)
            tour[i + 1 : j + 1] = tour[j:i:-1].copy()
        paths.append((steps.sum(), tour[1:-1]))
    return min(paths, key=lambda path: path[0])[1]
