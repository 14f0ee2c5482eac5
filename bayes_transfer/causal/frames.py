"""Put shuffled frames of a video in order (thesis, 5.2.2)."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage, special
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform

from bayes_transfer.causal.pairs import METHODS, direction
from bayes_transfer.causal.proxies import Patches, check_sizes
from bayes_transfer.causal.samples import standardised
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import find_images
from bayes_transfer.regression.design.encoding import informative
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ImagesLike, Seed

MAX_FRAMES = 100
# A step counts as diffusion, and not as motion, if its correlation with the Laplacian reaches this.
_DIFFUSIVE = 0.25
_SIDE = 128
_EXACT_ITEMS = 14


@dataclass(frozen=True, eq=False)
class Ordering:
    """The result of `order_frames`.

    Attributes
    ----------
    order : the frames' positions in the input, from the first to the last
    probabilities : that the row's frame comes before the column's, judged pair by pair
    cyclic : whether those verdicts go round in a circle, so that no order can satisfy them all
    agreement : the share of them that ``order`` satisfies; near a half, its direction is a guess
    verdict : ``"forwards"`` if time runs as in ``order``, or ``"undecided"`` if it may be reversed
    reason : why it is undecided, if it is
    """

    order: np.ndarray
    probabilities: pd.DataFrame
    cyclic: bool
    agreement: float
    verdict: str
    reason: str


def order_frames(
    frames: ImagesLike,
    *,
    continuity: bool = True,
    method: str = "anm",
    proxy: Patches | None = None,
    random_state: Seed = None,
    progressbar: bool = True,
) -> Ordering:
    """Order 2 to 100 frames: a folder, a list of images, or a uint8 array.

    With ``continuity``, similar frames are put side by side, and the causal verdicts only decide
    which end comes first. Without it, the order is the most probable under the verdicts alone: the
    thesis's topological sort, if they have no cycle. ``method`` is as in `direction`.

    Most motion looks as natural backwards, and even unanimous verdicts on it are right only by
    chance. So the direction is undecided unless the picture also diffuses along the order.
    """
    validation.one_of("method", method, METHODS)
    validation.flag("continuity", continuity)
    proxy = Patches() if proxy is None else proxy
    if not isinstance(proxy, Patches):
        raise TypeError(f"proxy must be None or bt.causal.Patches(count, side); got {proxy!r}.")
    found = find_images(frames)
    if not 2 <= len(found) <= MAX_FRAMES:
        raise ValueError(f"There are {len(found)} frame(s). Pass from 2 to {MAX_FRAMES}.")
    rng = validation.random_generator(0 if random_state is None else random_state)
    first, seed, rows = proxy.read(found.sources[0]), int(rng.integers(2**31)), []
    corners = proxy.draw([first], np.random.default_rng(seed))
    thumbnails = []
    for frame in map(proxy.read, progress(found.sources, "Reading", "image", progressbar)):
        check_sizes([first, frame])
        rows.append(proxy.project(corners, frame))
        # Shrinking averages out the sensor's noise, and standardising removes any fade.
        small = np.array(Image.fromarray(frame.astype("f4")).reduce(-(-max(frame.shape) // _SIDE)))
        thumbnails.append(standardised(small.ravel()).reshape(small.shape))
    projections = np.array(rows)

    chances = np.full((len(found), len(found)), 0.5)
    pairs = [*combinations(np.flatnonzero(informative(projections.T)), 2)]
    for i, j in progress(pairs, "Comparing", "pair", progressbar):
        judged = direction(projections[i], projections[j], method=method, random_state=seed)
        chances[i, j], chances[j, i] = judged.probability, 1 - judged.probability
    logits = special.logit(chances.clip(1e-6, 1 - 1e-6))
    order = shortest_path(squareform(pdist(projections))) if continuity else best_order(logits)
    if np.triu(logits[np.ix_(order, order)]).sum() < 0:
        order = order[::-1]
    votes = np.sign(chances[np.ix_(order, order)] - 0.5)[np.triu_indices(len(order), 1)]
    cyclic = connected_components(chances > 0.5, connection="strong")[0] < len(order)
    table = pd.DataFrame(chances, found.names, found.names)
    correlations, reason = diffusion_correlations(np.array(thumbnails)[order]), ""
    if np.abs(correlations).max() < _DIFFUSIVE:
        reason = "The frames differ as by motion, which could as well run backwards."
    elif correlations.min() < 0:
        reason = "In this order the picture gets sharper at some steps, which diffusion never does."
    verdict = "undecided" if reason else "forwards"
    return Ordering(order, table, bool(cyclic), float(votes.mean() + 1) / 2, verdict, reason)


def diffusion_correlations(thumbnails: np.ndarray) -> np.ndarray:
    """For each step, the correlation between the change and the Laplacian half way through it.

    Under the heat equation the two are proportional, and reversing time flips the sign. Rigid
    motion keeps the squared gradient's total, and so has a correlation of zero in both directions.
    """
    change = np.diff(thumbnails, axis=0)
    laplacian = np.array([*map(ndimage.laplace, thumbnails[:-1] + change / 2)])
    first, second = (standardised(part.reshape(len(part), -1)) for part in (change, laplacian))
    return np.mean(first * second, axis=1)


def best_order(gains: np.ndarray) -> np.ndarray:
    """The order with the highest sum of ``gains[earlier, later]``, which are antisymmetric.

    It is exact up to 14 items, by dynamic programming over the set that comes first. Beyond, single
    items move until none gains by it, from a start that satisfies all signs if any order does.
    """
    count = len(gains)
    if count > _EXACT_ITEMS:
        return _searched_order(gains)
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


def _searched_order(gains: np.ndarray) -> np.ndarray:
    # A greedy start: next comes the item with the least evidence of following a remaining one.
    left, order = list(range(len(gains))), []
    while left:
        order.append(left.pop(np.maximum(gains[np.ix_(left, left)], 0).sum(axis=0).argmin()))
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
