"""The corpus, its projections and the classifiers of word pairs."""

import bz2
import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score

import bayes_transfer as bt
from bayes_transfer.data import text
from tests.causal.material import CAUSES, EFFECTS, FILLERS, planted_sentences

SENTENCES = [list(map(str, words)) for words in planted_sentences()]
PAIRS = np.c_[CAUSES, EFFECTS]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text(" ".join(" ".join(words).capitalize() + "." for words in SENTENCES))
    return bt.causal.Corpus(path, dimensions=16, epochs=40, random_state=0)


def share(*words, ordered=False):
    held = [s for s in SENTENCES if all(word in s for word in words)]
    return sum(not ordered or s.index(words[0]) < s.index(words[1]) for s in held) / len(SENTENCES)


@pytest.mark.parametrize("projection", ["counts", "prec-counts", "pmi", "prec-pmi"])
def test_counted_projections_match_their_definitions(corpus, projection):
    x = FILLERS[3]
    expected = [
        share(w, x, ordered="prec" in projection)
        / (share(w) * share(x) if "pmi" in projection else 1)
        for w in corpus.vocabulary_
    ]
    np.testing.assert_allclose(corpus.project([x.upper()], projection)[0], expected, rtol=1e-5)


def test_without_gensim_only_word2vec_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim.models", None)
    (tmp_path / "a.txt").write_text(f"{' '.join(FILLERS)}. " * 5)
    corpus = bt.causal.Corpus(tmp_path)
    assert len(corpus.project(FILLERS[:2], "counts")) == 2
    with pytest.raises(ImportError, match="pip install gensim"):
        corpus.project(FILLERS[:2], "w2vii")


def test_word2vec_projections(corpus):
    pytest.importorskip("gensim")
    ii, io, oi = (corpus.project(corpus.vocabulary_, p) for p in ("w2vii", "w2vio", "w2voi"))
    np.testing.assert_allclose(ii, ii.T, atol=1e-5)
    np.testing.assert_allclose(io, oi.T, atol=1e-5)
    assert stats.spearmanr(oi.ravel(), corpus.project(corpus.vocabulary_, "pmi").ravel())[0] > 0.1


def test_baselines(corpus):
    pytest.importorskip("gensim")
    scores, (x, y) = corpus.baselines(PAIRS), PAIRS[0]
    a, b = corpus.project([x, y], "counts")
    expected = {
        "frequency": len(SENTENCES) * (share(x) - share(y)),
        "precedence": len(SENTENCES) * share(x, y),
        "counts entropy": stats.entropy(a) - stats.entropy(b),
        "counts ws": a[b > 0].sum() / a.sum() - b[a > 0].sum() / b.sum(),
    }
    assert scores.loc[(x, y), list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(corpus.baselines(PAIRS[:, ::-1]), -scores, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "projections"),
    [("distribution", ["counts", "prec-pmi", "w2vii"]), ("features", "pmi"), ("features", "input")],
)
def test_classifiers_learn_the_planted_direction(corpus, method, projections):
    pytest.importorskip("gensim")
    forward = np.arange(len(PAIRS)) % 2 == 0
    X = np.where(forward[:, None], PAIRS, PAIRS[:, ::-1])
    clf = bt.causal.WordPairClassifier(
        corpus, method=method, projections=projections, trees=20, random_state=0
    )
    assert cross_val_score(clf, X, forward, cv=KFold(3, shuffle=True, random_state=0)).mean() > 0.75
    clf.fit(PAIRS[:20])
    assert f"{np.ravel(projections)[-1]}. The probabilities" in clf._repr_mimebundle_()["text/html"]
    np.testing.assert_array_equal(clf.predict_proba(X), clf.predict_proba(X[:, ::-1])[:, ::-1])


def test_words_as_a_proxy(corpus):
    result = bt.causal.direction(*map(str, PAIRS[0]), proxy=corpus.proxy("pmi"))
    others = ~np.isin(corpus.vocabulary_, PAIRS[0])
    np.testing.assert_array_equal(
        result.data[PAIRS[0]].T, corpus.project(PAIRS[0], "pmi")[:, others]
    )
    with pytest.raises(ValueError, match=r"2 word.*'bakk', 'two words'.*It has 'bak'"):
        corpus.baselines([("bakk", "two words")])


@pytest.mark.parametrize("chunk", [40, 41, 2**20])
def test_sentences_do_not_depend_on_the_files_form(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(text, "_CHUNK", chunk)
    content = '\ufeffCafe\u0301 rain, 3.5 mm\r\nof it. "Floods?!" Yes\r\n\r\nThe END' * 3
    for name, pack in {"a": bytes, "b": gzip.compress, "c": bz2.compress}.items():
        (tmp_path / name).write_bytes(pack(content.encode()))
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    first, middle = ["café", "rain", "mm", "of", "it"], [["floods"], ["yes"]]
    expected = [first, *middle, *[["the", "end", *first], *middle] * 2, ["the", "end"]]
    assert list(text.Sentences(tmp_path, "utf-8", False)) == 3 * expected
    assert next(iter(text.Sentences(tmp_path, "utf-8", True))) == first[:3]
    (tmp_path / "a").write_text("word " * 1000)
    assert sum(map(len, text.Sentences(tmp_path / "a", "utf-8", False))) == 1000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Ť".encode("cp1250"), "encoding"),
        (b"tiny", "more text"),
        (gzip.compress(b"a b")[:-9], "end"),
    ],
)
def test_bad_corpora(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bt.causal.Corpus(tmp_path / "text")


def test_the_guide_runs(corpus, tmp_path, monkeypatch):
    pytest.importorskip("gensim")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    extra = "rain flood virus fever fire smoke. " * 5
    Path("books").mkdir()
    Path("books/a.txt").write_text(extra + corpus._sentences.files[0].read_text())
    guide, names = Path(__file__).parents[2] / "docs" / "cause-or-effect.md", {}
    for block in re.findall(r"```python\n(.*?)```", guide.read_text("utf-8"), re.S):
        exec(block, names)
    assert names["result"].verdict == "x causes y"
