"""Section 3.4.2 of the thesis, and distortions beyond its ten. Each run prints one line."""

import time
import warnings
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import bayes_transfer as bt
from tests.benchmarks.mechanisms.material import COLOUR, DEVELOPMENT, UNSEEN, classify, load

distort, TEN = bt.mechanisms.distort, bt.mechanisms.MECHANISMS
OPEN = {"n_experts": 10, "recover": False}
# Each experiment's number of runs, and its arguments.
EXPERIMENTS = {
    "default": (10, {}),
    "64-clean": (2, {"n_clean": 64}),
    "unseen": (2, {"mechanisms": UNSEEN}),
    "development": (1, {"mechanisms": DEVELOPMENT}),
    "too-few": (1, {"n_experts": 6}),
    "too-many": (1, {"n_experts": 16}),
    "random-start": (1, {"identity_start": False}),
    "open": (2, OPEN),
    "open-random-start": (1, {**OPEN, "identity_start": False}),
    "one-network": (
        1,
        {
            "architecture": "thesis",
            "recover": False,
            "n_experts": 1,
            "width": 64,
            "n_iterations": 400,
        },
    ),
}


def digits(mechanisms=TEN, n_clean=30_000, seed=0):
    """Clean digits, other digits distorted, and the test digits distorted with their labels."""
    train, (test, labels) = load("mnist-train")[0], load("mnist-test")
    clean = np.random.default_rng(seed).permutation(train[:30_000])[:n_clean]
    heap = distort(train[30_000:], mechanisms, random_state=seed).images
    return clean, heap, distort(test, mechanisms, random_state=seed), labels


def error(images, truth):
    """The root-mean-square error of the pixels, on the scale 0 to 1."""
    return float(np.sqrt(np.mean((images / np.float32(255) - truth / np.float32(255)) ** 2)))


def by_mechanism(winners, restored, test, labels):
    """A mechanism is learnt if the classifier gets 85% of its digits right, and the expert that
    wins most of them wins most of no other mechanism."""
    frame = pd.DataFrame(
        {
            "before": classify(test.images) == labels,
            "after": classify(restored) == labels,
            "expert": winners,
        }
    ).groupby(test.mechanism)
    table = frame[["before", "after"]].mean()
    table["expert"] = frame["expert"].agg(lambda won: won.mode()[0])
    table["learnt"] = (table["after"] >= 0.85) & ~table["expert"].duplicated(keep=False)
    return table


def run(name, seed, mechanisms=TEN, n_clean=30_000, **arguments):
    clean, heap, test, labels = digits(mechanisms, n_clean, seed)
    experts = bt.mechanisms.CompetingExperts(progressbar=False, random_state=seed, **arguments)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=bt.mechanisms.SpecialisationWarning):
        experts.fit(clean, heap)
    seconds = time.process_time() - start
    probabilities, restored = experts.predict_proba(test.images), experts.transform(test.images)
    table = by_mechanism(probabilities.argmax(1), restored, test, labels)
    status = experts.summary()["status"]
    crowded = set(table["expert"][table["expert"].duplicated()])
    result = {
        "before": table["before"].mean(),
        "after": table["after"].mean(),
        "learnt": table["learnt"].sum(),
        "error": error(restored, load("mnist-test")[0]),
        "crowded": len(crowded),
        "flagged rightly": len(crowded & set(status.index[status == "holds several kinds"])),
        "flagged": (status == "holds several kinds").sum(),
        "idle": (status == "idle").sum(),
        "CPU seconds": seconds,
    }
    print(name, seed, *(f"{key} {value:.4g};" for key, value in result.items()), flush=True)
    return experts, table, result


def letters(experts):
    """Digits' experts on Omniglot letters, and on combined distortions of both."""
    digit_images, labels = (part[:1000] for part in load("mnist-test"))
    symbols = np.random.default_rng(0).permutation(load("omniglot-28")[0])[:1000]
    known = distort(digit_images, random_state=0)
    right = pd.Series(experts.predict(known.images)).groupby(known.mechanism).median().astype(int)

    single = distort(symbols, random_state=0)
    told = np.empty_like(symbols)
    for name, expert in right.items():
        rows = single.mechanism == name
        told[rows] = experts.transform(single.images[rows], experts=[expert])
    result = {
        "letters: error before": error(single.images, symbols),
        "letters: right expert given": error(told, symbols),
        "letters: expert chosen": error(experts.transform(single.images), symbols),
        "letters: share chosen rightly": np.mean(
            experts.predict(single.images) == right[single.mechanism]
        ),
    }
    order = ["up left", "inversion", "noise"]
    for what, truth in [("letters", symbols[:300]), ("digits", digit_images[:300])]:
        combined = truth
        for name in order:
            combined = distort(combined, name, random_state=0).images
        ways = {
            "before": combined,
            "chain given": experts.transform(
                combined, experts=right[["inversion", "noise", "up left"]]
            ),
            "chain searched": experts.transform(combined, steps=3),
        }
        for way, images in ways.items():
            result[f"three on {what}: error, {way}"] = error(images, truth)
            if what == "digits":
                result[f"three on digits: accuracy, {way}"] = np.mean(
                    classify(images) == labels[:300]
                )
    return result


def study(
    experiments: Annotated[list[str] | None, typer.Argument(help=", ".join(EXPERIMENTS))] = None,
    runs: Annotated[int | None, typer.Option(help="Instead of each experiment's own.")] = None,
):
    """The thesis's experiments and ablations on MNIST, and other distortions."""
    images, labels = load("mnist-test")
    print(f"The classifier on clean test digits: {np.mean(classify(images) == labels):.4f}")
    for name in experiments or EXPERIMENTS:
        usual, arguments = EXPERIMENTS[name]
        fits, tables, results = zip(
            *(run(name, seed, **arguments) for seed in range(runs or usual)), strict=True
        )
        print(pd.DataFrame(results).agg(["mean", "min", "max"]).round(4).to_string())
        means = pd.concat(tables).groupby(level=0)[["before", "after", "learnt"]].mean()
        print(means.T.round(3).to_string())
        if name == "default":
            print(pd.DataFrame(map(letters, fits[:3])).agg(["mean", "min", "max"]).T.round(3))


def photos(runs: int = 2):
    """Five distortions of CIFAR-100's colour photos, by the error of the pixels."""
    images, truth = load("cifar100-test")[0], load("cifar100-train-50")[0]
    errors = []
    for seed in range(runs):
        clean, other = np.split(np.random.default_rng(seed).permutation(images), 2)
        experts = bt.mechanisms.CompetingExperts(progressbar=False, random_state=seed)
        experts.fit(clean, distort(other, COLOUR, random_state=seed).images)
        test = distort(truth, COLOUR, random_state=seed)
        for when, shown in [("before", test.images), ("after", experts.transform(test.images))]:
            rows = {name: test.mechanism == name for name in COLOUR}
            errors.append({"": when} | {n: error(shown[r], truth[r]) for n, r in rows.items()})
    print(pd.DataFrame(errors).groupby("", sort=False).mean().round(3).to_string())
