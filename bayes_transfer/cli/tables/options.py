"""The options of the commands on tables."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo

from bayes_transfer.cli.options import Encoding, Out, Separator, Sheet, fitting, given, reader

# The options that name a further column with a value per row, and what that column holds. Each is
# a field of `Options`, and is passed to ``fit`` under its own name. "labels" are read as text,
# "numbers" are needed in the fit only, and "sizes" are also read from the rows to predict.
PER_ROW = {"group": "labels", "exposure": "sizes", "trials": "sizes"}


def per_row(columns: Mapping[str, str], holding: str) -> dict[str, str]:
    """Those of the ``columns``, given by option, that hold this kind of value."""
    return {option: name for option, name in columns.items() if PER_ROW.get(option) == holding}


def names_option(text: str) -> OptionInfo:
    return fitting(f"{text} Separate them by commas.")


def split_names(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a table file is written, where the file itself leaves that open."""

    decimal: Annotated[str | None, reader("The decimal mark, if it is ambiguous.")] = None
    day_first: Annotated[
        bool | None, reader("The order in dates such as 01/02/2024.", "--day-first/--month-first")
    ] = None
    clock: Annotated[str | None, reader("What times of two parts are: h:mm or mm:ss.")] = None
    encoding: Encoding = None
    separator: Separator = None
    sheet: Sheet = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """What ``invariant`` and ``multitask`` both take: their outputs, columns and model."""

    adapt: Annotated[
        Path | None,
        typer.Option(help="A table from one further site. All results are then for that site."),
    ] = None
    out: Out = None
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None
    effects: Annotated[Path | None, typer.Option(help="Also write the table of effects.")] = None
    save: Annotated[Path | None, typer.Option(help="Also save the fit, to use as TABLE later.")] = (
        None
    )
    keep_data: Annotated[
        bool | None,
        typer.Option(
            "--keep-data/--drop-data",
            help="Whether the file of --save holds the training rows.",
            show_default="only if a loaded fit has them",
        ),
    ] = None
    prob: Annotated[float, typer.Option(help="The probability of intervals.")] = 0.9
    predictors: Annotated[
        str | None, names_option("The columns to use; by default all others.")
    ] = None
    ignore: Annotated[str | None, names_option("Columns to leave out, such as identifiers.")] = None
    categorical: Annotated[str | None, names_option("Columns whose numbers are codes.")] = None
    classes: Annotated[
        bool | None,
        fitting(
            "The kind of target.",
            "classes if it is text or has two values",
            "--classes/--numeric",
            "--binary",
        ),
    ] = None
    ordered: Annotated[
        str | None, names_option("The target's classes, from lowest to highest.")
    ] = None
    family: Annotated[
        str | None, fitting("Such as normal, gamma or negative_binomial.", "auto")
    ] = None
    group: Annotated[
        str | None, fitting("The column that names individuals measured repeatedly.", "none")
    ] = None
    exposure: Annotated[
        str | None, fitting("The column with the time at risk of a count.", "none")
    ] = None
    trials: Annotated[
        str | None, fitting("The column of trials, if the target is successes.", "none")
    ] = None
    interactions: Annotated[str | None, names_option("Pairs such as age:sex, or none.")] = None
    nonlinear: Annotated[
        bool | None,
        fitting("Curves for all numbers, or none.", "those that bend", "--nonlinear/--linear"),
    ] = None
    inference: Annotated[str | None, fitting("auto, hmc, laplace, map or pymc.", "auto")] = None
    draws: Annotated[int | None, fitting("Draws per chain.", "1000")] = None
    seed: Annotated[int | None, fitting("The random seed.", "0")] = None
    missing: Annotated[
        list[str] | None,
        reader("A code for missing values, such as -999 or chol=0. Repeat it, or use commas."),
    ] = None
    no_screen: Annotated[
        bool, reader("Do not look for rows of totals, codes, identifiers or copies.", "--no-screen")
    ] = False
    predict_sheet: Annotated[str | None, reader("The sheet of --predict.")] = None

    def outputs(self) -> dict[str, Path | None]:
        """The files to write, by flag."""
        return {f"--{name}": getattr(self, name) for name in ("out", "report", "effects", "save")}

    def columns(self) -> dict[str, str]:
        """The `PER_ROW` columns that were named, by option."""
        return given(**{option: getattr(self, option) for option in PER_ROW})

    def settings(self) -> dict[str, object]:
        """The estimator's parameters that were given."""
        keywords = {None: None, "auto": "auto", "none": False}
        return given(
            family=self.family,
            interactions=keywords.get(self.interactions, split_names(self.interactions)),
            nonlinear=self.nonlinear,
            inference=self.inference,
            draws=self.draws,
            random_state=self.seed,
        )

    def change_the_fit(self) -> bool:
        """Whether any option was given that a saved fit cannot follow."""
        choices = self.predictors, self.ignore, self.categorical, self.classes, self.ordered
        columns = not self.adapt and self.columns()  # They may be those of the local table.
        return bool(self.settings() or columns) or any(x is not None for x in choices)

    def missing_codes(self, names: Iterable[Hashable]) -> dict[str, list[str]]:
        """The codes of --missing, for each of the columns ``names`` that has any."""
        codes: dict[str, list[str]] = {str(name): [] for name in names}
        for option in self.missing or ():
            last = ""
            for item in split_names(option):
                name, _, code = (part.strip() for part in item.rpartition("="))
                if last and not name:
                    raise ValueError(
                        f"--missing {option} is ambiguous. Write {last}={code}, or give {code} a "
                        "--missing of its own if it applies to every column."
                    )
                if name and name not in codes:
                    raise ValueError(
                        f"--missing names {name!r}, but the target and the predictors are "
                        f"{[*codes][:30]}. Check the spelling."
                    )
                for column in [name] if (last := name) else codes:
                    codes[column].append(code)
        return {name: own for name, own in codes.items() if own}
