"""The jobs of the GPU check, and the peers that it times beside two of them."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from PIL import Image
from scipy import special
from sklearn.datasets import load_digits, load_sample_image

import bayes_transfer as bt
from bayes_transfer.inference.compiling.devices import choose_device
from bayes_transfer.inference.deferred import pm
from bayes_transfer.runtime.types import TableLike

type _Fit = bt.FewShotClassifier | bt.InvariantRegressor

# Of each variable, this many evenly spaced elements count towards the least effective sample size.
_ELEMENTS = 200


@dataclass(frozen=True)
class Job[Result]:
    """A computation on simulated data, which is ``run`` given a device and a seed.

    Two runs agree if their ``gap`` is at most ``limit``, which is measured in ``unit``. Where a
    device has random numbers of its own, the runs get different seeds and must agree within Monte
    Carlo error. Other jobs ignore the seed, and must agree within accumulated rounding error.
    ``beside_peer`` compares a run's speed with another library's, given device, result and seconds.
    """

    run: Callable[[str, int], Result]
    gap: Callable[[Result, Result], float]
    limit: float
    unit: str
    beside_peer: Callable[[str, Result, float], str] | None = None


def _sampler(inference: str, quick: bool, folder: Path) -> Job:
    """A logistic regression. The gap is the largest z-score of a posterior mean or deviation."""
    import arviz as az

    rng = np.random.default_rng(0)
    rows, columns = (200, 5) if quick else (10_000, 100)
    X = rng.normal(size=(rows, columns)) / np.sqrt(columns)
    y = rng.random(rows) < special.expit(X @ rng.normal(size=columns))
    with pm.Model() as model:
        slopes = pm.Normal("slopes", shape=columns)
        pm.Bernoulli("y", logit_p=pm.Data("X", X) @ slopes, observed=y)

    def run(device: str, seed: int) -> xr.Dataset:
        idata = bt.sample(model, inference=inference, **_settings(device, seed))
        return idata["posterior"].to_dataset()

    def gap(reference: xr.Dataset, result: xr.Dataset) -> float:
        scores = []
        for method, summary in [("mean", xr.Dataset.mean), ("sd", xr.Dataset.std)]:
            first, second = (summary(draws, ["chain", "draw"]) for draws in (reference, result))
            variance = sum(az.mcse(draws, method=method) ** 2 for draws in (reference, result))
            scores.append((abs(first - second) / variance**0.5)["slopes"].to_numpy())
        return float(np.max(scores))

    return Job(run, gap, 5, "standard errors")


def _few_shot(quick: bool, folder: Path) -> Job:
    """The peer is four vectorised chains of NumPyro's NUTS, through ``pm.sample``."""
    import jax

    rng = np.random.default_rng(0)
    ways, shots, width = (3, 5, 16) if quick else (50, 20, 512)
    centres = 3 * rng.normal(size=(ways, width)) / np.sqrt(width)
    y = np.arange(ways * shots) % ways
    X = centres[y] + rng.normal(size=(len(y), width))
    new = centres[np.arange(100) % ways] + rng.normal(size=(100, width))

    def run(device: str, seed: int) -> bt.FewShotClassifier:
        return bt.FewShotClassifier(None, **_settings(device, seed)).fit(X, y)

    def beside_peer(device: str, result: bt.FewShotClassifier, seconds: float) -> str:
        names = [variable.name for variable in result.model_.free_RVs]
        ours = f"{_least_ess(result.idata_, names) / seconds:,.1f} effective draws a second"
        if find_spec("numpyro") is None:
            return f"{ours}. Install numpyro to compare with pm.sample."
        draws, start = 100 if quick else 1000, time.perf_counter()
        with jax.default_device(choose_device(device, large=True)):
            idata = pm.sample(
                draws,
                tune=draws,
                chains=4,
                model=result.model_,
                var_names=names,
                nuts_sampler="numpyro",
                nuts={"chain_method": "vectorized"},
                compute_convergence_checks=False,
                progressbar=False,
                random_seed=0,
            )
        taken = time.perf_counter() - start
        return (
            f"{ours}; pm.sample with NumPyro's vectorised chains on the same device gives "
            f"{_least_ess(idata, names) / taken:,.1f}, with its compiling included."
        )

    return Job(run, partial(_interval_gap, new), 0.1, "interval widths", beside_peer)


def _table(quick: bool, folder: Path) -> Job:
    data = bt.invariance.simulate_environments(6, 100 if quick else 4000, random_state=0)

    def run(device: str, seed: int) -> bt.InvariantRegressor:
        estimator = bt.InvariantRegressor().set_params(**_settings(device, seed))
        return estimator.fit(data.X, data.y, environment=data.environment)

    return Job(run, partial(_interval_gap, data.X_test[:100]), 0.1, "interval widths")


def _features(quick: bool, folder: Path) -> Job:
    """resnet18 on JPEG files, which are crops of a photo.

    The peer is a loop with worker processes and channels-last batches of 64, and on CUDA pinned
    memory and half precision. Its second pass is timed. Its random weights do not change the time.
    """
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    photo = Image.fromarray(load_sample_image("china.jpg"))
    (folder / "photos").mkdir()
    corners = np.random.default_rng(0).integers([140, 52], size=(4 if quick else 1024, 2))
    files = [folder / "photos" / f"{index}.jpg" for index in range(len(corners))]
    for file, (left, top) in zip(files, corners.tolist(), strict=True):
        # The comment keeps equal crops from being computed only once.
        photo.crop((left, top, left + 500, top + 375)).save(file, comment=file.name)

    def run(device: str, seed: int) -> np.ndarray:
        extract = partial(bt.extract_features, device=device, cache=False, progressbar=False)
        return extract(files, "resnet18").to_numpy()

    def beside_peer(device: str, result: np.ndarray, seconds: float) -> str:
        network = timm.create_model("resnet18", num_classes=0).eval()
        network.to(device, memory_format=torch.channels_last)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        workers, cuda = 0 if quick else min(8, os.cpu_count() or 1), device.startswith("cuda")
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
        return (
            f"{len(files) / seconds:,.1f} images a second; a tuned DataLoader loop on the "
            f"same device gives {len(files) / (time.perf_counter() - start):,.1f}."
        )

    return Job(run, _relative_error, 0.02, "relative error", beside_peer)


def _irm(quick: bool, folder: Path) -> Job:
    task = bt.irm.linear_unit_test(2, 300 if quick else 10_000, random_state=0)

    def run(device: str, seed: int) -> np.ndarray:
        model = bt.irm.IRMClassifier(strength=10, epochs=5, **_settings(device, 0))
        return model.fit(task.X, task.y, task.environment).predict_proba(task.X_test)

    return Job(run, lambda a, b: np.abs(a - b).mean(), 0.02, "mean error in probability")


def _experts(quick: bool, folder: Path) -> Job:
    """Shifted and inverted digits. The gap is the restorations' RMS difference over the damage."""
    digits = np.pad(_digits()[0], [(0, 0), (4, 4), (4, 4)])
    clean, truth, steps = digits[::2], digits[1::2], 150 if quick else None
    distorted = bt.mechanisms.distort(truth, ["left", "down", "inversion"], random_state=0).images
    damage = _rms(distorted.astype(float) - truth)

    def run(device: str, seed: int) -> np.ndarray:
        experts = bt.mechanisms.CompetingExperts(n_iterations=steps, **_settings(device, seed))
        return experts.fit_transform(clean, distorted).astype(float)

    return Job(run, lambda a, b: _rms(a - b) / damage, 0.25, "of the distortion")


def _backbone(quick: bool, folder: Path) -> Job:
    """The gap is between the logits of two resnet34s, which have no dropout to set them apart.

    Training takes four large steps, since over many steps rounding errors grow without bound.
    """
    images, labels = (part[: 64 if quick else 1024] for part in _digits())

    def run(device: str, seed: int) -> np.ndarray:
        network = bt.fewshot.train_backbone(
            images,
            labels,
            architecture="resnet34",
            size=32,
            epochs=2,
            batch_size=len(images) // 2,
            learning_rate=0.03,
            **_settings(device, 0),
        )
        features = bt.extract_features(images[:16], network, device="cpu", cache=False)
        return features.to_numpy() @ bt.fewshot.softmax_weights(network).T

    return Job(run, _relative_error, 0.05, "relative error")


# The library that runs each job, and what makes the job, given whether to be quick and a folder.
JOBS: dict[str, tuple[str, Callable[[bool, Path], Job]]] = {
    "nuts": ("JAX", partial(_sampler, "nuts")),
    "hmc": ("JAX", partial(_sampler, "hmc")),
    "table": ("JAX", _table),
    "features": ("Torch", _features),
    "irm": ("Torch", _irm),
    "experts": ("Torch", _experts),
    "backbone": ("Torch", _backbone),
    # Last, since its peer switches JAX to float64 for the whole process.
    "few-shot": ("JAX", _few_shot),
}


def _relative_error(reference: np.ndarray, result: np.ndarray) -> float:
    """The largest relative error of a row."""
    return (np.linalg.norm(result - reference, axis=1) / np.linalg.norm(reference, axis=1)).max()


def _interval_gap(new: TableLike, reference: _Fit, result: _Fit) -> float:
    """The RMS difference in the predictions and interval ends for ``new``, in interval widths."""
    first, second = (
        fit.predict_interval(new)[["mean", "lower", "upper"]].to_dataarray().to_numpy()
        for fit in (reference, result)
    )
    return _rms(first - second) / _rms(first[2] - first[1])


def _least_ess(idata: xr.DataTree, names: list[str]) -> float:
    """The least bulk effective sample size among the named variables."""
    import arviz as az

    sizes = []
    for name in names:
        draws = idata["posterior"][name].to_numpy()
        flat = draws.reshape(*draws.shape[:2], -1)
        chosen = flat[..., :: -(-flat.shape[2] // _ELEMENTS)]
        sizes.append(az.ess(xr.Dataset({name: (("chain", "draw", "element"), chosen)}))[name].min())
    return float(np.min(sizes))


def _settings(device: str, seed: int) -> dict[str, Any]:
    return {"device": device, "random_state": seed, "progressbar": False}


def _digits() -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    return (15 * digits.images).astype(np.uint8), digits.target


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
