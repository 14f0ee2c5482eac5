"""Classifiers of word pairs, trained on pairs whose direction is known (thesis, 5.3.4)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.causal.scatter.learned import draw_frequencies, mean_embedding
from bayes_transfer.causal.scatter.samples import standardised
from bayes_transfer.causal.words.corpus import PROJECTIONS, Corpus
from bayes_transfer.data import validation
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.runtime.constructors import with_constructor
from bayes_transfer.runtime.display import Displayed
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, Seed

_VECTORS = ("input", "output")


@with_constructor
class WordPairClassifier(ClassifierMixin, Displayed, BaseEstimator):
    """Whether the first word of a pair causes the second, by a random forest for each projection.

    Each pair is learnt both ways round, and swapping it gives one minus the probability. That is a
    forest's share of votes, and is not calibrated.

    Parameters
    ----------
    corpus
        A `Corpus` that knows every word.
    method
        ``"distribution"`` is RCC: it sees only the shape of the pair's scatter plot.
        ``"features"`` sees both words' projections whole, and so can learn which kinds of word tend
        to be causes.
    projections
        One of `Corpus.project`'s or several, which vote by their mean probability; by default all
        seven. ``"features"`` also takes ``"input"`` and ``"output"``, word2vec's own vectors.
    trees
        In each forest.

    Examples
    --------
    >>> clf = WordPairClassifier(corpus).fit([("rain", "flood"), ("ash", "fire")], [True, False])
    >>> clf.predict_proba([("virus", "fever")])  # doctest: +SKIP
    """

    corpus: Corpus
    _: KW_ONLY
    method: str = "distribution"
    projections: str | Sequence[str] = PROJECTIONS
    trees: int = 500
    random_state: Seed = None

    def fit(self, X: ArrayLike, y: ColumnLike = None) -> Self:
        """``y`` is true where the first word of a pair in ``X`` is the cause (default: all)."""
        names, trees = self._projections(), validation.positive_integer("trees", self.trees)
        first, second = self.corpus._pairs(X)
        forward = np.ones(len(first), bool) if y is None else np.asarray(y)
        if forward.shape != (len(first),) or not np.isin(forward, [0, 1]).all():
            raise ValueError(
                f"y must hold True or False for each of the {len(first)} pairs: whether its first "
                "word is the cause."
            )
        rng, truth = validation.random_generator(self.random_state), forward.astype(bool)
        frequencies, forests = draw_frequencies(rng), {}
        for name in progress(names, "Training", "forest", self.corpus._progressbar):
            forest = RandomForestClassifier(trees, random_state=int(rng.integers(2**31)))
            rows = self._both_ways(first, second, name, frequencies)
            forests[name] = forest.fit(rows, np.r_[truth, ~truth])
        self._frequencies, self._forests = frequencies, forests
        self.classes_ = np.array([False, True])
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Pair x class; the second column is for "the first word is the cause"."""
        check_is_fitted(self)
        first, second = self.corpus._pairs(X)
        leads = []
        for name, forest in self._forests.items():
            rows = self._both_ways(first, second, name, self._frequencies)
            leads.append(np.subtract(*np.split(forest.predict_proba(rows)[:, 1], 2)) / 2)
        return 0.5 + np.outer(np.mean(leads, axis=0), [-1, 1])

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Whether each pair's first word is the more probable cause."""
        return self.predict_proba(X)[:, 1] > 0.5

    def _overview(self) -> tuple[str, None]:
        text = f"One forest votes for each of {listed(self._forests)}."
        return f"{text} The probabilities are shares of votes, and are not calibrated.", None

    def _projections(self) -> list[str]:
        if not isinstance(self.corpus, Corpus):
            raise TypeError(f"corpus must be a bt.causal.Corpus; got {self.corpus!r}.")
        method = validation.one_of("method", self.method, ("distribution", "features"))
        names = [self.projections] if isinstance(self.projections, str) else self.projections
        choices = PROJECTIONS + _VECTORS * (method == "features")
        return [validation.one_of("projections", name, choices) for name in list(names) or [""]]

    def _both_ways(
        self, first: list[str], second: list[str], name: str, frequencies: np.ndarray
    ) -> np.ndarray:
        """A row for each pair, and then one for each pair swapped."""
        words, places = np.unique([first, second], return_inverse=True)
        read = self.corpus._vectors if name in _VECTORS else self.corpus.project
        table, pairs = read(words.tolist(), name), places.reshape(2, -1).T
        if self.method == "features":
            return table[np.r_[pairs, pairs[:, ::-1]]].reshape(2 * len(pairs), -1)
        table = standardised(table)
        rows = np.array([mean_embedding(table[x], table[y], frequencies) for x, y in pairs])
        return np.r_[rows, rows.mT].reshape(2 * len(pairs), -1)
