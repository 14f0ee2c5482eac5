"""Every weight prior: calibration, convergence on resnet18, and the speed of batched episodes."""

import time
from pathlib import Path

import numpy as np
import typer
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import bayes_transfer as bt
from bayes_transfer.fewshot.episodes.sampling import Episodes
from bayes_transfer.inference.convergence import Convergence
from tests.benchmarks.episodes import scoring_features
from tests.weight_priors import base_weights, calibration_p_values, every_prior

app = typer.Typer()


def timed(job, *arguments, **options):
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


@app.command()
def checks(images: Path, simulations: int = 200):
    """The least of eight SBC p-values on a small task, and NUTS on a 5-way 5-shot one of CIFAR-100.

    Twenty k-means clusters of resnet18's weights stand in for superclasses.
    """
    [data] = scoring_features(images, "resnet18", ["cifar100"])
    task = data.episode(np.random.default_rng(0), [5] * 5)[:2]
    weights = bt.fewshot.softmax_weights()
    groups = KMeans(20, random_state=0).fit_predict(weights)
    print("| Prior | SBC | Passed | R-hat | Least ESS | CPU s, compiling included |")
    for name, prior in every_prior().items():
        least = calibration_p_values(prior.fit(*base_weights()), simulations).min()
        clf = bt.FewShotClassifier(
            prior=prior.fit(weights, groups), random_state=0, progressbar=False
        )
        _, seconds = timed(clf.fit, *task)
        check = Convergence.from_attrs(clf.idata_["posterior"].attrs)
        ess = min(check.ess_bulk, check.ess_tail)
        cells = f"{least:.3f} | {check.passed} | {check.r_hat:.3f} | {ess:.0f} | {seconds:.0f}"
        print(f"| {name} | {cells} |", flush=True)


@app.command()
def speed(images: Path, episodes: int = 600):
    """CPU seconds on one thread. scikit-learn fits and predicts; ours also draws and scores."""
    [data] = scoring_features(images, "resnet18", ["cifar100"])
    X, labels = data.X, np.unique(data.labels, return_inverse=True)[1]
    variance = bt.fewshot.softmax_weights().var()
    peer, evaluate = (
        LogisticRegression(alpha=1 / variance, fit_intercept=False),
        bt.fewshot.evaluate,
    )

    def loop(drawn):
        pairs = zip(*drawn.take(X), strict=True)
        return [peer.fit(rows, drawn.labels).predict_proba(new) for rows, new in pairs]

    for shots in (1, 5):
        drawn = Episodes.draw(labels, 5, shots, 15, episodes, np.random.default_rng(0))
        options = {"shots": shots, "episodes": episodes, "backbone": "resnet18", "random_state": 0}
        with threadpool_limits(1):
            theirs = timed(loop, drawn)[1]
            ours = [
                timed(evaluate, X, labels, p, **options)[1] for p in ("isotropic", "hierarchical")
            ]
        cells = [f"{seconds:.2f} s ({theirs / seconds:.0f}x)" for seconds in ours]
        print(f"| 5-way {shots}-shot | {theirs:.1f} s |", " | ".join(cells), "|")


if __name__ == "__main__":
    app()
