"""The files that we write: their formats, and which earlier files each may replace.

An output replaces only a file of its own kind, and a file's kind is told from what it holds.
"""

from __future__ import annotations

import mimetypes
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

FIT, PAGE, TEXT = "a saved fit", "an HTML page", "text"
_WORKBOOK, _PARQUET = "a workbook", "a Parquet table"
# Each format's suffixes, and how its content starts.
_FORMATS: dict[str, tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    FIT: ((".nc", ".nc4", ".netcdf", ".cdf", ".h5", ".hdf5"), (b"\x89hdf",)),
    PAGE: ((".html", ".htm"), (b"<!doctype html", b"<html")),
    TEXT: ((".csv", ".tsv", ".txt"), ()),
    _WORKBOOK: ((".xlsx",), (b"pk\x03\x04",)),
    _PARQUET: ((".parquet",), (b"par1",)),
    "a PNG picture": ((".png",), (b"\x89png",)),
    "an SVG picture": ((".svg",), (b"<?xml", b"<svg")),
    "a PDF document": ((".pdf",), (b"%pdf",)),
}
# The name of the only sheet in our workbooks, and the creator in our plots' metadata.
SHEET, CREATOR = "results", "bayes-transfer, with Matplotlib"

REPORT, PLOT, AUDIT = "a report", "a plot", "an audit sheet"
PHOTO_PREDICTIONS, ROW_PREDICTIONS = "predictions for photos", "predictions for a table"
TEXT_PREDICTIONS = "predictions for texts"
COUNTS, EVALUATION = "counts of classes", "the figures of an evaluation"
EFFECTS, ACCEPTED = "a table of effects", "accepted predictions"
_DATA = "a table of data, or results that have been edited"
# A pattern for the header of each kind of table, in which a tab follows each column's name.
_CLASSES = r"(?:probability_(?P<name>[^\t]*)\tlower_(?P=name)\tupper_(?P=name)\t)+"
_HEADERS = {
    AUDIT: r"(row\t)?[^\t]*\tlabel\t",
    ACCEPTED: r"[^\t]*\tprediction\t(?P<copied>accepted)\t",
    COUNTS: r"(group\t)?class\tmean\tlower\tupper\t(assumes\t)?",
    EVALUATION: r"shots\tclassifier\tmeasure\t((difference_)?(mean|lower|upper)\t){6}versus\t",
    EFFECTS: r"term\t(class\t)?mean\tlower\tupper\t(\w*(_lower|_upper|ratio)\t)*reference\t"
    r"(?P<copied>note\t)?",
    PHOTO_PREDICTIONS: r"image\tprediction\tprobability\tlower\tupper\tcredible_set\tnovelty\t"
    rf"(accepted\t)?{_CLASSES}(error\t)?",
    TEXT_PREDICTIONS: r"(?P<copied>row\t.*?)prediction\tprobability\tlower\tupper\tcredible_set\t"
    rf"novelty\t(accepted\t)?{_CLASSES}",
    ROW_PREDICTIONS: r"row\t(?P<copied>.*?)(task\t)?prediction\t"
    rf"(lower\tupper\t|{_CLASSES})out_of_range\t",
}
# Passages that every report of ours contains.
_OWN_PAGE = (b"\n.caution { background: #fdf3e1;", b"\n<h2>Convergence</h2>")
# Text as `write_table` writes it: numbers and truth values are bare, and all else is quoted.
_OWN_TEXT = re.compile(rb'(\xef\xbb\xbf)?(?:"[^"]*+"|[-\d.,\t\r\n]++|True|False|inf)*+')


def format_by_content(path: Path) -> str | None:
    """The format of an existing file, or None if it is binary and not one of ours."""
    with path.open("rb") as file:
        start = file.read(4096).lower()
    found = (name for name, (_, starts) in _FORMATS.items() if start.startswith(starts))
    return next(found, None if b"\0" in start else TEXT)


def check_suffix(path: Path, written: str) -> None:
    """Refuse a name whose suffix promises another format than ``written``."""
    suffix = path.suffix.lower()
    promised = next((name for name, (suffixes, _) in _FORMATS.items() if suffix in suffixes), None)
    foreign = mimetypes.MimeTypes().guess_type(path.name)[0] or "application/octet-stream"
    if promised != written and (promised or foreign != "application/octet-stream"):
        raise ValueError(
            f"Cannot write {written} to {path.name}, whose suffix stands for another format. End "
            f"the name in {_FORMATS[written][0][0]}."
        )


def check_replaceable(path: Path, kind: str) -> None:
    """Refuse to write ``kind`` over anything but an earlier output of that kind.

    An audit sheet is never replaced, since someone may be filling it in.
    """
    if not (path.is_file() and path.stat().st_size):
        return
    if (found := kind_of(path)) == AUDIT:
        raise ValueError(
            f"{path.name} already exists, and is an audit sheet or a table of labels, which may "
            "have been filled in. Choose another name."
        )
    if found != kind:
        raise ValueError(
            f"{path.name} already exists, and holds {found}. Writing {kind} there would lose it. "
            "Choose another name, or remove that file first."
        )


def kind_of(path: Path) -> str:
    """The kind of output that a file holds, or else words that say what it holds instead."""
    form = format_by_content(path)
    if form in (TEXT, _WORKBOOK, _PARQUET):
        return _kind_of_table(path, form)
    if form == FIT:
        return "another program's netCDF data" if saved_class(path) == "" else FIT
    if form == PAGE:
        page = path.read_bytes()
        return REPORT if all(part in page for part in _OWN_PAGE) else "a page that is not a report"
    if form is None:
        return "another program's data"
    return PLOT if CREATOR.encode() in path.read_bytes() else f"{form} from elsewhere"


def saved_class(path: Path) -> str | None:
    """The class that a saved fit names, "" for another program's file, or None if it is damaged."""
    import h5py

    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        header = {key: file.attrs.get(key, "") for key in ("format", "kind")}
        text = {k: v.decode() if isinstance(v, bytes) else str(v) for k, v in header.items()}
        return text["kind"] if text["format"] == "bayes-transfer" else ""
    return None


def _kind_of_table(path: Path, form: str) -> str:
    """A table counts as our output only if it has exactly our columns and shows no edits.

    Otherwise it is the user's data, which must not be overwritten.
    """
    import pandas as pd

    try:
        if form == _WORKBOOK:
            with pd.ExcelFile(path, "openpyxl") as book:
                if book.sheet_names != [SHEET]:
                    return "sheets that would be lost"
                # Our sheets do not record their size. One that does was saved by another program.
                as_written = book.book[SHEET].max_row is None
                table = pd.read_excel(book, dtype=str, na_filter=False)
        elif form == _PARQUET:
            table, as_written = pd.read_parquet(path).astype("str").fillna(""), True
        else:
            text = path.read_bytes()
            separator = "\t" if b"\t" in text[:12] else ","
            table = pd.read_csv(path, sep=separator, dtype=str, na_filter=False)
            as_written = bool(_OWN_TEXT.fullmatch(text))
    except Exception:  # Each reader reports a file that is not its own through other types.
        return _DATA
    header = "".join(f"{name}\t" for name in table.columns)
    for kind, columns in _HEADERS.items():
        if match := re.fullmatch(columns, header, re.DOTALL):
            # Some edits cannot be seen in the cells: a new column among those copied from the
            # input, or a workbook's comments and colours. Such a file must be exactly as written.
            hidden = match.groupdict().get("copied") or form == _WORKBOOK
            intact = (as_written or not hidden) and _has_own_rows(table, kind)
            return kind if intact or kind == AUDIT else _DATA
    return _DATA


def _has_own_rows(table: pd.DataFrame, kind: str) -> bool:
    """Whether no row has been added to the results, and no sample's prediction corrected."""
    if table.index.dtype.kind != "i":  # pandas makes an index of rows that outrun the header.
        return False
    if kind in (PHOTO_PREDICTIONS, TEXT_PREDICTIONS):
        predicted, sets = (table[name].str.lstrip("'") for name in ("prediction", "credible_set"))
        agreed = (f"{s} | ".startswith(f"{p} | ") for p, s in zip(predicted, sets, strict=True))
        if not all(agreed):
            return False
    if kind == PHOTO_PREDICTIONS:
        return bool(table.iloc[:, 1:].ne("").any(axis="columns").all())
    if kind in (ROW_PREDICTIONS, TEXT_PREDICTIONS):
        return bool(table["row"].str.isdecimal().all())
    filled = table["reference"] if kind == EFFECTS else table.iloc[:, -1]
    return bool(filled.ne("").all())
