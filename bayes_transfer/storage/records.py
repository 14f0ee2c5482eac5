"""What a file holds, and the way between that and a record of arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import xarray as xr


@dataclass(frozen=True)
class Saved:
    """The kind of object, its settings as JSON, and its arrays by group.

    ``folder`` is that of the file that it was read from.
    """

    kind: str
    settings: dict[str, Any]
    groups: dict[str, xr.Dataset]
    folder: Path = field(default_factory=Path)

    def below(self, folder: str) -> dict[str, xr.Dataset]:
        """The groups in ``folder``, by their names within it."""
        inside = {name: g for name, g in self.groups.items() if name.startswith(f"{folder}/")}
        return {name.removeprefix(f"{folder}/"): group for name, group in inside.items()}

    def tree(self, folder: str = "idata") -> xr.DataTree:
        """The inverse of `folder_of`."""
        return xr.DataTree.from_dict(self.below(folder))

    @staticmethod
    def folder_of(tree: xr.DataTree, folder: str = "idata") -> dict[str, xr.Dataset]:
        """The groups of ``tree``, named as in ``folder``."""
        return {f"{folder}/{name}": node.to_dataset() for name, node in tree.children.items()}


def pack(record: object) -> xr.Dataset:
    """A dataclass of arrays, numbers, dicts of arrays and more such dataclasses, as one group.

    A variable is named by the path of fields that leads to it, and must be in its kind's schema.
    A field that is renamed keeps its name in files with ``field(metadata={"stored": name})``. One
    that is None is left out.
    """

    def leaves(value: object, path: str) -> Iterator[tuple[str, np.ndarray]]:
        if is_dataclass(value):
            value = {stored: getattr(value, name) for name, stored in _stored_names(value).items()}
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
        hints, names = get_type_hints(kind), _stored_names(kind).items()
        return kind(**{k: unpack(hints[k], group, f"{path}{stored}.") for k, stored in names})
    if get_origin(kind) is dict:
        inside = [name for name in map(str, group) if name.startswith(path)]
        return {name.removeprefix(path): group[name].to_numpy() for name in inside}
    values = group[path[:-1]].to_numpy()
    return values if kind is np.ndarray else kind(values)


def _stored_names(record: Any) -> dict[str, str]:
    return {each.name: each.metadata.get("stored", each.name) for each in fields(record)}
