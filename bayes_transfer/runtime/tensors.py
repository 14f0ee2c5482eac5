"""Where Torch tensors live, and how they go into a saved file. Importing this loads Torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch


def choose_device(device: str | None) -> torch.device:
    """The device asked for; by default CUDA, else Apple's MPS, else the CPU."""
    if device is None:
        mps = "mps" if torch.backends.mps.is_available() else "cpu"
        return torch.device("cuda" if torch.cuda.is_available() else mps)
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"Torch cannot use device={device!r} on this machine. Leave it out, or pass 'cpu'."
        ) from error


def optimiser_moments(optimiser: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """What an optimiser remembers of each parameter, by ``index.name``."""
    return {
        f"{index}.{name}": value
        for index, state in optimiser.state_dict()["state"].items()
        for name, value in state.items()
    }


def restore_moments(optimiser: torch.optim.Optimizer, moments: Mapping[str, torch.Tensor]) -> None:
    """The inverse of `optimiser_moments`."""
    state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, value in moments.items():
        index, name = key.split(".")
        state[int(index)][name] = value
    optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(state)})


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}
