"""One versioned file format for every fitted object: netCDF-4 arrays and JSON, and no pickle.

The files in ``schemas/`` list what each kind may hold. A layout there names its ``kinds``, each
with the module of its class if `bayes_transfer.load` restores it. ``holds`` maps a prefix to the
names that may follow it, with ``*`` as a wildcard. An array is named ``group/variable``, and a
setting ``key`` or ``key.key``.
"""

import hashlib
import json
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.runtime.files import PathLike, atomic_write
from bayes_transfer.storage.migrations import migrate
from bayes_transfer.storage.records import Saved

FORMAT = "bayes-transfer"
FORMAT_VERSION = 5


def write(path: PathLike, saved: Saved) -> None:
    """Write the file whole, or leave whatever was at ``path`` untouched.

    What the schema does not list is refused, so renaming a field cannot change the format unseen.
    """
    if strangers := unlisted(saved):
        raise LookupError(f"The schema of a {saved.kind} does not list {strangers}.")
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
    """Read a file that holds one of ``kinds``, and bring it to the present format."""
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
        saved = Saved(header["kind"], json.loads(header["settings"]), groups)
        return replace(migrate(saved, int(header["format_version"])), folder=file.parent)


@contextmanager
def complete(path: PathLike) -> Iterator[None]:
    """Report a part that is missing from the file as damage to it."""
    try:
        yield
    except KeyError as error:
        raise _damaged(path) from error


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


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"Cannot save a setting of type {type(value).__name__}.")


def homes() -> dict[str, str]:
    """The module of each kind of object that can be restored."""
    return {kind: home for kind, layout in _layouts().items() if (home := layout["kinds"][kind])}


def unlisted(saved: Saved) -> list[str]:
    """Whatever ``saved`` holds that its kind's schema does not list."""
    entries = [f"{name}/{variable}" for name, group in saved.groups.items() for variable in group]
    for key, value in saved.settings.items():
        if isinstance(value, dict):
            entries += [f"{key}.{inner}" for inner in value]
        elif value is not None:
            entries.append(key)
    holds = _layouts()[saved.kind]["holds"].items()
    listed = [prefix + name for prefix, names in holds for name in names.split()]
    return [entry for entry in entries if not any(fnmatchcase(entry, p) for p in listed)]


@cache
def _layouts() -> dict[str, Any]:
    files = sorted(Path(__file__).with_name("schemas").glob("*.toml"))
    layouts = [each for file in files for each in tomllib.loads(file.read_text("utf-8"))["layout"]]
    return {kind: layout for layout in layouts for kind in layout["kinds"]}
