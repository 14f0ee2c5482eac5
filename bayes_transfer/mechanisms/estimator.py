"""The estimator: it reads images, runs the competition, and applies the winners."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, asdict
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.estimator.base import Contents, Estimator
from bayes_transfer.mechanisms import plots
from bayes_transfer.mechanisms.committee import ARCHITECTURES, BEAM, Committee, Layout, try_backward
from bayes_transfer.mechanisms.pixels import check_alike, read_pixels
from bayes_transfer.mechanisms.training import Record, Run, Settings
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import choose_device, seeded
from bayes_transfer.runtime.types import ColumnLike, ImagesLike, Seed
from bayes_transfer.storage.checkpoints import Checkpoint, load_state, pack_state

MOST_EXPERTS, LEAST_IMAGES = 64, 8
# A fit uses at most this many images of each set. It records the experts' scores this many times,
# on this many images of each mechanism.
_USED, _POINTS, _PROBES = 30_000, 20, 5


class SpecialisationWarning(UserWarning):
    """A fit ended with an expert that holds several mechanisms."""


@with_constructor
class CompetingExperts(Estimator[tuple[Committee, Record]]):
    """Learn to undo unknown distortions from clean images and unpaired distorted ones.

    Each expert maps an image to a candidate for its clean form. A discriminator scores the
    candidates, and only the winner learns (thesis, Algorithm 3). Each distorted image is assumed
    to have gone through one of a few mechanisms, and to show the same sort of thing as the clean.

    Parameters
    ----------
    n_experts
        ``"auto"`` takes one for each kind of distortion that it can tell apart, and more if a
        review finds work for them.
    architecture
        ``"light"``, or ``"thesis"`` for the networks and the optimiser of Table A.1.
    recover
        Whether reviews during training find experts that are idle or hold several mechanisms, and
        reassign them. Without it the competition stays open to the end, as in the thesis.
    identity_start
        Whether experts start close to the identity, or at random.
    width, n_iterations
        The filters in each layer of an expert, and the length of training: by default 8 and 800
        for ``"light"``, and 32 and 2,000 for ``"thesis"``.
    device
        A Torch device; by default CUDA, else MPS, else the CPU.

    Attributes
    ----------
    n_experts_ : int
    history_ : xarray.DataArray
        The discriminator's mean score over (iteration, mechanism, expert).
    reviews_ : pandas.DataFrame
        What each review found and did.
    """

    n_experts: int | str = "auto"
    _: KW_ONLY
    architecture: str = "light"
    recover: bool = True
    identity_start: bool = True
    width: int | None = None
    n_iterations: int | None = None
    batch_size: int = 32
    learning_rate: float = 1e-3
    device: str | None = None
    progressbar: bool = True
    random_state: Seed = None

    def fit(
        self,
        clean: ImagesLike,
        distorted: ImagesLike,
        *,
        mechanism: ColumnLike = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train the experts.

        Parameters
        ----------
        clean, distorted
            Each a folder, a list of paths, or a uint8 array N x H x W (x 3). All images must have
            the same size and channels.
        mechanism
            The true mechanism of each distorted image, if known. It only names the groups in
            ``history_``; training never sees it.
        checkpoint
            A file that is written 20 times in a fit. The same call resumes from it, and on a CPU
            ends with the experts that an unbroken fit would have.
        """
        settings, file = self._settings(), Checkpoint(checkpoint, "CompetingExperts")
        device = self._device(settings.architecture)
        drawn = int(validation.random_generator(self.random_state).integers(2**31))
        seed = file.seed(drawn, self.random_state)
        sets = _read_sets(clean, distorted, self.progressbar)
        names = None if mechanism is None else _read_mechanism(mechanism, len(sets[1]))
        identity = {
            "images": _digest(*sets),
            "mechanism": "none" if names is None else _digest(names),
            **asdict(settings),
            "n_experts": settings.n_experts or "auto",
            "random_state": seed,
        }

        rng = np.random.default_rng(seed)
        rows = [rng.permutation(len(pixels))[:_USED] for pixels in sets]
        used = [_as_tensor(pixels[chosen]) for pixels, chosen in zip(sets, rows, strict=True)]
        run = Run(used[0], used[1], settings, seed, device)
        if names is None:
            groups = {f"kind {kind}": images for kind, images in enumerate(run.panel)}
        else:
            names = names[rows[1]]
            groups = {name: used[1][names == name] for name in np.unique(names).tolist()}
        probes = [images[:_PROBES] for images in groups.values()]

        if earlier := file.resume(identity, run.parts):
            record = Record(**earlier["record"])
            run.iteration, run.findings = record.iterations[-1], record.findings
        else:
            run.start(self.progressbar)
            record = Record(list(groups), findings=run.findings)
            record.follow(run.committee.eval(), probes, 0)
        done, total = run.iteration, settings.n_iterations
        steps = range(done, total)
        for _ in progress(steps, "Training", "step", self.progressbar, total=total, initial=done):
            run.step()
            if run.iteration * _POINTS % total < _POINTS:
                record.follow(run.committee, probes, run.iteration)
                if run.iteration == total:
                    record.conclude(run.committee, run.panel_images(), run.kinds)
                described = {"layout": asdict(run.committee.layout), "record": asdict(record)}
                file.write({"parameters": self._saved_parameters()} | described)
        self._adopt((run.committee.cpu().eval(), record))

        table = self.summary()
        if crowded := table.index[table["status"] == "holds several kinds"].tolist():
            kinds = self._committee.layout.n_kinds
            fix = f"n_experts={kinds} or more" if kinds > self.n_experts_ else "recover=True"
            warn(
                f"The images show {kinds} kinds of distortion, and experts {crowded} each hold "
                f"several, which they may undo badly. See summary(), and fit again with {fix}.",
                SpecialisationWarning,
            )
        return self

    def transform(
        self, images: ImagesLike, *, steps: int = 1, experts: Sequence[int] | None = None
    ) -> np.ndarray:
        """Undo the distortions. Returns uint8 images of the same shape, in the same order.

        Parameters
        ----------
        steps
            With 1, each image goes through its likeliest expert. With more, for combined
            distortions, it goes through the chain of up to that many whose result looks cleanest.
        experts
            Put every image through these experts instead, in this order.
        """
        committee = self._fitted_committee()
        steps = validation.positive_integer("steps", steps)
        chain = None if experts is None else self._check_chain(experts, steps)

        def restore(batch: Tensor) -> Tensor:
            if chain is not None:
                for expert in chain:
                    who = torch.full((len(batch),), expert, device=batch.device)
                    batch = committee.outputs(batch, who).clamp(0, 1)
            elif steps > 1:
                batch = committee.best_chain(batch, steps)
            else:
                batch = committee.outputs(batch, committee.probabilities(batch).argmax(1))
            return (255 * batch.clamp(0, 1)).round().byte().movedim(1, 3)

        copies = BEAM * int(committee.entered.any(0).sum()) if steps > 1 else 1
        restored = self._map(restore, self._read(images), max(1, committee.at_once // copies))
        as_given = getattr(images, "shape", None) == restored.shape
        return restored if as_given or restored.shape[3] > 1 else restored[..., 0]

    def fit_transform(self, clean: ImagesLike, distorted: ImagesLike, **options: Any) -> np.ndarray:
        """`fit`, then `transform` the distorted images."""
        pixels = read_pixels(distorted) if isinstance(distorted, Iterator) else distorted
        return self.fit(clean, pixels, **options).transform(pixels)

    def predict_proba(self, images: ImagesLike) -> np.ndarray:
        """(image, expert): the probability that each expert is the one for each image."""
        committee = self._fitted_committee()
        values = self._map(committee.probabilities, self._read(images), committee.at_once)
        values = values[:, : self.n_experts_].astype(float)
        return values / values.sum(1, keepdims=True)

    def predict(self, images: ImagesLike) -> np.ndarray:
        """The expert that `transform` uses for each image."""
        return self.predict_proba(images).argmax(1)

    def summary(self) -> pd.DataFrame:
        """A row for each expert, with its status, its share of the images and its effect.

        The status is specialised, idle, or holds several kinds of distortion. ``clean_before`` and
        ``clean_after`` are the discriminator's probabilities that the expert's images are clean.
        Clean images themselves score a little over a half.
        """
        return self._record.table()

    def plot_scores(self) -> Figure:
        """Each expert's score on each mechanism over training (Figure 3.14)."""
        return plots.plot_scores(self._record.history())

    def plot_assignments(self, images: ImagesLike, mechanism: ColumnLike = None) -> Figure:
        """The share of each mechanism's images that each expert wins.

        Without the true ``mechanism`` of each image, the rows are the kinds that the fit found.
        """
        committee, pixels = self._fitted_committee(), self._read(images)
        if mechanism is None:
            kinds = self._map(lambda x: committee.kinds(committee.measures(x)), pixels, 256)
            groups = pd.Series(kinds.argmax(1), name="kind")
        else:
            groups = pd.Series(_read_mechanism(mechanism, len(pixels)), name="mechanism")
        shares = pd.crosstab(groups, self.predict(pixels), normalize="index")
        return plots.plot_assignments(shares.reindex(columns=range(self.n_experts_), fill_value=0))

    def plot_examples(self, images: ImagesLike, n_examples: int = 12) -> Figure:
        """Images before and after (Figure 3.13), taking one from each expert in turn."""
        count = validation.positive_integer("n_examples", n_examples)
        pixels = self._read(images)
        # Folders are often in order of class.
        pixels = pixels[np.random.default_rng(0).permutation(len(pixels))[: max(2000, count)]]
        winners = pd.Series(self.predict(pixels))
        turns = winners.groupby(winners).cumcount().sort_values(kind="stable")
        shown = winners[turns.index[:count]].sort_values(kind="stable")
        before = pixels[shown.index]
        return plots.plot_examples(before, self.transform(before), shown.to_numpy())

    def _contents(self, data: bool) -> Contents:
        described = {"layout": asdict(self._committee.layout), "record": asdict(self._record)}
        return described, {"committee": pack_state(self._committee)}

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> tuple[Committee, Record]:
        with seeded(0):
            committee = Committee(Layout(**saved.settings["layout"]))
        load_state(committee, saved.groups["committee"])
        return committee.eval(), Record(**saved.settings["record"])

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        if self._record.outcome is None:
            return f"A checkpoint after {self._record.iterations[-1]} iterations.", None
        kinds = self._committee.layout.n_kinds
        return f"{self.n_experts_} expert(s) for {kinds} kind(s) of distortion.", self.summary()

    def _settings(self) -> Settings:
        architecture = validation.one_of("architecture", self.architecture, ARCHITECTURES)
        *_, width, n_iterations = ARCHITECTURES[architecture]
        n_experts = None
        if not (isinstance(self.n_experts, str) and self.n_experts == "auto"):
            n_experts = validation.positive_integer("n_experts, unless 'auto',", self.n_experts)
            if n_experts > MOST_EXPERTS:
                raise ValueError(f"n_experts may be at most {MOST_EXPERTS}; got {n_experts}.")
        sizes = {
            "width": width if self.width is None else self.width,
            "n_iterations": n_iterations if self.n_iterations is None else self.n_iterations,
            "batch_size": self.batch_size,
        }
        return Settings(
            n_experts=n_experts,
            architecture=architecture,
            learning_rate=validation.positive_number("learning_rate", self.learning_rate),
            identity_start=validation.flag("identity_start", self.identity_start),
            recover=validation.flag("recover", self.recover),
            **{name: validation.positive_integer(name, size) for name, size in sizes.items()},
        )

    def _adopt(self, fitted: tuple[Committee, Record]) -> Self:
        record = fitted[1]
        self.n_experts_, self.history_ = record.n_experts, record.history()
        self.reviews_ = pd.DataFrame(record.findings, columns=["iteration", "expert", "finding"])
        return super()._adopt(fitted)

    @property
    def _committee(self) -> Committee:
        return self._state[0]

    @property
    def _record(self) -> Record:
        return self._state[1]

    def _device(self, architecture: str) -> torch.device:
        return choose_device(self.device, partial(try_backward, architecture))

    def _fitted_committee(self) -> Committee:
        return self._committee.to(self._device(self._committee.layout.architecture))

    def _read(self, images: ImagesLike) -> np.ndarray:
        channels, *sides = self._committee.layout.shape
        pixels = read_pixels(images, colour=channels > 1, progressbar=self.progressbar)
        expected = (*sides, 3) if channels > 1 else tuple(sides)
        check_alike(pixels.shape[1:], "These images", expected, "those of the fit")
        return pixels

    def _map(
        self, function: Callable[[Tensor], Tensor], pixels: np.ndarray, at_once: int
    ) -> np.ndarray:
        results = []
        with progress(None, "Applying", "image", self.progressbar, total=len(pixels)) as bar:
            for start in range(0, len(pixels), at_once):
                batch = _as_tensor(pixels[start : start + at_once]).to(self._committee.device)
                results.append(function(batch / 255).numpy(force=True))
                bar.update(len(batch))
        return np.concatenate(results)

    def _check_chain(self, experts: Sequence[int], steps: int) -> list[int]:
        if steps != 1:
            raise ValueError("experts names the whole chain, so steps has no use. Leave one out.")
        chain = np.atleast_1d(experts)
        known = chain.dtype.kind in "iu" and np.isin(chain, range(self.n_experts_)).all()
        if chain.ndim != 1 or not known:
            raise ValueError(
                f"experts must be a list of numbers from 0 to {self.n_experts_ - 1}; "
                f"got {experts!r}. See summary() for what each does."
            )
        return chain.tolist()


def _read_sets(clean: ImagesLike, distorted: ImagesLike, progressbar: bool) -> list[np.ndarray]:
    sets = [read_pixels(images, progressbar=progressbar) for images in (clean, distorted)]
    check_alike(sets[1].shape[1:], "The distorted images", sets[0].shape[1:], "the clean ones")
    for name, pixels in zip(("clean", "distorted"), sets, strict=True):
        if len(pixels) < LEAST_IMAGES:
            raise ValueError(
                f"There are {len(pixels)} {name} images, but at least {LEAST_IMAGES} are needed. "
                "Add more: 64 clean ones, and 100 of each distortion, are usually enough."
            )
    return sets


def _read_mechanism(mechanism: ColumnLike, n_images: int) -> np.ndarray:
    names = np.asarray(mechanism, dtype=object).astype(str)
    if names.shape != (n_images,) or len(set(names)) > MOST_EXPERTS:
        raise ValueError(
            f"mechanism must name one of at most {MOST_EXPERTS} mechanisms for each of the "
            f"{n_images} distorted images; got shape {names.shape}, with {len(set(names.flat))}."
        )
    return names


def _as_tensor(pixels: np.ndarray) -> Tensor:
    """(image, channel, row, column)."""
    with_channels = pixels if pixels.ndim == 4 else pixels[..., None]
    return torch.tensor(with_channels).movedim(3, 1).contiguous()


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8))
    return digest.hexdigest()
