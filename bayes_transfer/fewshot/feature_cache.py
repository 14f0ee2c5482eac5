"""A disk cache of feature vectors, keyed by image content and backbone."""

from __future__ import annotations

import sqlite3
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from bayes_transfer.runtime.files import cache_directory

# Raise this whenever a change to decoding would give the same file other features.
_VERSION = 2


class FeatureCache:
    """One SQLite file per backbone, which several processes can share.

    A cache that cannot be used warns once and then acts as an empty one.
    """

    def __init__(self, fingerprint: str | None) -> None:
        """Open the cache of one backbone; ``None`` stores nothing."""
        self._path: Path | None = None
        if fingerprint is not None:
            self._path = cache_directory() / "features" / f"v{_VERSION}-{fingerprint[:32]}.sqlite"

    def get(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        """The stored features of those keys that have some."""
        if self._path is None:
            return {}
        found = {}
        with self._tolerating_faults(), closing(_connect(self._path)) as database:
            for key in keys:
                query = database.execute("SELECT vector FROM features WHERE key = ?", (key,))
                if row := query.fetchone():
                    found[key] = np.frombuffer(row[0], dtype="<f4")
        return found

    def put(self, features: Mapping[bytes, np.ndarray]) -> None:
        """Store features, all or none."""
        if self._path is None:
            return
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in features.items()]
        with self._tolerating_faults(), closing(_connect(self._path)) as database, database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            warnings.warn(
                f"Going on without the feature cache {self._path} ({error}). Delete that file, "
                "or set BAYES_TRANSFER_CACHE to a folder that can be written.",
                stacklevel=2,
            )
            self._path = None


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path, timeout=60)
    database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB)")
    return database
