"""A model's files: from a folder, the hub's cache without any request, or a watched download."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm

_PATIENCE = "BAYES_TRANSFER_HUB_TIMEOUT"
# The names under which weights are published. Safetensors come first, as they hold no code.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_TOKENIZER = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
)


class _Absent(OSError):
    """The hub says that a repository has no such file."""


@dataclass(frozen=True)
class Files:
    """A ``folder`` of the user's, or the one that holds a commit of the hub's ``repository``."""

    folder: Path
    repository: str | None = None

    @classmethod
    def published(cls, repository: str, revision: str | None, first: str) -> Self:
        """The ``first`` file settles the commit."""
        return cls(fetch(repository, [first], revision).parent, repository)

    def find(self, names: Sequence[str]) -> Path | None:
        """The first of these files that the model has."""
        if self.repository is not None:
            with suppress(_Absent):
                return fetch(self.repository, names, self.folder.name)
            # The client's own record of absent files, which it does not keep behind a mirror.
            for name in names:
                absent = self.folder.parents[1] / ".no_exist" / self.folder.name / name
                with suppress(OSError):
                    absent.parent.mkdir(parents=True, exist_ok=True)
                    absent.touch()
        return next((self.folder / name for name in names if (self.folder / name).is_file()), None)

    def weights(self, part: str = "") -> Path:
        if (path := self.find([Path(part, name).as_posix() for name in WEIGHTS])) is None:
            raise FileNotFoundError(f"It has no {Path(part, WEIGHTS[0])}.")
        if path.suffix == ".json":
            self._gather(part, *set(json.loads(path.read_bytes())["weight_map"].values()))
        return path

    def network(self, part: str = "") -> Any:
        """The model of the transformers library in the subfolder ``part``, in float32."""
        self.weights(part)
        with _transformers() as library:
            folder, settings = self._gather(part, "config.json"), {"trust_remote_code": False}
            kind = library.AutoConfig.from_pretrained(folder, **settings)
            load = (
                library.AutoModelForTextEncoding if kind.is_encoder_decoder else library.AutoModel
            )
            return load.from_pretrained(folder, dtype="float32", **settings).eval()

    def tokenizer(self, part: str = "") -> Any:
        with _transformers() as library:
            folder = self._gather(part, *_TOKENIZER)
            return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _gather(self, part: str, *names: str) -> Path:
        for name in names:
            self.find([Path(part, name).as_posix()])
        return self.folder / part


def fetch(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """The first of these files that the repository has. Its folder is named after the commit."""
    known = [
        huggingface_hub.try_to_load_from_cache(repository, x, revision=revision) for x in names
    ]
    if cached := [found for found in known if isinstance(found, str)]:
        return Path(cached[0])
    for name, found in zip(names, known, strict=True):
        if found is None:  # Otherwise the cache knows that there is no such file.
            try:
                return _download(repository, name, revision)
            except Exception as error:
                answers = (getattr(x, "response", None) for x in (error, error.__cause__))
                if not any(getattr(x, "status_code", 0) == 404 for x in answers):
                    raise
    raise _Absent(f"{repository} has no {names[0]}.")


@contextmanager
def _transformers() -> Iterator[Any]:
    """The library, without its progress bars and its remarks on a model's settings."""
    import transformers

    logs = transformers.utils.logging
    bars, level = logs.is_progress_bar_enabled(), logs.get_verbosity()
    logs.disable_progress_bar()
    logs.set_verbosity_error()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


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
