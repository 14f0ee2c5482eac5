"""A user's first hour, in an environment that holds the wheel and nothing else.

`.ci/wheel` runs this in an empty folder. The development tools change which versions an installer
picks, so the test suite cannot show that a plain install works.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.data.images.digits import digit_images


def command(line):
    subprocess.run([Path(sys.executable).with_name("bayes-transfer"), *line.split()], check=True)


def classify_photos():
    images, digits = digit_images(for_priors=False)
    for digit in (0, 1, 4):
        for i, image in enumerate(images[digits == digit][:10]):
            folder = Path("labelled" if i < 5 else "new", str(digit))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{i}.png")
    command("classify labelled new --out photos.csv --report photos.html")
    found = pd.read_csv("photos.csv", dtype=str)
    assert (found["prediction"] == found["image"].str[0]).mean() > 0.7


def fit_a_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": rng.choice([*"abcd"], 400), "dose": rng.normal(size=400)})
    table.assign(y=2 * table["dose"] + rng.normal(size=400)).to_excel("sites.xlsx", index=False)
    command("invariant sites.xlsx --target y --environment site --save fit.nc --report fit.html")
    assert abs(bt.load("fit.nc").effects().loc["dose", "mean"] - 2) < 0.2


def use_the_samplers_of_pymc():
    """The posterior is Gamma(6, 4)."""
    with pm.Model():
        pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=[1, 0, 3])
        idata = pm.sample(nuts_sampler="pymc", cores=1, random_seed=0, progressbar=False)
        assert abs(idata["posterior"]["rate"].mean() - 1.5) < 0.1
        drawn = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
    assert abs(drawn["posterior_predictive"]["count"].mean() - 1.5) < 0.15


def change_a_model():
    def careless_labels(model):
        careless = pm.Beta("careless", 2, 18)
        p = (1 - careless) * model["expected"] + careless / 2
        return bt.replace_distribution(model, "label", pm.Categorical.dist(p))

    y = np.arange(20) % 2
    X = np.random.default_rng(0).normal(size=(20, 8)) + 3 * y[:, None]
    classifier = bt.FewShotClassifier(
        None, model=careless_labels, target_accept=0.9, progressbar=False, random_state=0
    )
    assert classifier.fit(X[:10], y[:10]).score(X[10:], y[10:]) > 0.8


if __name__ == "__main__":
    assert Path(bt.__file__).is_relative_to(sys.prefix), "This is not the installed package."
    for use in (classify_photos, fit_a_table, use_the_samplers_of_pymc, change_a_model):
        use()
    print("The wheel works by itself.")
