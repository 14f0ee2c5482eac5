"""Cause or effect: two variables, images or words (thesis, chapters 2 and 5)."""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

if TYPE_CHECKING:
    from bayes_transfer.causal.corpus import Corpus
    from bayes_transfer.causal.frames import order_frames
    from bayes_transfer.causal.pairs import direction
    from bayes_transfer.causal.proxies import Patches, Proxy
    from bayes_transfer.causal.simulator import simulate_pair
    from bayes_transfer.causal.words import WordPairClassifier

__all__ = [
    "Corpus",
    "Patches",
    "Proxy",
    "WordPairClassifier",
    "direction",
    "order_frames",
    "simulate_pair",
]

__getattr__, __dir__ = exports(
    __name__,
    {
        "Corpus": ".corpus",
        "Patches": ".proxies",
        "Proxy": ".proxies",
        "WordPairClassifier": ".words",
        "direction": ".pairs",
        "order_frames": ".frames",
        "simulate_pair": ".simulator",
    },
)
