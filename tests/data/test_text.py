"""Every reader of text takes the encodings in which people save files."""

import gzip

import pytest

from bayes_transfer.data import text
from bayes_transfer.data.table_files.reading import TableFile

# How the file is saved, whether it starts with a byte-order mark, and the name that is reported.
FORMS = [
    ("utf-8", False, "utf-8"),
    ("utf-8", True, "utf-8"),
    ("cp1252", False, "cp1252"),
    ("utf-16-le", True, "utf-16le"),
    ("utf-16-be", True, "utf-16be"),
    ("utf-32-le", True, "utf-32le"),
]


def saved(path, lines, encoding, marked=False):
    path.write_bytes(("\ufeff" * marked + "\r\n".join(lines)).encode(encoding))
    return path


@pytest.mark.parametrize(("encoding", "marked", "reported"), FORMS)
@pytest.mark.parametrize("rows", [2, 1000])
@pytest.mark.parametrize("name", ["Genève", "Zürich", "São Paulo", "€ \u2013 œ"])
def test_an_accent_in_the_last_line_of_a_table(name, rows, encoding, marked, reported, tmp_path):
    lines = ["BMI;site", *["21;Bern"] * (rows - 1), f"22;{name}"]
    file = TableFile.open(saved(tmp_path / "t.csv", lines, encoding, marked), ["BMI", "site"])
    assert file.cells["site"].tolist() == ["Bern"] * (rows - 1) + [name]
    assert file.encoding == reported


@pytest.mark.parametrize(("encoding", "marked"), [form[:2] for form in FORMS])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_accent_in_the_last_piece_of_a_corpus(encoding, marked, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 64)
    path = saved(tmp_path / "t", ["rain in Bern"] * 50 + ["Genève café"], encoding, marked)
    path.write_bytes(pack(path.read_bytes()))
    expected = [["rain", "in", "bern"]] * 50 + [["genève", "café"]]
    assert list(text.Sentences(path, None, lines=True)) == expected


def test_a_named_encoding_is_the_only_candidate(tmp_path):
    path = saved(tmp_path / "t.csv", ["site,y", "Москва,1"], "cp1251")
    file = TableFile.open(path, encoding="Windows-1251")
    assert (file.cells["site"].item(), file.encoding) == ("Москва", "cp1251")
    assert list(text.Sentences(path, "cp1251", lines=True))[1] == ["москва"]
    for encoding, cause in [("utf-8", "not utf-8"), ("klingon", "unknown encoding")]:
        with pytest.raises(ValueError, match=f"t.csv: .*{cause}.*--encoding"):
            TableFile.open(path, encoding=encoding)
        with pytest.raises(ValueError, match=f"t.csv .*{cause}.*encoding="):
            list(text.Sentences(path, encoding, lines=True))


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_gets_one_message(content, tmp_path, caplog):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match="is empty"):
        TableFile.open(tmp_path / "t.csv")
    assert not caplog.records
