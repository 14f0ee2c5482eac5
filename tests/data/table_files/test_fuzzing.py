"""Whatever a file holds, a reader gives its content or a ValueError that names the file."""

import bz2
import csv
import gzip
import io

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bayes_transfer.data import text
from bayes_transfer.data.table_files.reading import TableFile


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def joined(pieces, separators, most):
    return st.builds(str.join, st.sampled_from(separators), st.lists(pieces, max_size=most))


def damaged(content, place, value):
    place %= len(content)
    return content[:place] + bytes([value]) + content[place + 1 :]


AWKWARD = [
    *(
        "",
        "y",
        "1",
        "-2.5",
        "1,5",
        "1.234",
        "1 000",
        "1e999",
        "inf",
        "(3)",
        "5%",
        "$",
        "()",
        "2.5-",
    ),
    *(
        "NA",
        "-",
        "true",
        "Total",
        "#",
        '"',
        "'",
        "sep=",
        "Unnamed: 0",
        "\u00a0",
        "\u0663",
        "\u00b2",
    ),
    *(
        "2024-01-02",
        "2024-13-45T9",
        "0000-01-01",
        "2024/1/2 3:04+05:00",
        "9999-12-31 23:59:59.1234567",
    ),
    *("1/2/24", "13.01.2024 7:08", "31/2/2024 x:y:z:w", "2 Jan 2024", "Mayday 99, 00"),
]
CHARACTERS = (st.integers(0, 127) | st.integers(0, 0xD7FF)).map(chr)
CELLS = st.sampled_from(AWKWARD) | joined(CHARACTERS, [""], 3)
# A column of one kind of cell reaches the number and date parsers, as a mixed one seldom does.
GRIDS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3).map(
    lambda columns: "\n".join(map(";".join, ["xyz"[: len(columns)], *zip(*columns, strict=True)]))
)
TEXTS = GRIDS | joined(joined(CELLS, [",", ";", "\t", ""], 3), ["\n", "\r\n", "\r"], 4)
ENCODED = st.builds(str.encode, TEXTS, st.sampled_from(["utf-8", "utf-16"]))
PACKED = st.builds(
    lambda pack, content: pack(content),
    st.sampled_from([lambda c: gzip.compress(c, mtime=0), bz2.compress]),
    ENCODED,
)
STARTS = st.sampled_from([b"", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xff\xfe"])
FILES = st.one_of(
    GRIDS.map(str.encode),
    ENCODED,
    st.builds(damaged, PACKED, st.integers(0, 99), st.integers(0, 255)),
    st.builds(bytes.__add__, STARTS, st.binary(max_size=20)),
)
BROKEN_GZIP = damaged(gzip.compress(b"x,y\n1,2\n", mtime=0), 10, 7)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing") / "input"


@seeded(100)
@given(content=FILES, required=st.sampled_from([(), ("x",)]))
@example(content=BROKEN_GZIP, required=())
def test_any_bytes_give_a_table_or_a_message_of_ours(file, content, required):
    file.write_bytes(content)
    try:
        table = TableFile.open(file, required=required).table()
    except ValueError as error:
        # Ours state a cause and then a remedy. A library's are one phrase.
        cause, _, remedy = str(error).removeprefix(f"{file}: ").rpartition(". ")
        assert str(error).startswith(str(file)) and cause and remedy.endswith(".")
    else:
        assert len(table) and set(required) <= set(table.columns)


NAMES = st.text("abé ,;|\t\"'\n1.#", max_size=6).map("q{}q".format)


@seeded(30)
@given(
    rows=st.lists(st.tuples(NAMES, st.floats(allow_nan=False) | st.none()), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_written_table_is_read_back(file, rows, separator, mark, ending, encoding):
    written = [(name, "" if x is None else repr(x).replace(".", mark)) for name, x in rows]
    writer = csv.writer(stream := io.StringIO(), delimiter=separator, lineterminator=ending)
    writer.writerows([("name", "x"), *written])
    file.write_bytes(stream.getvalue().encode(encoding))
    table = TableFile.open(file, required=["name", "x"], decimal=mark, encoding=encoding).table()
    expected = pd.DataFrame(rows, table.index, ["name", "x"]).astype({"x": float})
    pd.testing.assert_frame_equal(table, expected, check_exact=True)


@seeded(60)
@given(content=FILES, lines=st.booleans())
@example(content=BROKEN_GZIP, lines=False)
def test_any_bytes_give_sentences_or_name_the_file(file, content, lines):
    file.write_bytes(content)
    try:
        sentences = list(text.Sentences(file, "utf-8", lines))
    except ValueError as error:
        assert str(error).startswith(str(file))
    else:
        assert all(0 < len(words) <= text.MAX_SENTENCE for words in sentences)


@seeded(100)
@given(joined(CHARACTERS, [""], 10))
@example("\u0130stanbul J\u030c")
def test_a_word_of_a_text_can_be_looked_up_as_itself(content):
    assert all(text.words_of(word) == [word] for word in text.words_of(content))


WORDS = st.sampled_from(["rain", "café", "вода", "雨", "हिन्दी", "தமிழ்"])


@seeded(30)
@given(
    sentences=st.lists(st.lists(WORDS, min_size=1, max_size=4), max_size=6),
    space=st.sampled_from([" ", ", ", "\r\n", " 3.5 ", "\u00a0"]),
    stop=st.sampled_from([". ", '?" ', "!\n", "\n \n", "\r\n\r\n"]),
    chunk=st.integers(50, 70),
)
def test_written_sentences_are_read_back(file, sentences, space, stop, chunk):
    file.write_bytes(stop.join(map(space.join, sentences)).upper().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK", chunk)
        assert list(text.Sentences(file, "utf-8", False)) == sentences
