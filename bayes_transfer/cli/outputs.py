"""What a command puts out: plain messages, and files that are checked before its work starts."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import (
    PathLike,
    atomic_write,
    printable,
    writable_folder,
    writable_path,
)
from bayes_transfer.runtime.notices import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

    from bayes_transfer.estimator.base import Estimator

_TABLES, _PLOTS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet"), (".png", ".svg", ".pdf")
# The kind of file that an option writes. That of --out depends on the command.
_KINDS = {
    "--counts": formats.COUNTS,
    "--effects": formats.EFFECTS,
    "--audit-sheet": formats.AUDIT,
    "--report": formats.REPORT,
    "--plot": formats.PLOT,
    "--save": formats.FIT,
    "--checkpoint": formats.FIT,
}


def unused(default: Path, option: str) -> Path:
    """The name for a file that the user did not name: ``default``, numbered if that is taken."""
    names = (default.with_stem(f"{default.stem}-{n}") if n > 1 else default for n in count(1))
    path = next(name for name in names if not (name.exists() or name.is_symlink()))
    if path != default:
        warn(
            f"{default} exists and is left as it is; this run writes {path}. To replace it, pass "
            f"{option} {default}."
        )
    return path


def check_outputs(
    outputs: dict[str, Path | None],
    inputs: Iterable[PathLike | None],
    classes: Collection[str] = (),
    out: str = formats.ROW_PREDICTIONS,
) -> None:
    """Refuse files that cannot be written, or that would replace an input or another kind of file.

    ``classes`` are those of the saved fits that the command may replace, and ``out`` is the kind
    of file that its --out writes.
    """
    taken = {Path(path).expanduser().resolve(): "an input" for path in inputs if path}
    for option, path in outputs.items():
        if path is None:
            continue
        target = writable_path(path)
        for other, role in taken.items():
            if other == target or (target.exists() and other.exists() and target.samefile(other)):
                raise ValueError(f"{option} {path} would overwrite {role}. Choose another name.")
        taken[target] = f"the file of {option}"
        kind = _KINDS.get(option, out)
        ends = _PLOTS if kind == formats.PLOT else _TABLES
        if kind in (formats.FIT, formats.REPORT):
            formats.check_suffix(target, formats.FIT if kind == formats.FIT else formats.PAGE)
        elif target.suffix.lower() not in ("", *ends):
            raise ValueError(f"{option} {path} must end in one of {', '.join(ends)}.")
        formats.check_replaceable(target, kind)
        held = formats.saved_class(target) if kind == formats.FIT and target.exists() else None
        if held and option != "--checkpoint" and held not in classes:
            raise ValueError(f"{option} {path} would overwrite a {held}. Choose another name.")


def check_folder(
    option: str, path: Path, inputs: Iterable[Path], outputs: dict[str, Path | None]
) -> None:
    """Refuse a folder for images that is not new, lies in an input or would hold another output."""
    folder = writable_folder(path)
    if any(folder.is_relative_to(given.expanduser().resolve()) for given in inputs):
        raise ValueError(f"{option} {path} lies inside an input folder. Choose one outside it.")
    for other, file in outputs.items():
        if file and file.expanduser().resolve().is_relative_to(folder):
            raise ValueError(f"{other} {file} lies inside {option}. Choose a place outside it.")


def save_fit(fit: Estimator, path: Path, keep_data: bool | None) -> None:
    fit.save(path, data=keep_data)
    typer.echo(f"Saved the fit to {printable(path)}")


def save_plot(plot: Figure | SubFigure, path: Path) -> None:
    """Write the figure in the format of the suffix, or as PNG if there is none."""
    form = path.suffix[1:].lower() or "png"
    metadata = {"Software" if form == "png" else "Creator": formats.CREATOR}
    with atomic_write(path) as scratch:
        plot.figure.savefig(scratch, format=form, dpi=150, metadata=metadata)
    typer.echo(f"Wrote the plot to {printable(path)}")


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print warnings once each, and turn bad input into a message and exit status 1.

    Every command is wrapped in this when it is registered.
    """
    show = cache(lambda text: typer.echo(f"Warning: {text}", err=True))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: show(printable(message))
        try:
            yield
        except (ValueError, TypeError, OSError) as error:
            typer.echo(f"Error: {printable(error)}", err=True)
            raise typer.Exit(1) from error
