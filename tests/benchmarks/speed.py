"""The sampler beside nutpie: on the few-shot model, and on posteriordb's."""

import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import typer
import xarray as xr

import bayes_transfer as bt
from tests.benchmarks.episodes import scoring_features
from tests.reference import fast_logits, plain_logits, plain_model

app = typer.Typer()


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def least_ess(logits):
    draws = xr.Dataset({"logits": (("chain", "draw", "sample", "class"), logits)})
    return float(az.ess(draws, method="bulk")["logits"].min())


def task(images, size, queries=1):
    [data] = scoring_features(images, "resnet18", ["cifar100"])
    ways, shots = map(int, size.split("x"))
    X, y, new, _ = data.episode(np.random.default_rng(0), [shots] * ways, queries)
    bt.FewShotClassifier("resnet18", progressbar=False).fit(X, y)  # It compiles.
    return X, y, new


@app.command()
def peer(images: Path, tasks: str = "5x1,5x5,20x20"):
    """Effective draws a second, for ways x shots of CIFAR-100 on resnet18.

    Our time is the whole of a second fit. nutpie's is its warm-up and sampling of the same model
    written plainly, at its defaults. Its low-rank adaptation is far slower on this model.
    """
    for size in tasks.split(","):
        X, y, new = task(images, size)
        clf, seconds = timed(bt.FewShotClassifier("resnet18", random_state=0).fit, X, y)
        # The independent draws outside the span would flatter us, so the lower figure counts.
        ess = min(least_ess(fast_logits(clf, new[:5], unseen)) for unseen in (True, False))
        r_hat = clf._state.idata["posterior"].attrs["check_r_hat"]
        print(f"{size}: {seconds:.2f} s, {ess / seconds:.0f} ESS/s, R-hat {r_hat:.3f}", flush=True)
        compiled = nutpie.compile_pymc_model(plain_model(clf))
        options = {"chains": 4, "seed": 0, "progress_bar": False}
        plain, spent = timed(nutpie.sample, compiled, **options, cores=len(os.sched_getaffinity(0)))
        rate = least_ess(plain_logits(clf, plain, new[:5])) / spent
        print(f"  nutpie: {rate:.1f} ESS/s; ratio {ess / seconds / rate:.1f}", flush=True)


@app.command()
def cores(images: Path, tasks: str = "20x20,50x20"):
    """How much sooner two cores than one finish a fit, and 10,000 rows' means and intervals."""
    for size in tasks.split(","):
        command = [sys.executable, "-m", __spec__.name, "seconds", images, size]
        one, two = (
            np.array(json.loads(subprocess.check_output(["taskset", "-c", allowed, *command])))
            for allowed in ("0", "0,1")
        )
        print(size, "seconds on one core", one.round(2), "and the ratio", (one / two).round(2))


@app.command(hidden=True)
def seconds(images: Path, size: str):
    X, y, new = task(images, size, queries=10)
    clf, new = bt.FewShotClassifier("resnet18", random_state=0), np.resize(new, (10_000, 512))
    jobs = (clf.fit, X, y), (clf.predict_proba, new), (clf.predict_interval, new)
    print(np.median([[timed(*job)[1] for job in jobs] for _ in range(3)], axis=0).tolist())


@app.command()
def models(archive: Path):
    """CPU seconds for each of posteriordb's models, over those of nutpie with low-rank adaptation.

    Each sampler has its own process and empty caches. A model is new, then built again with every
    number of its data that is not whole changed, and then with others again in the next process.
    """
    found = []
    for sampler in ("ours", "nutpie"):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"BAYES_TRANSFER_CACHE": folder, "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
            command = [sys.executable, "-m", __spec__.name, "waits", archive, sampler]
            runs = [
                subprocess.check_output([*command, x], env=os.environ | caches) for x in ("01", "2")
            ]
            found.append(pd.concat([pd.DataFrame(json.loads(run)) for run in runs]).T)
    table = found[0].join((found[0] / found[1]).add_suffix(" ratio"))
    print(pd.concat([table, table.agg(["median", "min", "max"])]).round(2).to_string())


@app.command(hidden=True)
def waits(archive: Path, sampler: str, versions: str):
    def sample(model):
        if sampler == "ours":
            return bt.sample(model, random_state=0, progressbar=False)
        options = {"chains": 4, "seed": 0, "progress_bar": False, "adaptation": "low_rank"}
        return nutpie.sample(nutpie.compile_pymc_model(model), **options)

    with pm.Model() as first:  # Both load much on their first use.
        pm.Normal("x")
    sample(first)
    found = {}
    for name, case in json.loads(zipfile.ZipFile(archive).read("posteriors.json")).items():
        exec(case["code"], names := {"pm": pm, "np": np})
        for version in map(int, versions):
            data = json.loads(
                json.dumps(case["data"]), parse_float=lambda x, v=version: float(x) * (1 + v / 100)
            )
            model, start = names["make_model"](data), sum(os.times()[:4])
            posterior = sample(model)["posterior"].to_dataset()[[v.name for v in model.free_RVs]]
            figures = found.setdefault(name, {})
            figures[("new", "again", "next process")[version]] = sum(os.times()[:4]) - start
            if not version:
                figures["ESS"] = float(az.ess(posterior).min().to_dataarray().min())
    print(json.dumps(found))


if __name__ == "__main__":
    app()
