"""A training step with the closed-form penalty, against one with a second backward pass."""

import time

import numpy as np
import torch

from bayes_transfer import irm
from tests.irm.references import RISKS, batch, double_backward

PENALTIES = {
    "closed form": lambda *given, loss: irm.penalty(*given, loss=loss, unbiased=False),
    "double backward": double_backward,
}


def speed(rounds: int = 30):
    """The ratio of CPU times, in rounds that alternate, and the largest gap between gradients."""
    torch.set_num_threads(1)
    for loss in RISKS:
        for widths, rows, steps in (((10,), 256, 40), ((392, 256, 256), 256, 3)):
            times, gap = _compare(loss, widths, rows, steps, rounds)
            low, median, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75])
            print(
                f"{loss:10} {widths!s:16} closed form / double backward: {median:.2f} "
                f"(quartiles {low:.2f} to {high:.2f}); relative gap in gradients {gap:.0e}"
            )


def _compare(loss, widths, rows, steps, rounds):
    torch.manual_seed(0)
    outputs, y = batch(loss, rows, 0, torch.float32)
    layers = []
    for width, following in zip(widths, [*widths[1:], outputs.shape[1]], strict=True):
        layers += [torch.nn.Linear(width, following), torch.nn.ReLU()]
    network, X = torch.nn.Sequential(*layers[:-1]), torch.randn(2, rows, widths[0])
    optimiser = torch.optim.SGD(network.parameters(), lr=0.0)

    def step(penalty):
        optimiser.zero_grad()
        total = sum(RISKS[loss](f, y) + 10 * penalty(f, y, loss=loss) for f in map(network, X))
        total.backward()
        optimiser.step()

    times, gradients = np.empty((rounds, 2)), {}
    for i in range(rounds):
        for j, (name, penalty) in enumerate(PENALTIES.items()):
            start = time.process_time()
            for _ in range(steps):
                step(penalty)
            times[i, j] = time.process_time() - start
            gradients[name] = torch.cat([p.grad.ravel() for p in network.parameters()])
    ours, usual = gradients.values()
    return times, float((ours - usual).abs().max() / usual.abs().max())
