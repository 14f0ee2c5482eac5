"""Text files: their bytes as text, and their text as a stream of sentences."""

import codecs
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Literal

import regex
from bs4.dammit import EncodingDetector, UnicodeDammit
from xopen import xopen

from bayes_transfer.runtime.files import PathLike

# Text without sentence marks is cut into pieces of this many words.
MAX_SENTENCE = 100
_CHUNK = 2**20
_BOUNDARY = re.compile(r"[.!?][\"'\u201d\u2019)\]]*\s|\n\s*\n")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")
_WORD = regex.compile(r"\p{L}[\p{L}\p{Mn}\p{Mc}]*")


def decode(raw: bytes, encoding: str | None) -> tuple[str, str]:
    """The text and its encoding: a byte-order mark's, or ``encoding``, or UTF-8, or cp1252."""
    names = [codecs.lookup(encoding).name] if encoding else ["utf-8", "cp1252"]
    # Any bytes are Latin-1, so the library stops there and never goes on to guess freely.
    # It logs a complaint about an empty text, which therefore gets a line end.
    found = UnicodeDammit(raw.ljust(4, b"\n"), user_encodings=[*names, "latin-1"])
    if found.original_encoding not in (found.detector.sniffed_encoding, *names):
        raise UnicodeError(f"its bytes are not {' or '.join(names)}")
    return found.unicode_markup or "", str(found.original_encoding)


@contextmanager
def opened(file: Path, mode: Literal["rb", "rt"] = "rb", encoding: str = "utf-8") -> Iterator[IO]:
    """The file, decompressed."""
    try:
        with xopen(file, mode, threads=0, encoding=encoding) as stream:
            yield stream
    except (PermissionError, UnicodeError, LookupError):
        raise
    except Exception as error:  # Each decompressor reports damage through types of its own.
        raise ValueError(f"The file is truncated or damaged ({error}). Copy it again.") from error


def words_of(text: str) -> list[str]:
    """Runs of letters with their accents and vowel signs, in lower case."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


class Sentences:
    """The sentences of text files, each as a list of words, streamed a megabyte at a time.

    ``source`` is a file, a folder of files, or a list of those. Files may be compressed. With
    ``lines``, every line ends a sentence; otherwise sentence marks and empty lines do. It can be
    iterated over more than once.
    """

    def __init__(
        self, source: PathLike | Sequence[PathLike], encoding: str | None, lines: bool
    ) -> None:
        paths = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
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
            # The encoding is judged by the first piece that is not ASCII, which is extended to the
            # end of a character.
            with opened(file) as stream:
                while (piece := stream.read(_CHUNK)) and piece.isascii():
                    pass
                piece += b"".join(takewhile(_BEYOND_ASCII.match, iter(lambda: stream.read(1), b"")))
            marked = EncodingDetector.strip_byte_order_mark(piece)[1]
            with opened(file, "rt", marked or decode(piece, self.encoding)[1]) as text:
                while chunk := text.read(_CHUNK):
                    if "\0" in chunk:
                        raise UnicodeError("it holds a NUL")
                    yield chunk
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{file} is not text ({error}). Name its encoding, as in encoding='cp1251' or "
                "'utf-16-le', or leave the file out."
            ) from error
        except ValueError as error:
            raise ValueError(f"{file} cannot be read to its end. {error}") from error


def _files(path: PathLike) -> list[Path]:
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
