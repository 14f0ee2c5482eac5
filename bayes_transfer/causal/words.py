"""Cause and effect between words, judged by their projections on a corpus (thesis, 5.3)."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.causal.learned import draw_frequencies, mean_embedding
from bayes_transfer.causal.proxies import Proxy
from bayes_transfer.causal.samples import standardised
from bayes_transfer.data import validation
from bayes_transfer.data.text import Sentences, words_of
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.runtime.estimators import Displayed, with_constructor
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, Seed

if TYPE_CHECKING:
    from gensim.models import Word2Vec

# Which of word2vec's vectors the proxy word and the judged word use.
_EMBEDDED = {
    "w2vii": ("input", "input"),
    "w2vio": ("input", "output"),
    "w2voi": ("output", "input"),
}
_COUNTED = ("counts", "prec-counts", "pmi", "prec-pmi")
PROJECTIONS = (*_EMBEDDED, *_COUNTED)
# While counting, the rarer half of the words is forgotten whenever there are this many.
_MAX_TYPES = 2_000_000
_MAX_EMBEDDED = 300_000
_MAX_CELLS = 2**27
_VECTORS = ("input", "output")


class Corpus:
    """Text from which two words become a scatter plot. It is streamed, and never held whole.

    The proxy variable runs over the ``vocabulary`` most frequent words. The text is read once now,
    once for each batch of words whose counts are asked for, and ``epochs`` times at the first use
    of word2vec, so the files must stay in place.

    Parameters
    ----------
    source
        A text file, a folder of them, or a list of those; plain, gzip or bzip2. Words are runs of
        letters, in lower case.
    min_count
        A word in fewer sentences than this is unknown.
    dimensions, epochs
        Of gensim's skip-gram model.
    lines
        Whether each line is a sentence. By default sentence marks and empty lines end them.
    encoding
        Of files that are in neither UTF-8 nor Windows-1252 and have no byte-order mark.

    Attributes
    ----------
    vocabulary_ : list of str
    n_words_, n_sentences_ : int

    Examples
    --------
    >>> corpus = Corpus("books/")  # doctest: +SKIP
    >>> "virus" in corpus, corpus.proxy("pmi").scatter("virus", "fever")  # doctest: +SKIP
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        *,
        vocabulary: int = 10_000,
        min_count: int = 5,
        dimensions: int = 300,
        epochs: int = 5,
        lines: bool = False,
        encoding: str | None = None,
        progressbar: bool = True,
        random_state: Seed = None,
    ) -> None:
        size = validation.positive_integer("vocabulary", vocabulary, least=20)
        least = validation.positive_integer("min_count", min_count)
        self._training = {
            "vector_size": validation.positive_integer("dimensions", dimensions),
            "epochs": validation.positive_integer("epochs", epochs),
            "seed": int(validation.random_generator(random_state).integers(2**31)),
        }
        self._sentences = Sentences(source, encoding, validation.flag("lines", lines))
        self._progressbar = progressbar
        self.n_words_ = self.n_sentences_ = 0
        counts: Counter[str] = Counter()
        for words in self._read("Counting words"):
            self.n_words_, self.n_sentences_ = self.n_words_ + len(words), self.n_sentences_ + 1
            counts.update(dict.fromkeys(words, 1).keys())
            if len(counts) > _MAX_TYPES:
                counts = Counter(dict(counts.most_common(_MAX_TYPES // 2)))
        self._frequency = {w: n for w, n in counts.most_common(_MAX_EMBEDDED) if n >= least}
        self.vocabulary_ = list(self._frequency)[:size]
        if len(self.vocabulary_) < 20:
            raise ValueError(
                f"Only {len(self.vocabulary_)} word(s) of the corpus occur in {least} sentences or "
                "more. Pass more text: millions of words are needed to be of use."
            )
        self._counts: dict[str, np.ndarray] = {}

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and " ".join(words_of(word)) in self._frequency

    def __repr__(self) -> str:
        return f"<Corpus of {self.n_words_:,} words in {self.n_sentences_:,} sentences>"

    def __sklearn_clone__(self) -> Self:
        return self

    def proxy(self, projection: str = "w2vii") -> Proxy:
        """The vocabulary under one of `project`'s projections, for `direction` or ``scatter``."""
        return _Words(self, validation.one_of("projection", projection, PROJECTIONS))

    def project(self, words: Sequence[str], projection: str) -> np.ndarray:
        """Word x vocabulary. For a word ``x`` and a word ``w`` of the vocabulary:

        - ``"w2vii"``, ``"w2vio"``, ``"w2voi"``: the product of w's and x's input or output vectors;
        - ``"counts"``: the share of sentences that hold both;
        - ``"pmi"``: that share, over the product of the shares that hold each;
        - ``"prec-counts"``, ``"prec-pmi"``: the same, where w first occurs before x first does.
        """
        validation.one_of("projection", projection, PROJECTIONS)
        known = self._known([words] if isinstance(words, str) else words)
        if projection in _EMBEDDED:
            proxy, own = _EMBEDDED[projection]
            return self._vectors(known, own) @ self._vectors(self.vocabulary_, proxy).T
        self._count(known)
        shares = np.array([self._counts[w][int("prec" in projection)] for w in known], "f4")
        shares /= self.n_sentences_
        if "pmi" in projection:
            shares /= np.outer(self._shares(known), self._shares(self.vocabulary_))
        return shares

    def baselines(self, pairs: ArrayLike) -> pd.DataFrame:
        """Scores that need no labels, by pair; positive says that the first word is the cause.

        ``frequency`` and ``precedence`` are differences in numbers of sentences. Each counted
        projection has a difference in ``entropy`` and in Weeds and Weir's precision, ``ws``.
        """
        first, second = self._pairs(pairs)
        partners: dict[str, set[str]] = {}
        for x, y in zip([*first, *second], [*second, *first], strict=True):
            partners.setdefault(x, set()).add(y)
        before: Counter[tuple[str, str]] = Counter()
        for words in self._read("Counting pairs"):
            found = [word for word in dict.fromkeys(words) if word in partners]
            before.update((x, y) for i, x in enumerate(found) for y in partners[x] & {*found[i:]})
        both = list(zip(first, second, strict=True))
        scores: dict[str, ArrayLike] = {
            "frequency": [self._frequency[x] - self._frequency[y] for x, y in both],
            "precedence": [before[x, y] - before[y, x] for x, y in both],
        }
        self._count([*first, *second])
        for projection in _COUNTED:
            rows = np.array([self.project(words, projection) for words in (first, second)])
            a, b = rows / np.maximum(rows.sum(axis=2, keepdims=True), 1e-30)
            scores[f"{projection} entropy"] = (special.entr(a) - special.entr(b)).sum(axis=1)
            scores[f"{projection} ws"] = ((a - b) * ((a > 0) & (b > 0))).sum(axis=1)
        return pd.DataFrame(scores, pd.MultiIndex.from_tuples(both, names=["x", "y"]))

    def _pairs(self, pairs: ArrayLike) -> tuple[list[str], list[str]]:
        table = np.asarray(pairs, dtype=object)
        if table.ndim != 2 or table.shape[1] != 2 or not len(table):
            raise ValueError(
                f"Pass pairs of words, such as [('virus', 'fever')]; got shape {table.shape}."
            )
        words = self._known(table.ravel().tolist())
        return words[::2], words[1::2]

    def _known(self, words: Iterable[str]) -> list[str]:
        given = list(words)
        if unknown := list(dict.fromkeys(word for word in given if word not in self)):
            near = difflib.get_close_matches(str(unknown[0]).lower(), self._frequency, 1, 0.8)
            raise ValueError(
                f"{len(unknown)} word(s) are not in the corpus, or too rare: {unknown[:20]}. "
                + (f"It has {near[0]!r}. " if near else "")
                + "Keep those for which `word in corpus` is true, or lower min_count."
            )
        return [words_of(word)[0] for word in given]

    def _shares(self, words: list[str]) -> np.ndarray:
        return np.array([self._frequency[word] for word in words], "f4") / self.n_sentences_

    def _read(self, job: str) -> Iterable[list[str]]:
        total = self.n_sentences_ or None
        return progress(self._sentences, job, "sentence", self._progressbar, total=total)

    def _count(self, words: list[str]) -> None:
        """Count the sentences in which each vocabulary word occurs with, and before, each word."""
        wanted, width = set(words), len(self.vocabulary_)
        if 2 * len(wanted) * width > _MAX_CELLS:
            raise ValueError(
                f"Counts for {len(wanted):,} words by a vocabulary of {width:,} are over the limit "
                f"of {_MAX_CELLS // 2:,} cells. Pass fewer words, or use a smaller vocabulary."
            )
        if 2 * len(wanted | self._counts.keys()) * width > _MAX_CELLS:
            self._counts = {w: counts for w, counts in self._counts.items() if w in wanted}
        new = {word: np.zeros((2, width), np.int32) for word in wanted - self._counts.keys()}
        places = {word: i for i, word in enumerate(self.vocabulary_)}
        for sentence in self._read("Counting neighbours") if new else ():
            if new.keys().isdisjoint(sentence):
                continue
            earlier: list[int] = []
            found = []
            for word in dict.fromkeys(sentence):
                if word in new:
                    found.append((new[word], len(earlier)))
                if word in places:
                    earlier.append(places[word])
            columns = np.array(earlier, int)
            for (together, after), count in found:
                together[columns] += 1
                after[columns[:count]] += 1
        self._counts |= new

    def _vectors(self, words: list[str], side: str) -> np.ndarray:
        model = self._word2vec
        rows = [model.wv.key_to_index[word] for word in words]
        return (model.wv.vectors if side == "input" else model.syn1neg)[rows]

    @cached_property
    def _word2vec(self) -> Word2Vec:
        """The trained model. It uses one worker, since with more a seed does not fix the result."""
        try:
            from gensim.models import Word2Vec
        except ImportError as error:
            raise ImportError(
                "The word2vec projections need gensim. Install it with `pip install gensim`, or "
                "the extra `words` of this package, on Python 3.12 or 3.13; or choose among the "
                "projections that count words."
            ) from error

        model = Word2Vec(sg=1, min_count=1, sample=1e-4, workers=1, **self._training)
        model.build_vocab_from_freq(self._frequency)
        rates = np.linspace(0.05, 0.0001, model.epochs + 1)
        for epoch in range(model.epochs):
            model.train(
                self._read(f"word2vec, pass {epoch + 1}"),
                total_examples=self.n_sentences_,
                epochs=1,
                start_alpha=rates[epoch],
                end_alpha=rates[epoch + 1],
            )
        return model


class _Words(Proxy[str, np.ndarray]):
    def __init__(self, corpus: Corpus, projection: str) -> None:
        self.corpus, self.projection = corpus, projection

    def draw(self, entities: list[str], rng: np.random.Generator) -> np.ndarray:
        """All of the vocabulary but the two words, which would be outliers."""
        known = self.corpus._known(entities)
        if self.projection in _COUNTED:
            self.corpus._count(known)
        return np.flatnonzero(~np.isin(self.corpus.vocabulary_, known))

    def project(self, draws: np.ndarray, entity: str) -> np.ndarray:
        return self.corpus.project([entity], self.projection)[0, draws]


@with_constructor
class WordPairClassifier(ClassifierMixin, Displayed, BaseEstimator):
    """Whether the first word of a pair causes the second, by a random forest for each projection.

    Each pair is learnt both ways round, and swapping it gives one minus the probability. That is a
    forest's share of votes, and is not calibrated (thesis, 5.3.4).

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
        from sklearn.ensemble import RandomForestClassifier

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
