"""The formats of the files that we write, and which files they may replace."""

from __future__ import annotations

import mimetypes
from contextlib import suppress
from pathlib import Path

FIT, REPORT, TEXT = "a saved fit", "an HTML page", "text"
# Each format's suffixes, and how its content starts.
_FORMATS: dict[str, tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    FIT: ((".nc", ".nc4", ".netcdf", ".cdf", ".h5", ".hdf5"), (b"\x89hdf",)),
    REPORT: ((".html", ".htm"), (b"<!doctype html", b"<html")),
    TEXT: ((".csv", ".tsv", ".txt"), ()),
    "a workbook": ((".xlsx",), (b"pk\x03\x04",)),
    "a Parquet table": ((".parquet",), (b"par1",)),
    "a PNG picture": ((".png",), (b"\x89png",)),
    "an SVG picture": ((".svg",), (b"<?xml", b"<svg")),
    "a PDF document": ((".pdf",), (b"%pdf",)),
}
_PLOTS = (".png", ".svg", ".pdf")


def format_by_suffix(path: Path) -> str | None:
    """The format that the suffix promises, if it is one of ours."""
    suffix = path.suffix.lower()
    return next((name for name, (suffixes, _) in _FORMATS.items() if suffix in suffixes), None)


def format_by_content(path: Path) -> str | None:
    """The format of an existing file, or None if it is binary and not one of ours."""
    with path.open("rb") as file:
        start = file.read(4096).lower()
    found = (name for name, (_, starts) in _FORMATS.items() if start.startswith(starts))
    return next(found, None if b"\0" in start else TEXT)


def saved_kind(path: Path) -> str | None:
    """The class that a saved fit names, "" for another program's file, or None if it is damaged."""
    import h5py

    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        header = {key: file.attrs.get(key, "") for key in ("format", "kind")}
        text = {k: v.decode() if isinstance(v, bytes) else str(v) for k, v in header.items()}
        return text["kind"] if text["format"] == "bayes-transfer" else ""
    return None


def check_format(path: Path, written: str) -> None:
    """Refuse a name whose suffix promises another format, or a file that holds something else."""
    suffixes, promised = _FORMATS[written][0], format_by_suffix(path)
    foreign = mimetypes.MimeTypes().guess_type(path.name)[0] or "application/octet-stream"
    if promised != written and (promised or foreign != "application/octet-stream"):
        raise ValueError(
            f"Cannot write {written} to {path.name}, whose suffix stands for another format. End "
            f"the name in {suffixes[0]}."
        )
    if not (path.is_file() and path.stat().st_size):
        return
    found = format_by_content(path)
    if found == written == FIT:
        alike = saved_kind(path) != ""
    elif found == written and suffixes[0] in _PLOTS:
        alike = b"Matplotlib" in path.read_bytes()
    elif found == written == TEXT and not promised:
        alike = path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(b'"')
    else:
        alike = found == written or (found == TEXT and promised == written)
    if not alike:
        raise ValueError(
            f"{path.name} already exists, and is not the kind of file that is being written. "
            "Choose another name, or remove that file first."
        )
