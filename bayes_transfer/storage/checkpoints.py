"""Torch modules and optimisers in saved files, and checkpoints. Importing this loads Torch."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xarray as xr

from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.types import Seed
from bayes_transfer.storage import files
from bayes_transfer.storage.records import Saved, pack, unpack

type Stateful = torch.nn.Module | torch.optim.Optimizer | Mapping[str, torch.Tensor]


class Checkpoint:
    """The file from which a training run resumes. Without a ``path``, nothing is read or written.

    It holds no random state, since every step of a run draws from a seed of its own.
    """

    def __init__(self, path: PathLike | None, kind: str) -> None:
        self.path, self.kind = None if path is None else writable_path(path), kind
        self.saved = files.read(self.path, [kind]) if self.path and self.path.exists() else None
        self.run: dict[str, Any] = (self.saved and self.saved.settings.get("run")) or {}

    def seed(self, fresh: int, random_state: Seed) -> int:
        """``fresh``, unless the user gave no integer and there is an earlier run to continue."""
        return fresh if isinstance(random_state, Integral) else self.run.get("random_state", fresh)

    def resume(
        self, run: dict[str, Any], parts: Mapping[str, Stateful], may_differ: Collection[str] = ()
    ) -> dict[str, Any]:
        """Load ``parts`` from the groups of their names, and return the settings last written.

        ``run`` holds all that the result depends on, and the file of any other run is refused.
        """
        changed = [key for key in run if key not in may_differ and self.run.get(key) != run[key]]
        self.run, self.parts = run, parts
        if self.path is None or self.saved is None:
            return {}
        if changed:
            raise ValueError(
                f"{self.path} is not a checkpoint of this run: it differs in {', '.join(changed)}. "
                "Use the earlier settings to resume it, or another file to start afresh."
            )
        with files.complete(self.path):
            for name, part in parts.items():
                load_state(part, self.saved.groups[name])
        return self.saved.settings

    def write(self, settings: dict[str, Any]) -> None:
        """Replace the file with the present state of the parts that `resume` was given."""
        if self.path is not None:
            groups = {name: pack_state(part) for name, part in self.parts.items()}
            files.write(self.path, Saved(self.kind, settings | {"run": self.run}, groups))


def pack_state(part: Stateful) -> xr.Dataset:
    """A module's weights and buffers, an optimiser's moments as ``index.name``, or tensors."""
    if isinstance(part, torch.optim.Optimizer):
        moments = part.state_dict()["state"].items()
        part = {f"{index}.{name}": value for index, own in moments for name, value in own.items()}
    elif isinstance(part, torch.nn.Module):
        part = part.state_dict()
    return pack({name: tensor.numpy(force=True).copy() for name, tensor in part.items()})


def load_state(part: Stateful, group: xr.Dataset) -> None:
    """The inverse of `pack_state`, in place."""
    tensors = {k: torch.tensor(v) for k, v in unpack(dict[str, np.ndarray], group).items()}
    if isinstance(part, torch.optim.Optimizer):
        moments: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            index, name = key.split(".")
            moments[int(index)][name] = value
        part.load_state_dict({**part.state_dict(), "state": dict(moments)})
    elif isinstance(part, torch.nn.Module):
        part.load_state_dict(tensors)
    else:
        for name, tensor in part.items():
            tensor.copy_(tensors[name])
