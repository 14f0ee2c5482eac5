"""The options and outputs that ``classify`` and ``count`` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.labels.covariates import Covariate
    from bayes_transfer.labels.estimator import PredictedLabels

option = partial(typer.Option, rich_help_panel="Counts and audits")
_PRINTED = 60


@dataclass(frozen=True, kw_only=True)
class Counting:
    """What to do with the true classes of a batch."""

    counts: Annotated[Path | None, option(help="Also write the numbers, with intervals.")] = None
    audit_sheet: Annotated[Path | None, option(help="Write a random sample to label.")] = None
    audit_size: Annotated[int, option(help="The number of rows on that sheet.", min=1)] = 40
    stratify: Annotated[
        bool, option("--stratify", help="Draw that sheet by strata, which narrows the counts more.")
    ] = False
    audit: Annotated[Path | None, option(help="The filled-in sheet.")] = None
    precision: Annotated[
        float | None,
        option(help="Mark what can go unchecked at this precision.", show_default="0.95"),
    ] = None
    closed_set: Annotated[
        bool, option("--closed-set", help="State that the batch holds only the known classes.")
    ] = False

    @property
    def outputs(self) -> dict[str, Path | None]:
        return {"--counts": self.counts, "--audit-sheet": self.audit_sheet}

    def checked_precision(self, wanted: bool, audited: bool) -> float:
        """The precision. ``wanted`` says that another option needs the accepted predictions."""
        from bayes_transfer.data.validation import probability
        from bayes_transfer.labels.audits import check_evidence

        precision = probability("--precision", 0.95 if self.precision is None else self.precision)
        if wanted or self.precision is not None:
            check_evidence(audited, self.closed_set)
        return precision

    def show(self, labels: PredictedLabels, group: Covariate | str | None, prob: float) -> None:
        """Print the counts, and write them if asked."""
        from bayes_transfer.data.table_files.writing import write_table
        from bayes_transfer.labels.reporting import as_table

        found = labels.count(prob, group)
        table = as_table(found)
        names = table.iloc[:, :-3].map(printable).agg(", ".join, axis="columns")
        typer.echo(f"Estimated numbers, with {100 * prob:g}% intervals:")
        width, rows = names.str.len().max(), table.iloc[:_PRINTED, -3:].itertuples(index=False)
        for name, (mean, lower, upper) in zip(names, rows, strict=False):
            typer.echo(f"  {name:{width}}  {mean:6.0f}  ({lower} to {upper})")
        if len(table) > _PRINTED:
            typer.echo(f"  and {len(table) - _PRINTED:,} more, which --counts writes")
        typer.echo(printable(found.attrs["assumes"]))
        if self.counts:
            write_table(table.assign(assumes=found.attrs["assumes"]), self.counts)

    def write_sheet(
        self,
        labels: PredictedLabels,
        group: Covariate | str | None,
        layout: Callable[[pd.DataFrame], pd.DataFrame],
    ) -> None:
        """It shows no prediction, which would sway the person who checks."""
        from bayes_transfer.data.table_files.writing import write_table

        if self.audit_sheet:
            sheet = labels.audit_sheet(self.audit_size, group, stratify=self.stratify)
            write_table(layout(sheet), self.audit_sheet)
            typer.echo(
                f"Fill in the labels of {printable(self.audit_sheet)}, and pass it as --audit."
            )


def row_names(column: pd.Series, path: Path) -> pd.Index:
    """The rows' names, without the apostrophe that guards a cell of a CSV file."""
    import pandas as pd

    from bayes_transfer.data.columns import label

    names = column.map(label, na_action="ignore").astype("str").str.removeprefix("'")
    if (bad := names.isna() | names.duplicated()).any():
        raise ValueError(
            f"{path}: The column {column.name!r} must name each row once, but on line "
            f"{bad.idxmax()} it is empty or repeats a name."
        )
    return pd.Index(names)


def read_sheet(path: Path, key: str, encoding: str | None) -> pd.DataFrame:
    """An audit sheet's ``label``, and its ``text`` if it has one, by the names in ``key``."""
    from bayes_transfer.data.table_files.reading import TableFile

    file = TableFile.open(path, names := [key, "label"], encoding=encoding)
    sheet = file.table(names, text=names)
    if sheet["label"].isna().all():
        raise ValueError(f"{path}: The column 'label' is empty. Put the true classes there.")
    return sheet.assign(**file.cells.filter(["text"])).set_axis(row_names(sheet[key], path))
