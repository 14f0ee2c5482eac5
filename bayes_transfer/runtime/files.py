"""Where and how the package writes files."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from bayes_transfer.runtime import formats

type PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).parents[1]
# The shipped models. A wheel has this folder inside the package, and a checkout has it beside it.
MODELS = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
_STALE_SECONDS = 3600


def cache_directory() -> Path:
    """The folder of cached features and compiled samplers; safe to delete at any time."""
    chosen = os.environ.get("BAYES_TRANSFER_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("bayes-transfer")


def write_cached(path: Path, content: bytes) -> None:
    """Store ``content`` with its checksum. A cache only saves time, so a failure is ignored."""
    with suppress(OSError, ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(writable_path(path)) as scratch:
            scratch.write_bytes(hashlib.sha256(content).digest() + content)


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` kept, or None if that is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def writable_path(path: PathLike) -> Path:
    """Check that a file can be written at ``path``, before any work is spent on it."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    if not target.parent.is_dir():
        raise ValueError(
            f"Cannot write {path}: the folder {target.parent} does not exist. Create it first."
        )
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder is read-only. Choose another folder.")
    return target


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block finishes.

    The content's format must match the suffix, and an existing file is replaced only if it holds
    the same kind of output, as `formats.check_replaceable` decides.
    """
    target = writable_path(path)
    with _replacing(target) as scratch:
        yield scratch
        if written := formats.format_by_content(scratch):
            formats.check_suffix(target, written)
        if target.exists():
            formats.check_replaceable(target, formats.kind_of(scratch))


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    scratch = _scratch_beside(target)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def writable_folder(path: PathLike) -> Path:
    """Check that ``path`` is free to become a folder of ours: it is absent, or an empty one."""
    target = Path(path).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{path} already exists. Name a new or empty folder.")
    writable_path(target.with_name(uuid.uuid4().hex) if target.exists() else path)
    return target


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder that becomes ``path`` only if the block finishes."""
    target = writable_folder(path)
    scratch = _scratch_beside(target)
    scratch.mkdir()
    try:
        yield scratch
        if target.exists():
            target.rmdir()
        scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch_beside(target: Path) -> Path:
    """An unused name beside ``target``. Old scratch files of killed processes are removed first."""
    for left in target.parent.glob(f".{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):  # Another process may be clearing it too.
            changed = max(path.lstat().st_mtime for path in [left, *left.rglob("*")])
            if time.time() - changed > _STALE_SECONDS:
                (shutil.rmtree if left.is_dir() else os.unlink)(left)
    return target.with_name(f".{uuid.uuid4().hex}.partial")


def printable(name: object) -> str:
    """Text for ``name`` that is valid UTF-8 even if it is a file name in another encoding."""
    return str(name).encode("utf-8", "backslashreplace").decode("utf-8")
