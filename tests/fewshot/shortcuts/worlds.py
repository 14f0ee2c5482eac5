"""Simulated embeddings with a shortcut."""

import numpy as np


def tied(rng, y, rate, classes=2):
    """Each class itself at this rate, and otherwise another."""
    other = (y + rng.integers(1, classes, len(y))) % classes
    return np.where(rng.random(len(y)) < rate, y, other)


class World:
    """Classes that differ faintly, and a loud look for each of them."""

    def __init__(self, seed=0, classes=2, width=64, loudness=1.0, separation=0.3):
        self.rng = rng = np.random.default_rng(seed)
        self.spectrum = np.arange(1, width + 1) ** -0.35
        self.means = separation * rng.normal(size=(classes, width)) * self.spectrum
        self.looks = loudness * rng.normal(size=(classes, width)) * self.spectrum.mean()

    def rows(self, y, look=None):
        noise = self.rng.normal(size=(len(y), len(self.spectrum))) * self.spectrum
        return self.means[y] + noise + (0 if look is None else self.looks[look])

    def labelled(self, shots=40, rates=(0.95, 0.7)):
        """Rows, classes, environments and looks."""
        y, environment, _ = np.mgrid[: len(self.means), : len(rates), :shots].reshape(3, -1)
        look = tied(self.rng, y, np.array(rates)[environment], len(self.means))
        return self.rows(y, look), y, environment, look

    def new(self, rate, count=1000):
        y = np.arange(count) % len(self.means)
        return self.rows(y, tied(self.rng, y, rate, len(self.means))), y
