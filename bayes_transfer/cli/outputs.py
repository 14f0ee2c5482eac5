"""The files that a command will write, which are checked before it starts its work."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import typer

from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable, writable_path

_TABLES = ("--out", "--counts", "--audit-sheet")
_SUFFIXES = {
    **dict.fromkeys(_TABLES, (".csv", ".tsv", ".txt", ".xlsx", ".parquet")),
    "--plot": (".png", ".svg", ".pdf"),
}
_FORMATS = {"--report": formats.REPORT, "--save": formats.FIT, "--checkpoint": formats.FIT}


def unused(default: Path, option: str) -> Path:
    """The name for a file that the user did not name: ``default``, numbered if that is taken."""
    names = (default.with_stem(f"{default.stem}-{n}") if n > 1 else default for n in count(1))
    path = next(name for name in names if not (name.exists() or name.is_symlink()))
    if path != default:
        warnings.warn(
            f"{default} exists and is left as it is; this run writes {path}. To replace it, pass "
            f"{option} {default}.",
            stacklevel=2,
        )
    return path


def check_outputs(
    outputs: dict[str, Path | None], inputs: Iterable[Any], kinds: Collection[str] = ()
) -> None:
    """Refuse files that cannot be written, or that would replace an input or another kind of file.

    ``kinds`` are the classes of the saved fits that the command may replace.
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
        if option in _SUFFIXES and target.suffix.lower() not in ("", *_SUFFIXES[option]):
            raise ValueError(f"{option} {path} must end in one of {', '.join(_SUFFIXES[option])}.")
        written = _FORMATS.get(option) or formats.format_by_suffix(
            target if target.suffix else target.with_suffix(_SUFFIXES[option][0])
        )
        assert written is not None
        formats.check_format(target, written)
        held = formats.saved_kind(target) if written == formats.FIT and target.exists() else None
        if option == "--save" and held and held not in kinds:
            raise ValueError(f"{option} {path} would overwrite a {held}. Choose another name.")
        if option in _TABLES:
            from bayes_transfer.data.tables.writing import check_replaceable

            check_replaceable(target)


def save_fit(fit: Any, path: Path, keep_data: bool) -> None:
    fit.save(path, data=keep_data or None)
    typer.echo(f"Saved the fit to {printable(path)}")


def save_plot(figure: Any, path: Path) -> None:
    """Write the figure in the format of the suffix, or as PNG if there is none."""
    from bayes_transfer.runtime.files import atomic_write

    with atomic_write(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower() or "png", dpi=150)
    typer.echo(f"Wrote the plot to {printable(path)}")
