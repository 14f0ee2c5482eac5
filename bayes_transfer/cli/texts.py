"""The tables of texts that ``classify`` reads and writes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayes_transfer.cli.counting import read_sheet
from bayes_transfer.runtime.notices import warn

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.table_files.reading import TableFile


class Texts:
    """The column ``text`` of the table to classify. Rows are numbered from 1 below the header.

    ``how`` are the options of `TableFile.open`.
    """

    unit = "text"

    def __init__(
        self, new: list[Path], text: str, label: str | None, by: str | None, **how: Any
    ) -> None:
        from bayes_transfer.data.texts import find_texts

        if len(new) > 1:
            raise ValueError("With --text, NEW is one table. Join the tables, or run each in turn.")
        self.text, self.label, self.how = text, label or "label", how
        self.file = self._open(new[0], *filter(None, [by]))
        self.column = _numbered(self.file, self.file.cells[text])
        self.samples = find_texts(self.column)

    def examples(self, path: Path, group: str | None, unlabelled: Path | None) -> dict[str, Any]:
        """The arguments of ``fit``. Rows without a label are left out."""
        file = self._open(path, self.label, *filter(None, [group]))
        y = self._names(file, self.label).dropna()
        if len(y) < file.filled.sum():
            warn(f"{path}: Only the {len(y):,} rows with a {self.label!r} are used as examples.")
        pool = unlabelled and self._open(unlabelled)
        return {
            "X": _numbered(file, file.cells[self.text]).loc[y.index],
            "y": y,
            "group": group and self._names(file, group).loc[y.index],
            "unlabelled": pool and _numbered(pool, pool.cells[self.text]).dropna(),
        }

    def audit(self, path: Path) -> dict[int, object]:
        """A sheet names its rows by number, and its texts show whether those are still the same."""
        sheet = read_sheet(path, "row", self.how["encoding"])
        rows = 1 + self.column.index.astype(str).get_indexer(sheet.index)
        if not rows.all():
            raise ValueError(f"{path}: The column 'row' must name rows of {self.file.path}.")
        if (
            "text" in sheet
            and (differ := _letters(self.column[rows]) != _letters(sheet.text)).any()
        ):
            raise ValueError(
                f"{path}: Its texts are not those of {self.file.path}, as in row "
                f"{rows[differ.argmax()]}. Pass the table that the sheet was drawn from or, if "
                "only the sheet's texts were altered, delete its column of those."
            )
        return dict(zip(rows.tolist(), sheet["label"], strict=True))

    def groups(self, by: str) -> pd.Series:
        return self._names(self.file, by)

    def sheet(self, sheet: pd.DataFrame) -> pd.DataFrame:
        shown = sheet.assign(text=self.column)[["text", "label"]]
        return shown.rename_axis("row").reset_index()

    def beside(self, results: pd.DataFrame, out: Path) -> pd.DataFrame:
        """The table's own columns, followed by the ``results`` of the texts that are not empty."""
        return self.file.beside(
            results.set_axis(self.file.cells.index[self.samples.names - 1]), out
        )

    def _open(self, path: Path, *others: str) -> TableFile:
        from bayes_transfer.data.columns import check_distinct
        from bayes_transfer.data.table_files.reading import TableFile

        file = TableFile.open(path, required := [self.text, *others], **self.how)
        check_distinct(file.cells.columns[file.cells.columns.isin(required)])
        return file

    def _names(self, file: TableFile, name: str) -> pd.Series:
        return _numbered(file, file.table([name], text=[name])[name])


def _numbered(file: TableFile, column: pd.Series) -> pd.Series:
    import pandas as pd

    return column.reindex(file.cells.index).set_axis(
        pd.RangeIndex(1, len(file.cells) + 1, name="row")
    )


def _letters(texts: pd.Series) -> Any:
    """What a spreadsheet leaves as it was."""
    return texts.fillna("").astype("str").str.replace("[^A-Za-z0-9]", "", regex=True).to_numpy()
