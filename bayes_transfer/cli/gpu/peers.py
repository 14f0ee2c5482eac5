"""What a user would run without this package, for the GPU check to time."""

from __future__ import annotations

import os
import time
from pathlib import Path

import numpy as np
import xarray as xr

from bayes_transfer.inference.compiling.devices import choose_device
from bayes_transfer.inference.deferred import pm

# Of each variable, this many evenly spaced elements count towards the least effective sample size.
_ELEMENTS = 200


def least_ess(idata: xr.DataTree, names: list[str]) -> float:
    """The least bulk effective sample size among the named variables."""
    import arviz as az

    sizes = []
    for name in names:
        draws = idata["posterior"][name].to_numpy()
        flat = draws.reshape(*draws.shape[:2], -1)
        chosen = flat[..., :: -(-flat.shape[2] // _ELEMENTS)]
        sizes.append(az.ess(xr.Dataset({name: (("chain", "draw", "element"), chosen)}))[name].min())
    return float(np.min(sizes))


def numpyro_sample(model: pm.Model, device: str, draws: int) -> tuple[xr.DataTree, float]:
    """Four vectorised chains of NumPyro's NUTS through ``pm.sample``, and their seconds."""
    import jax

    start = time.perf_counter()
    with jax.default_device(choose_device(device, large=True)):
        idata = pm.sample(
            draws,
            tune=draws,
            chains=4,
            model=model,
            var_names=[variable.name for variable in model.free_RVs],
            nuts_sampler="numpyro",
            nuts={"chain_method": "vectorized"},
            compute_convergence_checks=False,
            progressbar=False,
            random_seed=0,
        )
    return idata, time.perf_counter() - start


def data_loader_seconds(folder: Path, device: str, most_workers: int) -> float:
    """The seconds that resnet18 takes for a second pass over the images in a folder's subfolders.

    The loop has worker processes and channels-last batches of 64, and on CUDA pinned memory and
    half precision. The weights are random, which does not change the time.
    """
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    network = timm.create_model("resnet18", num_classes=0).eval()
    network.to(device, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    workers, cuda = min(most_workers, os.cpu_count() or 1), device.startswith("cuda")
    loader = torch.utils.data.DataLoader(
        ImageFolder(folder, transform),
        batch_size=64,
        num_workers=workers,
        pin_memory=cuda,
        persistent_workers=workers > 0,
        multiprocessing_context="spawn" if workers else None,  # A fork after JAX hangs.
    )
    with torch.inference_mode(), torch.autocast("cuda", enabled=cuda):
        for _ in range(2):
            start = time.perf_counter()
            features = [
                network(batch.to(device, non_blocking=cuda, memory_format=torch.channels_last))
                for batch, _ in loader
            ]
            torch.cat(features).cpu()  # Waits for the device.
    return time.perf_counter() - start
