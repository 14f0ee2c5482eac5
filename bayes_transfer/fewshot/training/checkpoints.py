"""Checkpoints: a saved `BaseNetwork`, with the optimiser's state and the run's settings added."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from bayes_transfer import storage
from bayes_transfer.fewshot.training.networks import BaseNetwork, pack_tensors, unpack_tensors
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.tensors import optimiser_moments, restore_moments


def write(
    path: PathLike, network: BaseNetwork, optimiser: torch.optim.Optimizer, run: dict[str, Any]
) -> None:
    """Replace the checkpoint in one step, so that a kill leaves the last one whole."""
    saved = network._to_saved()
    groups = {**saved.groups, "optimiser": pack_tensors(optimiser_moments(optimiser))}
    storage.write(path, replace(saved, settings={**saved.settings, "run": run}, groups=groups))


def resume(
    path: PathLike, network: BaseNetwork, optimiser: torch.optim.Optimizer, run: dict[str, Any]
) -> int:
    """Load the checkpoint of this ``run``, and return its seed. A seed of None matches any."""
    saved = storage.read(path, kinds=["BaseNetwork"])
    earlier = saved.settings.get("run", {})
    storage.check_same_run(path, earlier, run)
    with storage.complete(path):
        network.load_state_dict(unpack_tensors(saved.groups["state"]))
        network.history_ = saved.settings["history"]
        restore_moments(optimiser, unpack_tensors(saved.groups["optimiser"]))
        return earlier["random_state"]
