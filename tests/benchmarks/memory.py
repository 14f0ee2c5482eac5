"""Time and peak memory of one large task. It uses public names only, so an earlier release can be
measured too: put its checkout on PYTHONPATH, and run this file by its path."""

import resource
import sys
import time

import numpy as np
import typer

import bayes_transfer as bt


def main(classes: int = 50, shots: int = 20, rows: int = 100_000, count: bool = False):
    """Features are simulated: 512 rectified Gaussians about each class's mean."""
    rng = np.random.default_rng(0)
    means = 0.25 * rng.standard_normal((classes, 512), dtype=np.float32)

    def simulate(labels):
        X = rng.standard_normal((len(labels), 512), dtype=np.float32)
        for label, mean in enumerate(means):
            X[labels == label] += mean
        return np.maximum(X, 0, out=X)

    def measure(step, function, *args):
        start, used = time.perf_counter(), time.process_time()
        function(*args)
        seconds = f"{time.perf_counter() - start:.1f} s ({time.process_time() - used:.1f} of CPU)"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak /= 2**30 if sys.platform == "darwin" else 2**20
        print(f"{step}: {seconds}, peak so far {peak:.2f} GiB", flush=True)

    clf = bt.FewShotClassifier("resnet18", random_state=0, progressbar=False)
    y = np.repeat(np.arange(classes), shots)
    measure("fit", clf.fit, simulate(y), y)
    new = simulate(rng.integers(classes, size=rows))
    for step in ("predict_proba", "predict_interval", "count")[: 2 + count] if rows else ():
        measure(step, getattr(clf, step), new)


if __name__ == "__main__":
    typer.run(main)
