"""Every job at its usual size and at ten times it, and the main job from a cold process."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import bayes_transfer as bt

app = typer.Typer(help=__doc__, add_completion=False)
QUIET = {"progressbar": False, "random_state": 0}


def embeddings(rng, shots):
    y = np.repeat(np.arange(5), shots)
    means = 0.25 * np.random.default_rng(0).normal(size=(5, 512))
    return np.maximum(means[y] + rng.normal(size=(len(y), 512)), 0), y


def features(k, rng):
    """100 images of 160 x 160"""
    images = rng.integers(256, size=(100 * k, 160, 160, 3), dtype=np.uint8)
    return lambda: bt.extract_features(images, cache=False, progressbar=False)


def few_shot(k, rng):
    """25 labelled and 1,000 new rows of 512 features"""
    labelled, (new, _) = embeddings(rng, 5 * k), embeddings(rng, 200 * k)
    return lambda: bt.FewShotClassifier("resnet18", **QUIET).fit(*labelled).predict_interval(new)


def shortcuts(k, rng):
    """50 labelled rows in two environments, with Laplace inference"""
    X, y = embeddings(rng, 10 * k)
    camera = np.arange(len(y)) % 2
    X[:, :20] += 3 * ((y == 0) == (rng.random(len(y)) < 0.95 - 0.25 * camera))[:, None]
    clf = bt.FewShotClassifier("resnet18", inference="laplace", **QUIET)
    return lambda: clf.fit(X, y, environment=camera).predict_interval(X)


def invariance(k, rng):
    """3 x 1,000 rows of 6 predictors"""
    data = bt.invariance.simulate_environments(3, 1000 * k, random_state=0)
    reg = bt.InvariantRegressor(**QUIET)
    return lambda: reg.fit(data.X, data.y, environment=data.environment).predict_interval(data.X)


def multitask(k, rng):
    """6 x 500 rows of 6 predictors, a fifth of the cells missing"""
    data = bt.invariance.simulate_environments(6, 500 * k, random_state=0)
    X, task = data.X.mask(rng.random(data.X.shape) < 0.2), data.environment
    reg = bt.MultiTaskRegressor(**QUIET)
    return lambda: reg.fit(X, data.y, task=task).predict_interval(X, task=task)


def irm(k, rng):
    """3 x 1,000 rows of 6 predictors"""
    data = bt.invariance.simulate_environments(3, 1000 * k, random_state=0)
    reg = bt.irm.IRMRegressor(**QUIET)
    return lambda: reg.fit(data.X, data.y, environment=data.environment).predict(data.X)


def distortions(k, rng):
    """2,000 clean and 2,000 distorted digits of 20 x 20"""
    from tests.mechanisms.material import THREE, digits

    clean, other = (rng.choice(images, 2000 * k) for images in digits())
    heap = bt.mechanisms.distort(other, THREE, random_state=0).images
    return lambda: bt.mechanisms.CompetingExperts(**QUIET).fit_transform(clean, heap)


def direction(k, rng):
    """1,000 pairs of values"""
    x = rng.normal(size=1000 * k)
    y = np.tanh(2 * x) + 0.3 * rng.normal(size=len(x))
    return lambda: bt.causal.direction(x, y, random_state=0)


JOBS = {
    job.__name__: job
    for job in (features, few_shot, shortcuts, invariance, multitask, irm, distortions, direction)
}


def measure(name, k):
    """The CPU seconds of a second run, which imports and compiles nothing, and the peak GiB."""
    job = JOBS[name](k, np.random.default_rng(0))
    job()
    start = time.process_time()
    job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / (2**30 if sys.platform == "darwin" else 2**20)


@app.command()
def scale(jobs: Annotated[list[str] | None, typer.Argument(help=", ".join(JOBS))] = None):
    """Fit and predict, each job and size in a new process."""
    for name in jobs or JOBS:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            (usual, low), (large, high) = pool.map(measure, [name] * 2, [1, 10])
        figures = f"{usual:.2g} | {large:.2g} | {large / usual:.1f}x | {low:.2f} | {high:.2f}"
        print(f"| {name} | {JOBS[name].__doc__} | {figures} |", flush=True)


@app.command()
def start(images: Path, rounds: int = 3):
    """The wall time of `classify` on 25 labelled and 75 new flower photos, as a whole process."""
    command = [Path(sys.executable).with_name("bayes-transfer"), "classify", "labelled"]
    times = []
    for _ in range(rounds):
        with (
            tempfile.TemporaryDirectory() as root,
            zipfile.ZipFile(images / "flowers.zip") as archive,
        ):
            photos = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
            for i, name in enumerate(photos):
                if part := (["labelled"] * 5 + ["new"] * 15 + ["later"] * 15 + [""] * 65)[i % 100]:
                    (path := Path(root, part, *Path(name).parts[1:])).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    path.write_bytes(archive.read(name))
            options = {"cwd": root, "env": os.environ | {"BAYES_TRANSFER_CACHE": f"{root}/cache"}}
            times.append([])
            for arguments in (["new"], ["new"], ["later"], ["--help"]):
                began = time.perf_counter()
                subprocess.run(command + arguments, check=True, capture_output=True, **options)
                times[-1].append(time.perf_counter() - began)
    shares = np.median(np.array(times) / np.array(times)[:, :1], axis=0)
    runs = ("empty caches", "the same again", "75 other photos", "--help")
    for run, seconds, share in zip(runs, np.median(times, axis=0), shares, strict=True):
        print(f"| {run} | {seconds:.1f} | {share:.2f} |")


if __name__ == "__main__":
    app()
