"""The time of default fits in this checkout, over that in another."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from scipy import stats

from tests.benchmarks.regression.tables import task
from tests.regression.simulations import OUTCOMES, sites

HERE = Path(__file__).resolve()
# A simulated outcome or a real table, and its estimator.
CASES = {
    "normal": "InvariantRegressor",
    "lognormal": "MultiTaskRegressor",
    "negative_binomial": "InvariantRegressor",
    "bernoulli": "MultiTaskClassifier",
    "ISLR/Carseats Sales ShelveLoc CompPrice Income Advertising Price Age": "MultiTaskRegressor",
    "AER/CPS1985 wage occupation education experience gender union": "InvariantRegressor",
    "MASS/quine Days Age Eth Sex Lrn": "MultiTaskRegressor",
    "mlmRev/Contraception use livch age urban": "InvariantClassifier",
}


def measure(checkout, cases):
    """Return each case's seconds, family and inference, from a process with an empty cache."""
    command = [sys.executable, "-P", HERE.with_name("fit_times.py")]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    warm_up = ("InvariantRegressor", *sites("normal", seed=1, count=4)[:3])
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPATH": path, "BAYES_TRANSFER_CACHE": cache}
        fits = pickle.dumps([warm_up, *cases])
        output = subprocess.check_output(command, input=fits, env=variables)
    source, results = json.loads(output.splitlines()[-1])
    if Path(source).parents[1] != checkout:
        raise RuntimeError(f"The process imported {source}, and not the package in {checkout}.")
    return results


def release_speed(against: Annotated[Path, typer.Option()], repeats: int = 3):
    """Compare the CPU time of `fit` and `effects` with that of the checkout in AGAINST.

    The two checkouts take turns in REPEATS processes each, and a table's shortest time counts.
    """
    if not (against / "bayes_transfer" / "__init__.py").is_file():
        raise typer.BadParameter(f"{against} has no package bayes_transfer.")
    cases = [
        (estimator, *(sites(line)[:3] if line in OUTCOMES else task(line)[1:]))
        for line, estimator in CASES.items()
    ]
    checkouts, ratios = (HERE.parents[3], against.resolve()), []
    runs = [[measure(checkout, cases) for checkout in checkouts] for _ in range(repeats)]
    for i, (line, estimator) in enumerate(CASES.items()):
        (ours, how), (theirs, before) = (min(run[side][i] for run in runs) for side in (0, 1))
        ratios.append(ours / theirs)
        print(
            f"{line.split()[0]:21} {estimator:20} {ratios[-1]:5.2f} = "
            f"{ours:.2f} s ({how}) over {theirs:.2f} s ({before})"
        )
    print(f"geometric mean {stats.gmean(ratios):.2f}, worst {max(ratios):.2f}")
