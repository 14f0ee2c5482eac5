"""Files from the model hub: from its cache without any request, or else by a watched download."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm

_PATIENCE = "BAYES_TRANSFER_HUB_TIMEOUT"


def fetch(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """The first of these files that the repository has. Its folder is named after the commit."""
    for name in names:
        found = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(found, str):
            return Path(found)
    for name in names[:-1]:
        with suppress(RemoteEntryNotFoundError):
            return _download(repository, name, revision)
    return _download(repository, names[-1], revision)


def _download(repository: str, name: str, revision: str | None) -> Path:
    """Wait for as long as bytes arrive, here or in another process that downloads the same file.

    The client's own time limits will not do: they differ by protocol, and retries multiply them.
    """
    patience, received = _patience(), 0
    result: Future[str] = Future()
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))

    class Counting(tqdm):
        def update(self, n: int | None = 1) -> bool | None:
            nonlocal received
            received += n or 0
            return super().update(n)

    def run() -> None:
        try:
            path = huggingface_hub.hf_hub_download(
                repository, name, revision=revision, tqdm_class=Counting
            )
            result.set_result(path)
        except Exception as error:
            result.set_exception(error)

    def progress() -> tuple[int, int]:
        with suppress(FileNotFoundError):  # A file is renamed once it is whole.
            return received, sum(file.stat().st_size for file in blobs.glob("blobs/*"))
        return received, -1

    # By default the client is silent until it has 10 MB, which takes minutes on a slow line.
    usual, constants.DOWNLOAD_CHUNK_SIZE = constants.DOWNLOAD_CHUNK_SIZE, 2**13
    try:
        before, quiet = progress(), 0
        threading.Thread(target=run, daemon=True).start()  # A stalled one must not delay the exit.
        while not wait([result], timeout=1).done:
            before, quiet = (now := progress()), quiet + 1 if now == before else 0
            if quiet >= patience:
                raise TimeoutError(
                    f"The download of {name} stalled, with nothing received for {patience} s. Try "
                    f"again, or allow more seconds in {_PATIENCE}."
                )
    finally:
        constants.DOWNLOAD_CHUNK_SIZE = usual
    return Path(result.result())


def _patience() -> int:
    given = os.environ.get(_PATIENCE) or "30"
    if not given.isdecimal() or not int(given):
        raise ValueError(f"{_PATIENCE} is {given!r}. Set it to a whole number of seconds.")
    return int(given)
