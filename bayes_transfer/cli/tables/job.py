"""The steps of ``invariant`` and ``multitask``: read the tables, fit, and write the results.

Importing this loads pandas, so the commands import it only when they run.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
import xarray as xr
from numpy.typing import ArrayLike

import bayes_transfer as bt
from bayes_transfer.cli.options import OUT, load_fit
from bayes_transfer.cli.outputs import check_outputs, save_fit, unused
from bayes_transfer.cli.tables.columns import describe
from bayes_transfer.cli.tables.options import PER_ROW, Options, Reading, per_row, split_names
from bayes_transfer.data import columns
from bayes_transfer.data.table_files.reading import TableFile
from bayes_transfer.data.table_files.writing import rounded, write_table
from bayes_transfer.data.tables.sites import SiteTable
from bayes_transfer.data.validation import probability
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable

# The regressor and the classifier, by the word for a site in their ``fit`` and in the command.
_ESTIMATORS = {
    "environment": ["InvariantRegressor", "InvariantClassifier"],
    "task": ["MultiTaskRegressor", "MultiTaskClassifier"],
}
_ADAPTED = ["AdaptedRegressor", "AdaptedClassifier"]


@dataclass(frozen=True)
class Query:
    """Rows to predict.

    Attributes
    ----------
    file : the table that holds them
    X : their predictors, indexed by line
    used : the columns that are not copied to the output
    lines : the lines that get a row in the output, which include those that hold no data
    """

    file: TableFile
    X: pd.DataFrame
    used: list[str]
    lines: pd.Index

    def beside(self, results: pd.DataFrame, out: Path) -> pd.DataFrame:
        """The file's other columns, followed by the ``results`` of `X`, each on its own line."""
        return self.file.beside(results.set_axis(self.X.index), out, self.used).loc[self.lines]


class Job:
    """One run of a command: `read`, then perhaps `read_query`, then `finish`.

    All input is read before `finish` starts the fit, so that a fault in it is reported at once.
    ``role`` is "environment" or "task", and ``site`` is the column that the user named for it.
    """

    def __init__(self, role: str, site: str | None, options: Options, reading: Reading) -> None:
        probability("--prob", options.prob)
        self.role, self.site, self.options, self.reading = role, site, options, reading
        self.kinds, self.screen = _ESTIMATORS[role] + _ADAPTED, not options.no_screen
        self.per_row, self.query_sheet = options.columns(), options.predict_sheet
        self.query: Query | None = None
        self.training: tuple[pd.DataFrame, str] | None = None
        self.local: tuple[pd.DataFrame, str] | None = None
        self.descriptions: list[str] = []
        self.adapted = bool(options.adapt)
        # The predictors that a table to predict may lack, since its site never measured them.
        self.unmeasured: list[str] = []

    def read(self, path: Path, target: str | None, predict: Path | None, **own: object) -> None:
        """Load the fit or read the table at ``path``. ``own`` are further estimator parameters."""
        check_outputs(self.options.outputs(), [path, predict, self.options.adapt], self.kinds)
        if path.is_file() and formats.format_by_content(path) == formats.FIT:
            # With a saved fit, --task may still name the column of tasks in the table to predict.
            named = target is not None or (self.site is not None and self.role != "task")
            named &= not self.options.adapt
            self._load(path, refused=named or bool(own) or self.options.change_the_fit())
        elif target is None or self.site is None or target == self.site:
            raise ValueError(
                "Name two different columns: the one to predict with --target, and the one that "
                f"names each row's {self.role} with --{self.role}."
            )
        else:
            self._read_training(path, target, self.site, self.options.settings() | own)
        if self.options.adapt:
            self._read_local(self.options.adapt, target or self.per_row.get("y"))

    def read_query(self, path: Path, **roles: str | None) -> None:
        """Read the table to predict, with the column types and conventions of the fitted one."""
        needed = [name for name in self._predictors if name not in self.unmeasured]
        file, X = self._read_like_fit(path, needed, self.query_sheet, {})
        self.query = Query(file, X, list(self._predictors), file.cells.index)
        roles |= per_row(self.per_row, "sizes")
        self.descriptions.append(describe(file, X, roles, self.schema, new=True))

    def finish(self, **sites: list[str]) -> None:
        """Fit, print the summary and write the files. ``sites`` go to ``predict_interval``."""
        options, estimator, query = self.options, self.estimator, self.query
        if query:
            out = options.out or unused(OUT, "--out")
            check_outputs(options.outputs() | {"--out": out}, [], self.kinds)
        if self.training:
            estimator.fit(*self.training, **{self.role: self.site}, **self.per_row)
        if self.local:
            estimator = estimator.adapt(*self.local, **self._columns)
        for text in [estimator.summary(), *self.descriptions]:
            typer.echo(printable(text))
        if options.save:  # First, since the fit is the costliest result to lose.
            save_fit(estimator, options.save, options.keep_data)
        if query:
            table = _as_columns(estimator.predict_interval(query.X, **sites, prob=options.prob))
            write_table(query.beside(pd.DataFrame(sites | dict(table.items())), out), out)
            typer.echo(f"Wrote {table['prediction'].count():,} prediction(s) to {printable(out)}")
        if options.effects:
            write_table(estimator.effects(options.prob).reset_index(), options.effects)
            typer.echo(f"Wrote the effects to {printable(options.effects)}")
        if options.report:
            estimator.report(options.report, prob=options.prob)
            typer.echo(f"Wrote the report to {printable(options.report)}")

    @property
    def _predictors(self) -> dict[str, Hashable]:
        """The fit's names for them, by their names in a file."""
        return {str(name): name for name in self.schema.names if name not in self.schema.left_out}

    @property
    def _columns(self) -> dict[str, str]:
        return {option: name for option, name in self.per_row.items() if option in PER_ROW}

    def _read_like_fit(
        self, path: Path, needed: list[str], sheet: str | None, missing: dict[str, list[str]]
    ) -> tuple[TableFile, pd.DataFrame]:
        """A file, and its predictors and sizes. ``missing`` are further columns' codes."""
        schema, names = self.schema, self._predictors
        known = [level for levels in schema.levels for level in levels or ()]
        pairs = zip(schema.names, schema.details, strict=True)
        codes = {str(name): facts["missing"] for name, facts in pairs if facts.get("missing")}
        file = TableFile.open(path, needed, **vars(self.reading) | {"sheet": sheet})
        file = replace(file, missing=codes | missing)
        file = file.screened(self.site, known, statistics=self.screen)
        X = file.table(names, fitted=schema).rename(columns=names)
        if not schema.named:
            X = X.reindex(columns=schema.names)
        for name in per_row(self.per_row, "sizes").values():
            if name in file.cells:
                X[name] = file.table([name], measured=[name])[name]
        return file, X

    def _read_local(self, path: Path, target: str | None) -> None:
        """Read the table of --adapt. Among tasks, its rows without a target become the `query`."""
        if target is None:
            raise ValueError(f"The fit does not name its target. Name it in {path} with --target.")
        labels = [*per_row(self.per_row, "labels").values()]
        codes = {target: self.options.missing_codes([target, *self._predictors]).get(target, [])}
        file, X = self._read_like_fit(path, [target, *labels], self.reading.sheet, codes)
        labels += [str(name) for name in (self.site, *self.schema.left_out) if name in file.cells]
        data = X.join(file.table([target, *labels], text=labels, measured=[target]))
        self.local, self.query = (data, target), None
        self.unmeasured = [name for name in self._predictors if name not in file.cells]
        roles = {"target": target, self.role: self.site, **self._columns}
        self.descriptions.append(describe(file, data, roles, self.schema, new=True))
        if self.role == "task" and len(lines := data.index[data[target].isna()]):
            self.query = Query(file, data.loc[lines], [target, *self._predictors], lines)

    def _load(self, path: Path, refused: bool) -> None:
        """Take the columns from a saved fit, and add the codes of --missing to its own."""
        self.estimator = load_fit(path, self.kinds, refused)
        fitted = self.estimator._state
        schema, self.per_row = fitted.schema, fitted.named | self.per_row
        if fitted.adapted:
            self.adapted, self.unmeasured = True, [*map(str, fitted.unmeasured)]
        codes = self.options.missing_codes([self.per_row.get("y", "y"), *schema.names])
        pairs = zip(schema.names, schema.details, strict=True)
        self.schema = schema.with_details(
            {n: {"missing": facts.get("missing", []) + codes.get(str(n), [])} for n, facts in pairs}
        )
        self.site = self.site or self.per_row.get("site")
        self.sites = list(fitted.labels.sites)
        self.screen &= self.estimator.screen
        self.query_sheet = self.query_sheet or self.reading.sheet

    def _read_training(
        self, path: Path, target: str, site: str, settings: dict[str, object]
    ) -> None:
        """Read and check the table as the estimator will, and choose the regressor or classifier.

        Among tasks, the rows without a target become the `query`.
        """
        options = self.options
        file, data = self._open(path, target, site)
        classes = bool(options.ordered) or options.classes
        if classes and options.trials:
            raise ValueError("--trials is for a number of successes. Drop --classes and --ordered.")
        if options.ordered:
            data = data.assign(**{target: _ordered(data[target], split_names(options.ordered))})
        screening: dict[str, Any] = {"missing_values": file.missing or None, "screen": self.screen}
        X = data.drop(columns=[*self.per_row.values()])
        read = partial(SiteTable.read, X, target, site, role=self.role, **screening)
        if classes is None:
            counted = per_row(self.per_row, "sizes")
            classes = not counted and _has_classes(data[target], options.family, read)
        table = read(
            categorical=classes, keep_unlabelled=self.role == "task", predictor_codes=False
        )
        self.schema, self.sites, self.training = table.schema, table.sites, (data, target)
        kind = getattr(bt, self.kinds[classes])
        self.estimator = kind(**{"random_state": 0, **settings, **screening})
        roles = {"target": target, self.role: site, **self.per_row}
        self.descriptions.append(describe(file, data, roles, table.schema))
        if table.keep_unlabelled:
            rows = table.sample(whole=True)
            if len(lines := data.index[np.sort(rows.extras.index[np.isnan(rows.target)])]):
                used = [name for name in table.schema.names if name not in table.schema.left_out]
                self.query = Query(file, data.loc[lines], [target, *used], lines)

    def _open(self, path: Path, target: str, site: str) -> tuple[TableFile, pd.DataFrame]:
        """The training file, and the typed columns of it that the options select."""
        options, others = self.options, [*self.per_row.values()]
        predictors, ignored = split_names(options.predictors), split_names(options.ignore)
        categorical = split_names(options.categorical)
        required = [target, site, *others, *predictors, *categorical]
        if both := sorted(set(required) & set(ignored)):
            raise ValueError(
                f"--ignore names {both}, which other options need. Take them out of it."
            )
        file = TableFile.open(path, [*required, *ignored], **vars(self.reading))
        names = required if predictors else [name for name in file.names if name not in ignored]
        codes = options.missing_codes(name for name in names if name not in (site, *others))
        file = replace(file, missing=codes).screened(site, statistics=self.screen)
        text = [site, *per_row(self.per_row, "labels").values()]
        return file, file.table(
            names, text=text, categorical=categorical, measured=[target, *others]
        )


def _has_classes(target: pd.Series, family: str | None, read: Callable[..., SiteTable]) -> bool:
    """Whether the family is one for classes, or else the target is text or has two values.

    The values are counted after screening, so that a total or a missing-value code is not a third.
    """
    from bayes_transfer.regression.model.families import FOR_CLASSES

    if family not in (None, "auto"):
        return family in FOR_CLASSES
    if columns.is_factor(target):
        return not columns.holds_numbers(columns.factorize(target)[1])
    with warnings.catch_warnings(action="ignore"):
        return len(set(read().sample().target)) == 2


def _ordered(target: pd.Series, classes: list[str]) -> pd.Categorical:
    places, unknown = columns.positions(target, classes)
    if unknown:
        raise ValueError(
            f"--ordered lacks {unknown[:10]}, which {target.name} holds. List every class."
        )
    return pd.Categorical.from_codes(np.nan_to_num(places, nan=-1).astype(int), classes, True)


def _as_columns(interval: xr.Dataset) -> pd.DataFrame:
    """``predict_interval`` as columns of the output. Of two classes, only the second is shown."""
    if "class" in interval.dims:
        names = [columns.label(value) for value in interval["class"].to_numpy().tolist()]
        parts: dict[str, ArrayLike] = {}
        parts["prediction"] = [names[c] for c in interval["mean"].to_numpy().argmax(axis=1)]
        for c in range(len(names) == 2, len(names)):
            for word, part in (("probability", "mean"), ("lower", "lower"), ("upper", "upper")):
                parts[f"{word}_{names[c]}"] = interval[part].to_numpy()[:, c].round(6)
        table = pd.DataFrame(parts)
    else:
        table = interval.to_dataframe().rename(columns={"mean": "prediction"})
        table = rounded(table[["prediction", "lower", "upper"]])
    return table.assign(out_of_range=interval["out_of_range"].to_numpy())
