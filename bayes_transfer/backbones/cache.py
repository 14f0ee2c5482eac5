"""A disk cache of feature vectors, keyed by content, backbone, device and precision.

Each backbone's `Identity` is cached too, so that a run which finds all its features needs no Torch.
"""

import hashlib
import json
import os
import platform
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image

from bayes_transfer.backbones import zoo
from bayes_transfer.data.images.decoding import ImageSource, UnreadableImageError, decode
from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached
from bayes_transfer.runtime.notices import warn

# Raise this whenever a change to decoding would give the same file other features.
_VERSION = 4


def content_key(source: ImageSource | str) -> bytes:
    """A digest that changes with an image or a text, and not when a file is moved or renamed."""
    if isinstance(source, str):
        return hashlib.sha256(source.encode()).digest()
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise UnreadableImageError(error.strerror) from error
    pixels = np.ascontiguousarray(decode(source) if isinstance(source, Image.Image) else source)
    return hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()).digest()


class FeatureCache:
    """One SQLite file, which several processes can share.

    An entry that fails its checksum counts as absent, and a damaged file is started afresh. Beyond
    ``BAYES_TRANSFER_CACHE_MB`` megabytes, the oldest entries make way. A cache that cannot be used
    warns once and then acts as an empty one.
    """

    def __init__(
        self, fingerprint: str | None, device: str = "cpu", precision: str = "float32"
    ) -> None:
        """Open the entries of one backbone, as run in one way; ``None`` stores nothing."""
        path = cache_directory() / "features" / "features.sqlite"
        self._path: Path | None = None if fingerprint is None else path
        self._source = repr((_VERSION, fingerprint, device, precision)).encode()

    def get(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        """The stored features of those keys that have some."""
        found = {}

        def read(database: sqlite3.Connection) -> None:
            for key in keys:
                name = _digest(self._source, key)
                query = "SELECT CAST(vector AS BLOB), CAST(checksum AS BLOB) FROM features"
                row = database.execute(f"{query} WHERE key = ?", (name,)).fetchone()
                if row and row[0] and row[1] == _digest(name, row[0]):
                    found[key] = np.frombuffer(row[0], dtype="<f4")

        self._run(read)
        return found

    def put(self, features: Mapping[bytes, np.ndarray]) -> None:
        """Store features, all or none."""
        named = {_digest(self._source, k): v.astype("<f4").tobytes() for k, v in features.items()}
        rows = [(name, vector, _digest(name, vector)) for name, vector in named.items()]

        def write(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)
            oldest = "SELECT rowid FROM features ORDER BY rowid LIMIT 16"
            while _size(database) > _limit():
                if not database.execute(f"DELETE FROM features WHERE rowid IN ({oldest})").rowcount:
                    break

        self._run(write)

    def _run(self, transaction: Callable[[sqlite3.Connection], None]) -> None:
        if self._path is None:
            return
        try:
            try:
                _transact(self._path, transaction)
            except sqlite3.DatabaseError as error:
                damage = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
                if not getattr(error, "sqlite_errorname", "").startswith(damage):
                    raise
                self._path.unlink(missing_ok=True)
                _transact(self._path, transaction)
        except (sqlite3.Error, OSError) as error:
            warn(
                f"Going on without the feature cache {self._path} ({error}). Delete that file, "
                "or set BAYES_TRANSFER_CACHE to a folder that can be written."
            )
            self._path = None


@dataclass(frozen=True)
class Identity:
    """What tells backbones apart: see `Backbone`. ``device`` and ``precision`` say how it ran."""

    name: str
    fingerprint: str
    signature: np.ndarray
    device: str
    precision: str

    def check(self, signature: np.ndarray | None) -> None:
        """Refuse any backbone but the one that gave ``signature``, perhaps on another machine."""
        if signature is None or not signature.size:
            return
        if self.signature.shape != signature.shape or not (
            np.linalg.norm(self.signature - signature) <= 0.02 * np.linalg.norm(signature)
        ):
            raise ValueError(
                f"The backbone {self.name} gives other features than the one that this classifier "
                "was fitted with. Restore that one, or fit again."
            )


def recall(backbone: object, texts: bool, device: str | None) -> Identity | None:
    """The identity that a zoo backbone had when this installation last ran it on ``device``."""
    if (path := _identity_path(backbone, texts, device)) is None or not (
        content := read_cached(path)
    ):
        return None
    fields = json.loads(content)
    return Identity(**fields | {"signature": np.array(fields["signature"], np.float32)})


def remember(backbone: object, texts: bool, device: str | None, identity: Identity) -> None:
    content = json.dumps(vars(identity) | {"signature": identity.signature.tolist()}).encode()
    if (path := _identity_path(backbone, texts, device)) and read_cached(path) != content:
        write_cached(path, content)


def _identity_path(backbone: object, texts: bool, device: str | None) -> Path | None:
    if (card := zoo.card_of(backbone)) is None:
        return None
    versions = map(metadata.version, ("timm", "torch", "transformers"))
    where = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), device
    key = repr((zoo.source_of(card), zoo.revision_of(card), texts, *versions, *where))
    return cache_directory() / "features" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _transact(path: Path, transaction: Callable[[sqlite3.Connection], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as database:
        # Without this the file would keep the space of the entries that were deleted.
        if not database.execute("PRAGMA page_count").fetchone()[0]:
            database.execute("PRAGMA auto_vacuum = FULL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB, checksum BLOB)"
        )
        with database:
            transaction(database)


def _digest(first: bytes, second: bytes) -> bytes:
    return hashlib.sha256(first + second).digest()


def _size(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def _limit() -> int:
    given = os.environ.get("BAYES_TRANSFER_CACHE_MB") or "2000"
    if not given.isdecimal():
        raise ValueError(f"BAYES_TRANSFER_CACHE_MB is {given!r}. Set it to a whole number.")
    return int(given) * 10**6
