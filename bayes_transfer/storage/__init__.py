"""The file format: what each kind of file holds, and the migrations from earlier formats."""

from bayes_transfer.storage.files import FORMAT, FORMAT_VERSION, complete, read, write
from bayes_transfer.storage.records import Saved, pack, unpack

__all__ = ["FORMAT", "FORMAT_VERSION", "Saved", "complete", "pack", "read", "unpack", "write"]
