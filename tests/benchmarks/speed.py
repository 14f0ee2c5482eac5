"""Effective samples per second beside nutpie on the same model written plainly.

Our time is the whole of a second ``fit``. nutpie's is its warm-up and sampling only.
"""

import time
from pathlib import Path

import arviz as az
import numpy as np
import nutpie
import typer
import xarray as xr

import bayes_transfer as bt
from tests.benchmarks.episodes import scoring_features
from tests.reference import fast_logits, plain_logits, plain_model


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def least_ess(logits):
    draws = xr.Dataset({"logits": (("chain", "draw", "sample", "class"), logits)})
    return float(az.ess(draws, method="bulk")["logits"].min())


def matrix_rate():
    """The machine's float32 matrix products, in GFLOP/s."""
    square = np.ones((2000, 2000), np.float32)
    return 2 * 2000**3 / min(timed(np.matmul, square, square)[1] for _ in range(3)) / 1e9


def main(images: Path, tasks: str = "5x1,5x5,20x20,50x20", peer_draws: int = 1000):
    """Tasks are ways x shots of CIFAR-100 on resnet18. nutpie tunes as long as it draws."""
    [data] = scoring_features(images, "resnet18", ["cifar100"])
    print(f"float32 matrix products reach {matrix_rate():.0f} GFLOP/s")
    for ways, shots in (map(int, task.split("x")) for task in tasks.split(",")):
        X, y, new, _ = data.episode(np.random.default_rng(0), [shots] * ways, queries=1)
        bt.FewShotClassifier("resnet18", draws=10, tune=10).fit(X, y)
        clf, seconds = timed(bt.FewShotClassifier("resnet18", random_state=0).fit, X, y)
        # The independent draws outside the span would flatter us, so the lower figure counts.
        ess = min(least_ess(fast_logits(clf, new[:5], unseen)) for unseen in (True, False))
        idata = clf._state.idata
        gradients = float(idata["sample_stats"]["n_steps"].sum())
        work = 4 * idata["posterior"].sizes["component"] * ways * (len(y) + ways)
        print(
            f"{ways}x{shots}: {seconds:.2f} s, {ess / seconds:.0f} ESS/s,",
            f"R-hat {idata['posterior'].attrs['check_r_hat']:.3f},",
            f"{gradients * work / seconds / 1e9:.1f} GFLOP/s in gradients",
            flush=True,
        )
        if peer_draws:
            compiled = nutpie.compile_pymc_model(plain_model(clf))
            options = {"draws": peer_draws, "tune": min(peer_draws, 400), "chains": 4, "seed": 0}
            plain, spent = timed(nutpie.sample, compiled, progress_bar=False, **options)
            rate = least_ess(plain_logits(clf, plain, new[:5])) / spent
            print(f"  nutpie: {rate:.1f} ESS/s; ratio {ess / seconds / rate:.0f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
