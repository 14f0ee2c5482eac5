"""Order a few items: by a linear ordering of pairwise gains, or by a shortest path."""

from __future__ import annotations

import numpy as np

_EXACT_ITEMS = 14


def best_order(gains: np.ndarray) -> np.ndarray:
    """The order with the highest sum of ``gains[earlier, later]``, which are antisymmetric.

    It is exact up to 14 items, by dynamic programming over the set that comes first. Beyond, single
    items move until none gains by it, from a start that satisfies all signs if any order does.
    """
    count = len(gains)
    if count > _EXACT_ITEMS:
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
    """A greedy order: next comes the item with the least evidence of following a remaining one."""
    left, order = list(range(len(gains))), []
    while left:
        order.append(left.pop(np.maximum(gains[np.ix_(left, left)], 0).sum(axis=0).argmin()))
    return order


def _improved(order: list[int], gains: np.ndarray) -> np.ndarray:
    """Local search: move single items to their best places until no move gains."""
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


def shortest_path(distances: np.ndarray) -> np.ndarray:
    """A short path through all items: the best nearest-neighbour walk after 2-opt moves."""
    count, padded = len(distances), np.pad(distances, (0, 1))
    paths = []
    for start in range(count):
        walk = [start]
        while len(walk) < count:
            onward = np.where(np.isin(range(count), walk), np.inf, distances[walk[-1]])
            walk.append(int(onward.argmin()))
        # A dummy item, at distance zero from all others, closes the path into a tour.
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
