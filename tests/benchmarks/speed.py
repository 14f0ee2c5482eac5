"""Effective samples per second beside ``pm.sample`` on the same model written plainly.

Our time is the whole of ``fit``. A peer's is its warm-up and sampling only: nutpie's model is
compiled beforehand, JAX's own account of its compile time is taken off NumPyro's, and PyMC's own
sampler reports its time.
"""

import logging
import time
from functools import partial
from pathlib import Path

import arviz as az
import jax
import numpy as np
import nutpie
import pymc as pm
import pymc.sampling.jax  # Before JAX starts, so that NumPyro's chains run in parallel.
import typer
import xarray as xr

import bayes_transfer as bt
from tests.benchmarks.episodes import draw_episode, scoring_features
from tests.reference import fast_logits, plain_logits, plain_model

COMPILE_SECONDS = []


def record_compile(event, seconds, **_):
    if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
        COMPILE_SECONDS.append(seconds)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def least_ess(logits):
    draws = xr.Dataset({"logits": (("chain", "draw", "sample", "class"), logits)})
    return float(az.ess(draws, method="bulk")["logits"].min())


def compare(X, labels, shots, prior, seed):
    labelled, y, new, _ = draw_episode(np.random.default_rng(seed), X, labels, [shots] * 5)
    clf = bt.FewShotClassifier(prior=prior, random_state=seed, progressbar=False)
    _, seconds = timed(clf.fit, labelled, y)
    # The independent draws outside the span would flatter us, so the lower figure counts.
    ess = min(least_ess(fast_logits(clf, new, unseen)) for unseen in (True, False))
    results = {"ours": (ess, seconds, seconds)}

    model = plain_model(clf)
    compiled, compiling = timed(nutpie.compile_pymc_model, model)
    idata, seconds = timed(nutpie.sample, compiled, chains=4, seed=seed, progress_bar=False)
    results["nutpie"] = (least_ess(plain_logits(clf, idata, new)), seconds, seconds + compiling)

    options = {"chains": 4, "random_seed": seed, "progressbar": False}
    sample = partial(pm.sample, model=model, compute_convergence_checks=False, **options)
    idata, seconds = timed(sample, nuts_sampler="pymc", cores=1)
    sampling = idata.posterior.attrs["sampling_time"]
    results["pymc"] = (least_ess(plain_logits(clf, idata, new)), sampling, seconds)

    COMPILE_SECONDS.clear()
    idata, seconds = timed(sample, nuts_sampler="numpyro")
    sampling = min(seconds - sum(COMPILE_SECONDS), seconds)
    results["numpyro"] = (least_ess(plain_logits(clf, idata, new)), sampling, seconds)
    return results


def main(images: Path, prior: str = "hierarchical", tasks: int = 3):
    """Print each task's figures, and the median ratios to the faster peer."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    jax.monitoring.register_event_duration_secs_listener(record_compile)
    _, X, labels = next(scoring_features(images, "resnet18", "cifar100"))
    for shots in (1, 5):
        labelled, y, *_ = draw_episode(np.random.default_rng(99), X, labels, [shots] * 5)
        _, first = timed(bt.FewShotClassifier(prior=prior, progressbar=False).fit, labelled, y)
        print(f"5-way {shots}-shot; the first fit took {first:.1f} s")
        ratios = []
        for seed in range(tasks):
            results = compare(X, labels, shots, prior, seed)
            for name, (ess, seconds, wall) in results.items():
                print(
                    f"  {name:8} ESS {ess:5.0f} in {seconds:6.2f} s = {ess / seconds:6.0f}/s;",
                    f"wall {wall:.2f} s",
                    flush=True,
                )
            ess, seconds, _ = results.pop("ours")
            rate = max(peer[0] / peer[1] for peer in results.values())
            ratios.append(
                (ess / seconds / rate, min(peer[2] for peer in results.values()) / seconds)
            )
        print(
            "  median: {:.1f}x the ESS per second, {:.1f}x less wall time".format(
                *np.median(ratios, axis=0)
            )
        )


if __name__ == "__main__":
    typer.run(main)
