"""What the commands on tables share: their options, their first and second table, their output."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bayes_transfer.cli.options import fitting, given, reader
from bayes_transfer.cli.outputs import save_fit
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.columns import Schema
    from bayes_transfer.data.table_files.reading import TableFile
    from bayes_transfer.data.tables.grouped import GroupedTable


def names_option(text: str) -> Any:
    return typer.Option(help=f"{text} Separate them by commas.", rich_help_panel="Fitting")


def switch(flags: str, text: str, default: str) -> Any:
    """A `fitting` option that is a pair of flags."""
    return typer.Option(flags, help=text, show_default=default, rich_help_panel="Fitting")


Report = Annotated[Path | None, typer.Option(help="Also write an HTML report.")]
Effects = Annotated[Path | None, typer.Option(help="Also write the table of effects.")]
Save = Annotated[Path | None, typer.Option(help="Also save the fit, to use as TABLE later.")]
KeepData = Annotated[
    bool | None,
    typer.Option(
        "--keep-data/--drop-data",
        help="Whether the file of --save holds the training rows.",
        show_default="only if a loaded fit has them",
    ),
]
Prob = Annotated[float, typer.Option(help="The probability of intervals.")]
Predictors = Annotated[str | None, names_option("The columns to use; by default all others.")]
Ignore = Annotated[str | None, names_option("Columns to leave out, such as identifiers.")]
Categorical = Annotated[str | None, names_option("Columns whose numbers are codes.")]
Nonlinear = Annotated[
    bool | None,
    switch("--nonlinear/--linear", "Curves for all numbers, or none.", "those that bend"),
]
Family = Annotated[str | None, fitting("Such as normal, gamma or negative_binomial.", "auto")]
Interactions = Annotated[str | None, names_option("Pairs such as age:sex, or none.")]
Ordered = Annotated[str | None, names_option("The target's classes, from lowest to highest.")]
Classes = Annotated[
    bool | None,
    typer.Option(
        "--classes/--numeric",
        "--binary",
        help="The kind of target.",
        show_default="classes if it is text or has two values",
        rich_help_panel="Fitting",
    ),
]
Group = Annotated[
    str | None, fitting("The column that names individuals measured repeatedly.", "none")
]
Exposure = Annotated[str | None, fitting("The column with the time at risk of a count.", "none")]
Trials = Annotated[str | None, fitting("The column of trials, if the target is successes.", "none")]
Inference = Annotated[str | None, fitting("auto, hmc, laplace, map or pymc.", "auto")]
Draws = Annotated[int | None, fitting("Draws per chain.", "1000")]
Seed = Annotated[int | None, fitting("The random seed.", "0")]
Missing = Annotated[
    list[str] | None,
    reader("A code for missing values, such as -999 or chol=0. Repeat it, or use commas."),
]
NoScreen = Annotated[
    bool,
    reader("Do not look for rows of totals, codes, identifiers or copies.", "--no-screen"),
]
DecimalMark = Annotated[str | None, reader("The decimal mark, if it is ambiguous.")]
DayFirst = Annotated[
    bool | None,
    reader("The order in dates such as 01/02/2024.", "--day-first/--month-first"),
]
Clock = Annotated[str | None, reader("What times of two parts are: h:mm or mm:ss.")]
PredictSheet = Annotated[str | None, reader("The sheet of --predict.")]


def is_saved_fit(path: Path) -> bool:
    return path.is_file() and formats.format_by_content(path) == formats.FIT


def split_names(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def missing_codes(options: list[str] | None, names: Iterable[Any]) -> dict[str, list[str]]:
    """The codes of --missing for each of the columns that has any."""
    codes: dict[str, list[str]] = {str(name): [] for name in names}
    for option in options or ():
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


def saved_schema(fitted: Any, missing: list[str] | None) -> Schema:
    """A saved fit's schema, with the codes of --missing added to its own."""
    schema = fitted.schema
    codes = missing_codes(missing, [fitted.named.get("y", "y"), *schema.names])
    pairs = zip(schema.names, schema.details, strict=True)
    return schema.with_details(
        {n: {"missing": facts.get("missing", []) + codes.get(str(n), [])} for n, facts in pairs}
    )


def read_training_table(
    path: Path,
    target: str,
    group: str,
    choices: tuple[str | None, str | None, str | None],
    reading: dict[str, Any],
    extras: dict[str, str],
    missing: list[str] | None,
    screen: bool,
) -> tuple[TableFile, pd.DataFrame]:
    """The file, and its predictors, target and groups.

    ``choices`` are --predictors, --ignore and --categorical, and ``extras`` the columns of
    --group, --exposure and --trials.
    """
    from bayes_transfer.data.table_files.reading import TableFile

    predictors, ignored, categorical = map(split_names, choices)
    required = [target, group, *extras.values(), *predictors, *categorical]
    if both := sorted(set(required) & set(ignored)):
        raise ValueError(f"--ignore names {both}, which other options need. Take them out of it.")
    file = TableFile.open(path, [*required, *ignored], **reading)
    names = required if predictors else [name for name in file.names if name not in ignored]
    codes = missing_codes(missing, (x for x in names if x not in (group, *extras.values())))
    file = replace(file, missing=codes).screened(group, statistics=screen)
    text = [group, extras["group"]] if "group" in extras else [group]
    measured = [target, *extras.values()]
    return file, file.table(names, text=text, categorical=categorical, measured=measured)


def model_settings(family: str | None, interactions: str | None) -> dict[str, Any]:
    pairs = interactions if interactions in (None, "auto") else split_names(interactions)
    return given(family=family, interactions=False if interactions == "none" else pairs)


def sizes(extras: dict[str, str]) -> dict[str, str]:
    """The columns that say how much a count is out of, which rows to predict may have too."""
    return {role: name for role, name in extras.items() if role in ("exposure", "trials")}


def grouped(
    data: pd.DataFrame,
    target: str,
    site: str,
    extras: dict[str, str],
    classes: bool | None,
    settings: dict[str, Any],
    **options: Any,
) -> GroupedTable:
    """The table as an estimator with these ``settings`` will read it."""
    from bayes_transfer.data.tables.grouped import GroupedTable

    if classes and "trials" in extras:
        raise ValueError("--trials is for a number of successes. Drop --classes and --ordered.")
    options |= {name: settings[name] for name in ("missing_values", "screen")}
    read = partial(
        GroupedTable.read, data.drop(columns=[*extras.values()]), target, site, **options
    )
    if classes is None:
        classes = not sizes(extras) and _has_classes(data[target], settings.get("family"), read)
    return read(categorical=classes, predictor_codes=False)


def _has_classes(target: pd.Series, family: str | None, read: Callable[..., GroupedTable]) -> bool:
    """A row of sums and a code for a missing value are no third value."""
    from bayes_transfer.data.columns import factorize, holds_numbers, is_factor
    from bayes_transfer.regression.model.families import FOR_CLASSES

    if family not in (None, "auto"):
        return family in FOR_CLASSES
    if is_factor(target):
        return not holds_numbers(factorize(target)[1])
    with warnings.catch_warnings(action="ignore"):
        return len(set(read(keep_unlabelled=False).sample().target)) == 2


def with_order(data: pd.DataFrame, target: str, ordered: str) -> pd.DataFrame:
    """With the target as an ordered Categorical."""
    import pandas as pd

    from bayes_transfer.data.columns import positions

    places, unknown = positions(data[target], classes := split_names(ordered))
    if unknown:
        raise ValueError(f"--ordered lacks {unknown[:10]}, which {target} holds. List every class.")
    codes = pd.Series(places).fillna(-1).astype(int)
    return data.assign(**{target: pd.Categorical.from_codes(codes, classes, ordered=True)})


@dataclass(frozen=True)
class Query:
    """Rows to predict.

    Attributes
    ----------
    file : the table that holds them
    X : their predictors, indexed by line
    used : the columns that are not copied to the output
    lines : those that get a row in the output
    """

    file: TableFile
    X: pd.DataFrame
    used: list[str]
    lines: pd.Index

    @classmethod
    def open(
        cls,
        path: Path,
        schema: Schema,
        reading: dict[str, Any],
        site: str | None,
        extras: dict[str, str],
        screen: bool,
    ) -> Query:
        """A second table, read by the column types and conventions of the one that was fitted."""
        from bayes_transfer.data.table_files.reading import TableFile

        names = {str(name): name for name in schema.names if name not in schema.left_out}
        known = [level for levels in schema.levels for level in levels or ()]
        pairs = zip(schema.names, schema.details, strict=True)
        codes = {str(name): facts["missing"] for name, facts in pairs if facts.get("missing")}
        file = replace(TableFile.open(path, list(names), **reading), missing=codes)
        file = file.screened(site, known, statistics=screen)
        X = file.table(names, fitted=schema).rename(columns=names)
        if not schema.named:
            X = X.reindex(columns=schema.names)
        for name in sizes(extras).values():
            if name in file.cells:
                X[name] = file.table([name], measured=[name])[name]
        return cls(file, X, list(names), file.cells.index)

    def beside(self, results: pd.DataFrame, out: Path) -> pd.DataFrame:
        """The ``results`` of `X`, each in its row. A row that holds no data has none."""
        import pandas as pd

        results = results.set_axis(self.X.index)
        results = results.astype(dict.fromkeys(results.select_dtypes(bool), "boolean"))
        typed = out.suffix.lower() in (".xlsx", ".parquet")
        own = self.file.others(self.used, typed).loc[self.lines]
        own = own.rename(columns=lambda x: f"{x}_input" if x in results else x)
        return pd.concat([own, results.reindex(own.index)], axis="columns")


def interval_table(interval: Any) -> pd.DataFrame:
    """``predict_interval`` as columns of the output. Of two classes, only the event is shown."""
    import pandas as pd

    from bayes_transfer.data.columns import label
    from bayes_transfer.data.table_files.writing import rounded

    if "class" in interval.dims:
        names = [label(value) for value in interval["class"].to_numpy().tolist()]
        columns = {"prediction": [names[c] for c in interval["mean"].to_numpy().argmax(axis=1)]}
        for c in range(len(names) == 2, len(names)):
            for word, part in (("probability", "mean"), ("lower", "lower"), ("upper", "upper")):
                columns[f"{word}_{names[c]}"] = interval[part].to_numpy()[:, c].round(6)
        return pd.DataFrame(columns).assign(out_of_range=interval["out_of_range"].to_numpy())
    table = interval.to_dataframe().rename(columns={"mean": "prediction"})
    return rounded(table[["prediction", "lower", "upper"]]).assign(
        out_of_range=table["out_of_range"].to_numpy()
    )


def deliver(
    estimator: Any,
    outputs: dict[str, Path | None],
    prob: float,
    keep_data: bool | None,
    reading: list[str],
    predictions: Callable[[Path], pd.DataFrame],
) -> None:
    """Print the summary and the ``reading``, and write the files, with the costly fit first."""
    from bayes_transfer.data.table_files.writing import write_table

    for text in [estimator.summary(), *reading]:
        typer.echo(printable(text))
    if path := outputs["--save"]:
        save_fit(estimator, path, keep_data)
    if path := outputs["--out"]:
        write_table(table := predictions(path), path)
        typer.echo(f"Wrote {table['prediction'].count():,} prediction(s) to {printable(path)}")
    if path := outputs["--effects"]:
        write_table(estimator.effects(prob).reset_index(), path)
        typer.echo(f"Wrote the effects to {printable(path)}")
    if path := outputs["--report"]:
        estimator.report(path, prob=prob)
        typer.echo(f"Wrote the report to {printable(path)}")
