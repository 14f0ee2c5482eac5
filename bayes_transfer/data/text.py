"""Text files as a stream of sentences."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from xopen import xopen

from bayes_transfer.runtime.files import PathLike

# Text without sentence marks is cut into pieces of this many words.
MAX_SENTENCE = 100
_CHUNK = 2**20
_BOUNDARY = re.compile(r"[.!?][\"'\u201d\u2019)\]]*\s|\n\s*\n")
_LETTERS = r"[^\W\d_]+"
_PLAIN_WORD = re.compile(_LETTERS)


def words_of(text: str) -> list[str]:
    """Runs of letters with their accents and vowel signs, in lower case."""
    word = _PLAIN_WORD if text.isascii() else _marked_word()
    return word.findall(unicodedata.normalize("NFC", text.lower()))


@cache
def _marked_word() -> re.Pattern[str]:
    """``re`` has no class of combining marks, and takes them for the end of a word."""
    marks = "".join(c for c in map(chr, range(2**16)) if unicodedata.category(c) in ("Mn", "Mc"))
    return re.compile(f"{_LETTERS}(?:[{marks}]+(?:{_LETTERS})?)*")


class Sentences:
    """Iterating gives each sentence's words, and can be repeated. A megabyte is held at a time.

    ``source`` is a file, a folder of files, or a list of those. Files may be compressed. With
    ``lines``, every line ends a sentence; otherwise sentence marks and empty lines do.
    """

    def __init__(self, source: PathLike | Sequence[PathLike], encoding: str, lines: bool) -> None:
        paths = source if isinstance(source, list | tuple) else [source]
        self.files = [file for path in paths for file in _files(path)]
        self.encoding, self.lines = encoding, lines

    def __iter__(self) -> Iterator[list[str]]:
        for file in self.files:
            for sentence in self._split(file):
                words = words_of(sentence)
                for start in range(0, len(words), MAX_SENTENCE):
                    yield words[start : start + MAX_SENTENCE]

    def _split(self, file: Path) -> Iterator[str]:
        rest = ""
        for chunk in self._chunks(file):
            *whole, rest = _BOUNDARY.split(
                rest + (chunk.replace("\n", "\n\n") if self.lines else chunk)
            )
            yield from whole
            if len(rest) > _CHUNK:
                before, _, last = rest.rpartition(" ")
                yield before or last
                rest = last if before else ""
        yield rest

    def _chunks(self, file: Path) -> Iterator[str]:
        try:
            with xopen(file, "rt", threads=0, encoding=self.encoding) as text:
                while chunk := text.read(_CHUNK):
                    if "\0" in chunk:
                        raise UnicodeError
                    yield chunk
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{file} is not text in {self.encoding}. Name its encoding, as in "
                "encoding='cp1252' or 'utf-16', or leave the file out."
            ) from error
        except Exception as error:  # Each decompressor reports damage through types of its own.
            raise ValueError(
                f"{file} cannot be read to its end ({error}). Copy it again."
            ) from error


def _files(path: Any) -> list[Path]:
    root = Path(path).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"There is no file or folder {str(path)[:200]}. Check the path.")
    if not root.is_dir():
        return [root]
    return [
        file
        for file in sorted(root.rglob("*"))
        if file.is_file()
        and file.name not in ("Thumbs.db", "desktop.ini")
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    ]
