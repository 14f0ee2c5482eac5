"""Pair targets, labels and sites with their rows or files: by name wherever both have names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sized
from pathlib import Path, PurePosixPath
from typing import Any, cast
from urllib.parse import unquote

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data.columns import is_dask, label
from bayes_transfer.data.images.finding import IMAGE_SUFFIX, ImageSet
from bayes_transfer.data.texts import Gaps, TextSet
from bayes_transfer.runtime.files import printable
from bayes_transfer.runtime.notices import warn

_HEADINGS = {
    "y": ("label", "class", "y", "choice"),
    "audit": ("audit", "label", "class", "choice"),
    "by": ("group", "site"),
}
_ABSOLUTE = re.compile(r"\s*([/\\~]|\.\.|\w+:[/\\])")
# What Label Studio puts before a file's name, and the apostrophe that guards a cell of a CSV file.
_SERVED = re.compile(r".*upload/\d+/[0-9a-f]{8}-|.*\?d=|^'")


def paired(
    values: object,
    rows: object,
    what: str,
    *,
    optional: bool = False,
    strict: bool = False,
    absent: object = None,
) -> Any:
    """``values`` in the order of ``rows``. Plain arrays and lists come back as they are.

    Parameters
    ----------
    values
        A Series, a mapping or a table of file and label, or anything that is paired by position.
    rows
        An `ImageSet`, a `TextSet`, a `FeatureTable`, or a table as the user gave it. The values
        of empty texts are left out.
    what
        The argument's name, for messages.
    optional
        Whether a file that ``values`` does not name gets ``absent``, rather than being refused.
    strict
        Whether a name is refused that is none of the files, or that several rows have.
    """
    if values is None or isinstance(values, str):
        return values
    if isinstance(gaps := getattr(rows, "gaps", None), Gaps):  # A table may have such a column.
        values = paired(values, gaps.rows, what, optional=optional, strict=strict, absent=absent)
        return gaps.without(values, what)
    if is_dask(values):
        values = values.compute()
    elif isinstance(values, xr.DataArray) and values.ndim == 1 and values.indexes:
        values = values.to_series()
    files, index = _files(rows), _index(rows)
    if isinstance(values, Mapping):
        values = pd.Series(list(values.values()), list(values), dtype=object)
        if files is not None:
            return _by_file(values, files, what, optional, strict, absent)
        index = pd.RangeIndex(len(cast("Sized", rows))) if index is None else index
        return _look_up(values, index, what, optional, strict, absent)
    listed = isinstance(rows, ImageSet) and rows.listed
    if isinstance(values, pd.DataFrame) and values.shape[1] > 1 and files is not None:
        return _by_file(_file_column(values, files, what), files, what, optional, strict, absent)
    if isinstance(values, pd.Series | pd.DataFrame) and values.shape[1:] in ((), (1,)):
        same = index is not None and values.index.equals(index)
        if files is not None and not same and not _is_default(values.index):
            column = values if values.ndim == 1 else values.iloc[:, 0]
            numbered = values.index.dtype.kind in "iu"
            if listed or (not numbered and (_match(values.index, files) >= 0).any()):
                return _by_file(column, files, what, optional, strict, absent)
        if index is not None:
            return by_index(values, index, what)
    if isinstance(rows, ImageSet) and listed:
        raise ValueError(
            f"{what} does not say which file each of its entries belongs to, and a folder has no "
            f"order of its own. Pass a dict such as {{{str(rows.names[0])!r}: ...}}, a Series "
            "indexed by file name or a table of file and label; or pass the images as a list of "
            f"paths in the order of {what}."
        )
    return values


def by_index(
    values: pd.Series | pd.DataFrame, index: pd.Index, what: str, *, strict: bool = False
) -> pd.Series | pd.DataFrame:
    """A Series or frame in the order of ``index``.

    An index of 0, 1, 2, ... is ambiguous: it may name the rows, or it may have been reset. If the
    other index has the same numbers in another order, that is an error. If it has other names, the
    rows are paired by position. With ``strict``, nothing is paired by position.
    """
    own = values.index
    if own.equals(index):
        return values
    shared = np.zeros(len(index), bool) if own.nlevels != index.nlevels else index.isin(own)
    if len(own) != len(index):
        if own.is_unique and shared.all() and len(index) and not _is_default(index):
            return values.loc[index]
        if not strict:
            return values  # The caller names the two lengths.
    elif _is_default(own) or _is_default(index):
        if not (strict or (shared.all() and index.is_unique)):
            return values
    elif own.is_unique and shared.all():
        return values.loc[index]
    elif not (strict or shared.any()):
        return values
    if strict:
        raise ValueError(
            f"The partitions of {what} do not hold the same rows as those of X. Make {what} a "
            "column of X, and pass that column's name."
        )
    row = int(np.argmax(own.to_flat_index().to_numpy() != index.to_flat_index().to_numpy()))
    raise ValueError(
        f"The index of {what} differs from that of X: at position {row} it has {own[row]}, and X "
        f"has {index[row]}. Pass {what}.loc[X.index] to pair the rows by index, or "
        f"{what}.to_numpy() to pair them by position."
    )


def _is_default(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and not index.name and index.equals(pd.RangeIndex(len(index)))


def _index(rows: object) -> pd.Index | None:
    if isinstance(rows, xr.DataArray):
        return rows.indexes.get("sample" if "sample" in rows.dims else rows.dims[0])
    index = getattr(rows, "index", None)
    return index if isinstance(index, pd.Index) else None


def _files(rows: object) -> list[str] | None:
    """Each row's path, if the rows are image files or features indexed by file name; else None."""
    if isinstance(rows, ImageSet):
        paths = [source for source in rows.sources if isinstance(source, Path)]
        return [_path(path.absolute()) for path in paths] if len(paths) == len(rows) else None
    index = None if isinstance(rows, pd.DataFrame | pd.Series | TextSet) else _index(rows)
    return None if index is None or index.inferred_type != "string" else [*map(_path, index)]


def _path(name: object) -> str:
    text = printable(name if isinstance(name, str | os.PathLike) else label(name))
    text = unicodedata.normalize("NFC", text.strip()).replace("\\", "/")
    return PurePosixPath(text).as_posix().lstrip("/")


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _loosely(path: str) -> str:
    """A path without what labelling tools change: capitals, spaces, escapes and .jpeg for .jpg."""
    return _SERVED.sub("", unquote(path)).casefold().replace(" ", "_").replace(".jpeg", ".jpg")


def _by_ending(names: Mapping[int, str], files: list[str]) -> np.ndarray:
    """For each file, the key of the one name that shares the longest ending with it, or -1.

    One of the two paths must end with the other. A name may lack the suffix.
    """
    whole, endings = defaultdict(list), defaultdict(list)
    for key, name in names.items():
        whole[name].append(key)
        for tail in _tails(name):
            endings[tail].append(key)

    def find(file: str) -> int:
        tails = (*_tails(file), *_tails(os.path.splitext(file)[0]))  # noqa: PTH122
        fitting = (whole.get(file), endings.get(file), *map(whole.get, tails))
        return next((keys[0] if len(keys) == 1 else -1 for keys in fitting if keys), -1)

    return np.array([find(file) for file in files], int)


def _match(names: Collection[object], files: list[str]) -> np.ndarray:
    """For each file, the position of its name or -1, matched exactly or else `_loosely`.

    An absolute path that does not exist was written on another machine. Such paths are matched by
    dropping leading folders from the files' paths, one at a time, until one of them fits.
    """
    places, loose = _by_ending(dict(enumerate(map(_path, names))), files), [*map(_loosely, files)]
    given, used = pd.Series([*names], dtype=object), places[places >= 0]
    rest = given.drop(used).map(_path).map(_loosely)
    places = np.where(places < 0, _by_ending(rest.to_dict(), loose), places)
    left = given.drop(places[places >= 0]).map(str).items()
    moved = {i: rest[i] for i, name in left if _ABSOLUTE.match(name) and not os.path.exists(name)}  # noqa: PTH110
    for above in range(1, len(Path(os.path.commonpath([Path(f).parent for f in loose])).parts) + 1):
        if moved and (found := _by_ending(moved, [_tails(f)[above] for f in loose])).max() >= 0:
            return np.where(places < 0, found, places)
    return places


def _by_file(
    values: pd.Series, files: list[str], what: str, optional: bool, strict: bool, absent: object
) -> pd.Series:
    """``values``, which are indexed by file name, in the order of ``files``."""
    entries = pd.DataFrame({"file": [*map(_path, values.index)], "value": values.to_numpy()})
    values, names = values[~entries.duplicated().to_numpy()], entries.drop_duplicates()["file"]
    if (twice := names[names.duplicated()]).size:
        raise ValueError(f"{what} gives {twice.iloc[0]!r} two different values. Keep one of them.")
    places = _match(values.index, files)
    claimed = pd.Series(places, files)[lambda place: (place >= 0) & ~place.index.duplicated()]
    if (repeated := claimed[claimed.duplicated()]).size:
        raise ValueError(
            f"{names.iloc[repeated.iloc[0]]!r} in {what} fits several files, such as "
            f"{_tails(repeated.index[0])[-2:][0]!r}. Name each with its subfolder and suffix."
        )
    lacking = [_tails(file)[-1] for file, place in zip(files, places, strict=True) if place < 0]
    if lacking and (not optional or (len(lacking) == len(files) and len(values))):
        raise ValueError(
            f"{what} has no entry for {len(lacking):,} of the {len(files):,} files, such as "
            f"{lacking[:5]}; its own names are such as {names[:3].tolist()}. Correct the names, "
            "or add the entries."
        )
    if unused := sorted(set(names) - set(names.iloc[claimed])):
        text = f"{what} has {len(unused):,} name(s) that fit no one image, such as {unused[:5]}."
        if strict:
            raise ValueError(f"{text} Correct those names, or remove their entries.")
        warn(f"{text} Those entries are not used.")
    return _taken(values, places, absent)


def _look_up(
    values: pd.Series, index: pd.Index, what: str, optional: bool, strict: bool, absent: object
) -> pd.Series:
    places = values.index.get_indexer(index)
    if strict and (twice := index[index.duplicated() & (places >= 0)]).size:
        raise ValueError(f"{what} names {twice[0]!r}, as are several samples. Rename those.")
    if optional and len(strangers := values.index[~values.index.isin(index)]):
        raise ValueError(
            f"{what} names {len(strangers):,} row(s) that are not among the samples, such as "
            f"{strangers[:5].tolist()}; those are such as {index[:5].tolist()}. Use their names."
        )
    if (places < 0).any() and not optional:
        raise ValueError(
            f"{what} has no entry for the rows {index[places < 0][:5].tolist()}; its keys are such "
            f"as {values.index[:5].tolist()}. Use the rows' names, or pass one value per row."
        )
    return _taken(values, places, absent)


def _taken(values: pd.Series, places: np.ndarray, absent: object) -> pd.Series:
    if (places < 0).any():
        return pd.Series(np.array([*values, absent], object)[places], dtype=object)
    return values.iloc[places].reset_index(drop=True)


def _file_column(table: pd.DataFrame, files: list[str], what: str) -> pd.Series:
    """The labels in a table of files and labels, as a Series indexed by file name.

    The column of files is the one that names most ``files``. The line that was read as the header
    is numbered -1 here, since it may really be a title or the first file's row. The true header is
    taken to be the fullest line above the first file.
    """
    headings = _HEADINGS.get(what, (what,))
    top = [re.sub(r"^Unnamed: \d+$", "", x) if isinstance(x, str) else "" for x in table.columns]
    lines = pd.DataFrame([top, *table.to_numpy(object)], range(-1, len(table)), dtype=object)
    text = lines.map(label, na_action="ignore").fillna("")
    suffixed = text.map(IMAGE_SUFFIX.search).notna()
    candidates = text.loc[:, suffixed.any()] if suffixed.any(axis=None) else text
    named = candidates.apply(lambda names: np.isin(range(len(names)), _match(names, files)))
    key, *rivals = named.sum().nlargest(1, keep="all").index
    start = (suffixed if suffixed[key].any() else named)[key].idxmax()
    fullness = (text != "").sum(axis=1) + text.map(str.lower).isin(headings).any(axis=1)
    first = fullness.loc[: start - 1].idxmax() + 1 if start >= 0 else -1
    header, rows = text.reindex([first - 1], fill_value="").iloc[0], text.loc[first:]
    filled = rows.drop(columns=key) != ""
    others = [c for c in filled if header[c]] or [c for c in filled if filled[c].any()]
    chosen = others if len(others) == 1 else [c for c in others if header[c].lower() in headings]
    if len(chosen) != 1 or (rivals and not suffixed[key].any()):
        raise ValueError(
            f"{what} has the columns {text.loc[max(first - 1, -1)][:20].tolist()}. Give it one of "
            f"file names, such as {_tails(files[0])[-1]!r}, and one called {headings[0]!r}."
        )
    values, given = rows[chosen[0]], filled[chosen[0]]
    for c in filled.columns[filled.any() & ~filled[given].any()]:
        if not given.any() or rows[c].isin(values[given]).any():
            raise ValueError(
                f"In {what}, the column {header[c] or c + 1!r} is filled in where "
                f"{header[chosen[0]]!r} is empty. Move its entries there, if they are the labels."
            )
    values = values.where(given) if first < 0 else table.iloc[first:, chosen[0]]
    return values.set_axis(rows[key])[(given | (rows[key] != "")).to_numpy()]
