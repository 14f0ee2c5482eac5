"""The file format: what each kind of file holds, and the migrations from earlier formats."""

from bayes_transfer.storage.files import (
    FORMAT,
    FORMAT_VERSION,
    check_same_run,
    complete,
    read,
    write,
)
from bayes_transfer.storage.records import Saved, pack, unpack

__all__ = [
    "FORMAT",
    "FORMAT_VERSION",
    "Saved",
    "check_same_run",
    "complete",
    "pack",
    "read",
    "unpack",
    "write",
]
