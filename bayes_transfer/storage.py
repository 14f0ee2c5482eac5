"""One versioned file format for every fitted object: netCDF-4 arrays and JSON, and no pickle."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from numbers import Integral
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import xarray as xr

from bayes_transfer.runtime.files import PathLike, atomic_write

FORMAT = "bayes-transfer"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Saved:
    """What a file holds: the kind of object, its settings as JSON, and its arrays by group."""

    kind: str
    settings: dict[str, Any]
    groups: dict[str, xr.Dataset]


def write(path: PathLike, saved: Saved) -> None:
    """Write the file whole, or leave whatever was at ``path`` untouched."""
    settings = json.dumps(saved.settings, default=_plain)
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "kind": saved.kind,
        "settings": settings,
        "checksum": _checksum(settings, saved.groups),
    }
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=header), **saved.groups})
    with atomic_write(path) as scratch:
        tree.to_netcdf(scratch, engine="h5netcdf")


def read(path: PathLike, kinds: Collection[str]) -> Saved:
    """Read a file that holds one of ``kinds``."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    try:
        with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort") as opened:
            header = dict(opened.attrs)
            known = header.get("format") == FORMAT and header["format_version"] <= FORMAT_VERSION
            nodes = [node for node in opened.subtree if known and not node.is_root]
            groups = {n.path[1:]: n.to_dataset(inherit=False).load() for n in nodes if n.has_data}
    except PermissionError:
        raise
    except Exception as error:  # HDF5 reports damage through many exception types.
        raise _damaged(path) from error
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} was not saved by bayes-transfer. Pass a file that `save` wrote.")
    if not known or header.get("kind") not in kinds:
        raise ValueError(
            f"{path} holds a {header.get('kind')} in format {header['format_version']}, which this "
            f"release cannot load (it reads {', '.join(kinds)}, up to format {FORMAT_VERSION}). "
            "If a newer release wrote it, upgrade bayes-transfer."
        )
    with complete(path):
        if header["checksum"] != _checksum(header["settings"], groups):
            raise _damaged(path)
        return Saved(header["kind"], json.loads(header["settings"]), groups)


@contextmanager
def complete(path: PathLike) -> Iterator[None]:
    """Report a part that is missing from the file as damage to it."""
    try:
        yield
    except KeyError as error:
        raise _damaged(path) from error


def parameters(estimator: Any) -> dict[str, Any]:
    """An estimator's own arguments. A ``random_state`` that is no number has been used up."""
    given = estimator.get_params(deep=False)
    if not isinstance(given.get("random_state", 0), Integral):
        given["random_state"] = None
    return given


def check_same_run(path: PathLike, earlier: dict[str, Any] | None, run: dict[str, Any]) -> None:
    """Refuse a checkpoint whose ``earlier`` run differs from ``run``. None matches anything."""
    earlier = earlier or {}
    if changed := [k for k, value in run.items() if value is not None and earlier.get(k) != value]:
        raise ValueError(
            f"{path} is not a checkpoint of this run: it differs in {', '.join(changed)}. "
            "Use the earlier settings to resume it, or another file to start afresh."
        )


def pack(record: Any) -> xr.Dataset:
    """A dataclass of arrays, numbers, dicts of arrays and more such dataclasses, as one group.

    Variables are named by the path of fields that leads to them, so field names are part of the
    file format. A field that is None is left out, and may be missing from older files.
    """

    def leaves(value: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, dict):
            for name, child in value.items():
                yield from leaves(child, f"{path}{name}.")
        elif value is not None:
            yield path[:-1], np.asarray(value)

    return xr.Dataset(
        {name: ([f"{name}_{i}" for i in range(a.ndim)], a) for name, a in leaves(record, "")}
    )


def unpack(kind: Any, group: xr.Dataset, path: str = "") -> Any:
    """The inverse of `pack`, for a dataclass of type ``kind``."""
    if NoneType in get_args(kind):
        present = any(f"{name}.".startswith(path) for name in group)
        return unpack(get_args(kind)[0], group, path) if present else None
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind).items()
        return kind(**{name: unpack(hint, group, f"{path}{name}.") for name, hint in hints})
    if get_origin(kind) is dict:
        names = [name for name in map(str, group) if name.startswith(path)]
        return {name.removeprefix(path): group[name].to_numpy() for name in names}
    values = group[path[:-1]].to_numpy()
    return values if kind is np.ndarray else kind(values)


def _damaged(path: PathLike) -> ValueError:
    return ValueError(
        f"{path} is truncated, damaged or not a bayes-transfer file. "
        "Copy it again from its source, or fit and save again."
    )


def _checksum(settings: str, groups: dict[str, xr.Dataset]) -> str:
    """A digest of the settings and of every floating-point array, which HDF5 does not guard."""
    digest = hashlib.sha256(settings.encode())
    for _, group in sorted(groups.items()):
        for name in sorted(group.data_vars, key=str):
            if (values := group[name].to_numpy()).dtype.kind == "f":
                digest.update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")))
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"Cannot save a setting of type {type(value).__name__}.")
