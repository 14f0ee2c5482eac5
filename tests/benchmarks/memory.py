"""Peak memory of a process that fits 50 classes x 20 shots, then predicts 100,000 rows."""

import resource
import sys
import time

import numpy as np
import typer

import bayes_transfer as bt


def main(prior: str = "hierarchical", inference: str = "nuts", rows: int = 100_000):
    """Features are simulated: 512 rectified Gaussians about each class's mean."""
    rng = np.random.default_rng(0)
    means = 0.25 * rng.standard_normal((50, 512), dtype=np.float32)

    def simulate(labels):
        X = rng.standard_normal((len(labels), 512), dtype=np.float32)
        for label, mean in enumerate(means):
            X[labels == label] += mean
        return np.maximum(X, 0, out=X)

    def measure(step, function, *args):
        start = time.perf_counter()
        function(*args)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak /= 2**30 if sys.platform == "darwin" else 2**20
        print(
            f"{step}: {time.perf_counter() - start:.0f} s, peak so far {peak:.2f} GiB", flush=True
        )

    clf = bt.FewShotClassifier(prior=prior, inference=inference, random_state=0, progressbar=False)
    y = np.repeat(np.arange(50), 20)
    measure("fit", clf.fit, simulate(y), y)
    new = simulate(rng.integers(50, size=rows))
    measure("predict_proba", clf.predict_proba, new)
    measure("predict_interval", clf.predict_interval, new)


if __name__ == "__main__":
    typer.run(main)
