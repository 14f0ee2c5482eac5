"""Every weight prior: calibration, convergence on resnet18, and the speed of batched episodes."""

import time
from itertools import product
from pathlib import Path

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import typer
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import bayes_transfer as bt
from bayes_transfer.diagnostics.calibration import measures
from bayes_transfer.fewshot.episodes.sampling import Episodes
from bayes_transfer.inference.convergence import Convergence
from bayes_transfer.inference.sampling import check_of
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


def least_ess(idata):
    """Of the examples' log likelihoods, which mean the same in any parametrisation."""
    return float(az.ess(idata["log_likelihood"].to_dataset()).to_dataarray().min())


@app.command()
def nuts(images: Path, episodes: int = 2, peer_draws: int = 1000, only: str = ""):
    """The thesis's priors at default settings, in so many 5-way episodes of each image set.

    Speed is that of the second episode. nutpie samples its `model_`. Compiling is not timed.
    """
    sets, weights = [*scoring_features(images, "resnet18")], bt.fewshot.softmax_weights()
    priors = {
        "Default": "hierarchical",
        "Gaussian": bt.fewshot.GaussianPrior().fit(weights),
        "Gaussian, full": bt.fewshot.GaussianPrior("full").fit(weights),
        "Mixture": bt.fewshot.MixturePrior().fit(weights),
        "Laplace": bt.fewshot.LaplacePrior().fit(weights),
    }
    print("| Prior | Shots | Accuracy | NLL | ECE | Passed | Seconds | ESS a second | nutpie's |")
    for name, shots in product(only.split(";") if only else priors, (1, 5)):
        rng, found, truths, passed, rates = np.random.default_rng(1), [], [], [], []
        for seed, data in enumerate(episodes * sets):
            X, y, new, truth = data.episode(rng, [shots] * 5)
            clf = bt.FewShotClassifier("resnet18", prior=priors[name], progressbar=False)
            _, seconds = timed(clf.set_params(random_state=seed).fit, X, y)
            found.append(clf.predict_proba(new))
            truths.append(truth)
            passed.append(check_of(clf._state.idata).passed)
            if seed == 1 and peer_draws:
                compiled, options = nutpie.compile_pymc_model(clf.model_), {"chains": 4, "seed": 0}
                plain, spent = timed(
                    nutpie.sample, compiled, draws=peer_draws, progress_bar=False, **options
                )
                pm.compute_log_likelihood(plain, model=clf.model_, progressbar=False)
                rates = [seconds, least_ess(clf._state.idata) / seconds, least_ess(plain) / spent]
        scores = measures(np.vstack(found), np.concatenate(truths))
        cells = [name, shots, f"{100 * scores['accuracy']:.0f}", f"{scores['nll']:.2f}"]
        cells += [f"{scores['ece']:.3f}", f"{sum(passed)} of {len(passed)}"]
        print("", *cells, *(f"{x:.1f}" for x in rates), "", sep=" | ", flush=True)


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
