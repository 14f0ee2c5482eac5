"""The jobs of the GPU check: simulated data, a run on one device, and the gap between two runs."""

from __future__ import annotations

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
from bayes_transfer.cli.gpu import peers
from bayes_transfer.runtime.types import TableLike


class Job[Result]:
    """A computation on simulated data, which ``library`` runs on each of two devices.

    Two runs agree if their `gap` is at most ``limit``, which is measured in ``unit``. Where a
    device has random numbers of its own, the runs get different seeds and must agree within Monte
    Carlo error. Other jobs ignore the seed, and must agree within accumulated rounding error.
    """

    library: str
    limit: float
    unit: str

    def __init__(self, quick: bool, folder: Path) -> None:
        self.quick, self.folder, self.rng = quick, folder, np.random.default_rng(0)
        self.simulate()

    def simulate(self) -> None:
        raise NotImplementedError

    def run(self, device: str, seed: int) -> Result:
        raise NotImplementedError

    def gap(self, reference: Result, result: Result) -> float:
        """By default, the largest relative error of a row."""
        errors = np.linalg.norm(np.asarray(result) - np.asarray(reference), axis=1)
        return float((errors / np.linalg.norm(np.asarray(reference), axis=1)).max())

    def beside_peer(self, device: str, result: Result, seconds: float) -> str | None:
        """A sentence that compares the speed on ``device`` with that of another library."""
        return None


class Nuts(Job[xr.Dataset]):
    """A logistic regression. The gap is the largest z-score of a posterior mean or deviation."""

    library, limit, unit = "JAX", 5.0, "standard errors"
    inference = "nuts"

    def simulate(self) -> None:
        import pymc as pm

        rows, columns = (200, 5) if self.quick else (10_000, 100)
        X = self.rng.normal(size=(rows, columns)) / np.sqrt(columns)
        y = self.rng.random(rows) < special.expit(X @ self.rng.normal(size=columns))
        with pm.Model() as self.model:
            slopes = pm.Normal("slopes", shape=columns)
            pm.Bernoulli("y", logit_p=pm.Data("X", X) @ slopes, observed=y)

    def run(self, device: str, seed: int) -> xr.Dataset:
        idata = bt.sample(self.model, inference=self.inference, **_settings(device, seed))
        return idata["posterior"].to_dataset()

    def gap(self, reference: xr.Dataset, result: xr.Dataset) -> float:
        import arviz as az

        scores = []
        for method, summary in [("mean", xr.Dataset.mean), ("sd", xr.Dataset.std)]:
            first, second = (summary(draws, ["chain", "draw"]) for draws in (reference, result))
            variance = sum(az.mcse(draws, method=method) ** 2 for draws in (reference, result))
            scores.append((abs(first - second) / variance**0.5)["slopes"].to_numpy())
        return float(np.max(scores))


class Hmc(Nuts):
    inference = "hmc"


class _Intervals[Fit: (bt.FewShotClassifier, bt.InvariantRegressor)](Job[Fit]):
    """A fit whose gap is the RMS difference in the predictions and interval ends for ``new``."""

    library, limit, unit = "JAX", 0.1, "interval widths"
    new: TableLike

    def gap(self, reference: Fit, result: Fit) -> float:
        first, second = (
            fit.predict_interval(self.new)[["mean", "lower", "upper"]].to_dataarray().to_numpy()
            for fit in (reference, result)
        )
        return _rms(first - second) / _rms(first[2] - first[1])


class FewShot(_Intervals["bt.FewShotClassifier"]):
    def simulate(self) -> None:
        ways, shots, width = (3, 5, 16) if self.quick else (50, 20, 512)
        centres = 3 * self.rng.normal(size=(ways, width)) / np.sqrt(width)
        self.y = np.arange(ways * shots) % ways
        self.X, self.new = (
            centres[labels] + self.rng.normal(size=(len(labels), width))
            for labels in (self.y, np.arange(100) % ways)
        )

    def run(self, device: str, seed: int) -> bt.FewShotClassifier:
        return bt.FewShotClassifier(None, **_settings(device, seed)).fit(self.X, self.y)

    def beside_peer(self, device: str, result: bt.FewShotClassifier, seconds: float) -> str:
        names = [variable.name for variable in result.model_.free_RVs]
        ours = f"{peers.least_ess(result.idata_, names) / seconds:,.1f} effective draws a second"
        if find_spec("numpyro") is None:
            return f"{ours}. Install numpyro to compare with pm.sample."
        idata, taken = peers.numpyro_sample(result.model_, device, 100 if self.quick else 1000)
        return (
            f"{ours}; pm.sample with NumPyro's vectorised chains on the same device gives "
            f"{peers.least_ess(idata, names) / taken:,.1f}, with its compiling included."
        )


class Table(_Intervals["bt.InvariantRegressor"]):
    def simulate(self) -> None:
        rows = 100 if self.quick else 4000
        self.data = bt.invariance.simulate_environments(6, rows, random_state=0)
        self.new = self.data.X_test[:100]

    def run(self, device: str, seed: int) -> bt.InvariantRegressor:
        estimator = bt.InvariantRegressor().set_params(**_settings(device, seed))
        return estimator.fit(self.data.X, self.data.y, environment=self.data.environment)


class Features(Job[np.ndarray]):
    """resnet18 on JPEG files, which are crops of a photo."""

    library, limit, unit = "Torch", 0.02, "relative error"

    def simulate(self) -> None:
        photo, folder = Image.fromarray(load_sample_image("china.jpg")), self.folder / "photos"
        folder.mkdir()
        corners = self.rng.integers([140, 52], size=(4 if self.quick else 1024, 2))
        self.files = [folder / f"{index}.jpg" for index in range(len(corners))]
        for file, (left, top) in zip(self.files, corners.tolist(), strict=True):
            # The comment keeps equal crops from being computed only once.
            photo.crop((left, top, left + 500, top + 375)).save(file, comment=file.name)

    def run(self, device: str, seed: int) -> np.ndarray:
        extract = partial(bt.extract_features, device=device, cache=False, progressbar=False)
        return extract(self.files, "resnet18").to_numpy()

    def beside_peer(self, device: str, result: np.ndarray, seconds: float) -> str:
        taken = peers.data_loader_seconds(self.folder, device, 0 if self.quick else 8)
        return (
            f"{len(self.files) / seconds:,.1f} images a second; a tuned DataLoader loop on the "
            f"same device gives {len(self.files) / taken:,.1f}."
        )


class Irm(Job[np.ndarray]):
    library, limit, unit = "Torch", 0.02, "mean error in probability"

    def simulate(self) -> None:
        self.task = bt.irm.linear_unit_test(2, 300 if self.quick else 10_000, random_state=0)

    def run(self, device: str, seed: int) -> np.ndarray:
        model = bt.irm.IRMClassifier(strength=10, epochs=5, **_settings(device, 0))
        model.fit(self.task.X, self.task.y, self.task.environment)
        return model.predict_proba(self.task.X_test)

    def gap(self, reference: np.ndarray, result: np.ndarray) -> float:
        return float(np.abs(reference - result).mean())


class Experts(Job[np.ndarray]):
    """Shifted and inverted digits. The gap is the restorations' RMS difference over the damage."""

    library, limit, unit = "Torch", 0.25, "of the distortion"

    def simulate(self) -> None:
        digits = np.pad(_digits()[0], [(0, 0), (4, 4), (4, 4)])
        self.clean, self.truth = digits[::2], digits[1::2]
        names = ["left", "down", "inversion"]
        self.distorted = bt.mechanisms.distort(self.truth, names, random_state=0).images

    def run(self, device: str, seed: int) -> np.ndarray:
        steps = 150 if self.quick else None
        experts = bt.mechanisms.CompetingExperts(n_iterations=steps, **_settings(device, seed))
        return experts.fit_transform(self.clean, self.distorted).astype(float)

    def gap(self, reference: np.ndarray, result: np.ndarray) -> float:
        return _rms(reference - result) / _rms(self.distorted.astype(float) - self.truth)


class Backbone(Job[np.ndarray]):
    """The gap is between the logits of two resnet34s, which have no dropout to set them apart.

    Training takes four large steps, since over many steps rounding errors grow without bound.
    """

    library, limit, unit = "Torch", 0.05, "relative error"

    def simulate(self) -> None:
        self.images, self.labels = (part[: 64 if self.quick else 1024] for part in _digits())

    def run(self, device: str, seed: int) -> np.ndarray:
        network = bt.fewshot.train_backbone(
            self.images,
            self.labels,
            architecture="resnet34",
            size=32,
            epochs=2,
            batch_size=len(self.images) // 2,
            learning_rate=0.03,
            **_settings(device, 0),
        )
        features = bt.extract_features(self.images[:16], network, device="cpu", cache=False)
        return features.to_numpy() @ bt.fewshot.softmax_weights(network).T


JOBS: dict[str, type[Job]] = {
    "nuts": Nuts,
    "hmc": Hmc,
    "table": Table,
    "features": Features,
    "irm": Irm,
    "experts": Experts,
    "backbone": Backbone,
    # Last, since its peer switches JAX to float64 for the whole process.
    "few-shot": FewShot,
}


def _settings(device: str, seed: int) -> dict[str, Any]:
    return {"device": device, "random_state": seed, "progressbar": False}


def _digits() -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    return (15 * digits.images).astype(np.uint8), digits.target


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
