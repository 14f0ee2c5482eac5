"""Drawing episodes from labelled rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Episodes:
    """The positions (episode, class, row) of the labelled and new rows, and a seed for each fit."""

    labelled: np.ndarray
    new: np.ndarray
    seeds: np.ndarray

    @classmethod
    def draw(
        cls,
        labels: np.ndarray,
        ways: int,
        shots: int,
        queries: int,
        episodes: int,
        rng: np.random.Generator,
    ) -> Episodes:
        """Classes at random, and from each its labelled and new rows, without replacement."""
        members = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
        rows = np.empty((episodes, ways, queries + shots), int)
        for episode in rows:
            for own, label in zip(episode, rng.permutation(len(members)), strict=False):
                own[:] = members[label][rng.permutation(len(members[label]))[: len(own)]]
        return cls(rows[..., queries:], rows[..., :queries], rng.integers(2**31, size=episodes))

    def part(self, episodes: slice | np.ndarray, shots: int) -> Episodes:
        """Some of the episodes, with only the first ``shots`` of each class labelled."""
        return Episodes(
            self.labelled[episodes, :, :shots], self.new[episodes], self.seeds[episodes]
        )

    @property
    def ways(self) -> int:
        return self.labelled.shape[1]

    @property
    def shots(self) -> int:
        return self.labelled.shape[2]

    @property
    def labels(self) -> np.ndarray:
        """The classes of every episode's labelled rows."""
        return np.repeat(np.arange(self.ways), self.shots)

    @property
    def truth(self) -> np.ndarray:
        """The classes of every episode's new rows."""
        return np.repeat(np.arange(self.ways), self.new.shape[2])

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labelled and the new ``rows``, each (episode, row, feature)."""
        episodes = len(self.seeds)
        return rows[self.labelled.reshape(episodes, -1)], rows[self.new.reshape(episodes, -1)]


# A method maps episodes to probabilities (episode, new row, class), or to NaN if it cannot apply.
type Method = Callable[[Episodes], np.ndarray]


def check_sizes(
    classes: np.ndarray, labels: np.ndarray, ways: int, shots: int, queries: int
) -> None:
    """Refuse episodes that the classes cannot fill."""
    if ways > len(classes):
        raise ValueError(
            f"An episode of {ways} classes cannot be drawn from the {len(classes)} that there are. "
            "Lower `ways`."
        )
    counts = np.bincount(labels)
    if (small := np.flatnonzero(counts < shots + queries)).size:
        named = ", ".join(f"{classes[c].item()!r} has {counts[c]}" for c in small[:10])
        raise ValueError(
            f"An episode takes {shots} + {queries} samples (shots + queries) from a class, but "
            f"{len(small)} have fewer: {named}. Lower `shots` or `queries`, or leave them out."
        )
