"""The time until the fixed classifier reaches 95%, beside the literal algorithm."""

import time
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import torch

import bayes_transfer as bt
from bayes_transfer.mechanisms.training import Run
from tests.benchmarks.mechanisms.material import classify
from tests.benchmarks.mechanisms.study import by_mechanism, digits

LITERAL = {"architecture": "thesis", "recover": False, "n_experts": 10}


def race(name, every, limit, seed, **arguments):
    """CPU seconds, with the start and without the scoring, and whether 95% was reached."""
    clean, heap, test, labels = digits(seed=seed)
    test, labels = type(test)(*(part[:1000] for part in test)), labels[:1000]
    images = torch.tensor(test.images)[:, None] / 255
    experts = bt.mechanisms.CompetingExperts(progressbar=False, random_state=seed, **arguments)
    spent, start, accuracy, step = 0.0, time.process_time(), 0.0, Run.step

    def scored_step(run):
        nonlocal spent, start, accuracy
        step(run)
        if run.iteration % every:
            return
        spent += time.process_time() - start
        winners = run.committee.probabilities(images).argmax(1)
        outputs = run.committee.outputs(images, winners).clamp(0, 1)
        restored = (255 * outputs[:, 0]).round().byte().numpy()
        accuracy = np.mean(classify(restored) == labels)
        learnt = by_mechanism(winners.numpy(), restored, test, labels)["learnt"].sum()
        print(
            f"{name}: iteration {run.iteration}, {spent:.0f} s, {accuracy:.3f}, {learnt} learnt",
            flush=True,
        )
        if accuracy >= 0.95 or spent > limit:
            raise StopIteration
        start = time.process_time()

    with patch.object(Run, "step", scored_step), suppress(StopIteration):
        experts.fit(clean, heap)
    return spent, accuracy >= 0.95


def speed(seed: int = 0, limit: float = 1500):
    """Time to 95% on 1,000 distorted test digits, for the default and the literal algorithm."""
    ours, reached = race("default", 10, limit, seed)
    literal, caught_up = race("literal", 100, limit, seed, **LITERAL)
    assert reached, "The default did not reach 95%."
    print(
        f"The literal algorithm takes {'' if caught_up else 'over '}{literal / ours:.0f}x as long."
    )
