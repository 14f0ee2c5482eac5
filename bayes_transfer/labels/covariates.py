"""What is known of each row besides its prediction, and the columns that models make of it."""

from collections.abc import Hashable, Mapping, Sized
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_transfer.data.columns import as_frame, encode, holds_numbers, is_factor, numbers
from bayes_transfer.data.pairing import paired
from bayes_transfer.runtime.types import ColumnLike, TableLike

MAX_LEVELS = 1000
MISSING = "(missing)"


@dataclass(frozen=True)
class Covariate:
    """A number, or a factor whose ``values`` are positions among its ``levels``."""

    name: str
    values: np.ndarray
    levels: list | None

    @classmethod
    def read(cls, name: Hashable, column: pd.Series, factor: bool = False) -> Self:
        """A factor's gaps are a level of their own. Its levels keep their type and order."""
        subject = f"The covariate {name!r}"
        if not (factor or is_factor(column)):
            if np.isnan(values := numbers(column, subject)).any():
                raise ValueError(
                    f"{subject} is missing in {np.isnan(values).sum():,} row(s), such as row "
                    f"{column.index[np.isnan(values).argmax()]}. Fill it in, or make it a factor "
                    "with pd.cut or astype('category'), whose gaps are a level of their own."
                )
            return cls(str(name), values.astype(bool if column.dtype.kind == "b" else float), None)
        declared = column.dtype == "category"
        codes, names = encode(column.cat.as_ordered() if declared else column, subject)
        if not (factor or declared) and holds_numbers(names):
            raise ValueError(
                f"{subject} holds numbers stored as text. Convert it with pd.to_numeric, or with "
                "astype('category') if they are codes."
            )
        if len(names) > MAX_LEVELS:
            raise ValueError(
                f"{subject} has {len(names):,} levels, and the limit is {MAX_LEVELS:,}. Leave it "
                "out if it is an identifier, or merge its levels."
            )
        first = column.iloc[np.unique(codes, return_index=True)[1][-len(names) :]].tolist()
        levels = [
            value if isinstance(value, int | float) else text.removesuffix(" 00:00:00")
            for value, text in zip(first, names, strict=False)
        ]
        levels += [MISSING] * bool((codes < 0).any())
        return cls(str(name), codes % len(levels), levels)

    @property
    def names(self) -> list[str]:
        return [self.name] if self.levels is None else [f"{self.name}[{x}]" for x in self.levels]

    @property
    def scale(self) -> float:
        """A number's range if it has two values, and otherwise two standard deviations."""
        two = len(np.unique(self.values)) == 2
        return float(np.ptp(1.0 * self.values) if two else 2 * self.values.std()) or 1.0

    def columns(self) -> sparse.csr_array:
        """Row x `names`: a factor's indicators, or the centred number over its `scale`."""
        rows = len(self.values)
        if self.levels is None:
            return sparse.csr_array((self.values - self.values.mean())[:, None] / self.scale)
        places = np.arange(rows), self.values
        return sparse.csr_array((np.ones(rows), places), (rows, len(self.levels)))

    def as_factor(self) -> Self:
        return self if self.levels else self.read(self.name, _whole(self.values), factor=True)

    def separates(self, factor: Self) -> bool:
        """Whether these terms give each level of the ``factor`` a coefficient of its own."""
        own, pairs = len(np.unique(self.values)), np.unique([self.values, factor.values], axis=1)
        return bool(self.levels or own <= 2) and pairs.shape[1] == own == len(factor.names)


def read_covariates(given: TableLike | ColumnLike | None, rows: Sized) -> tuple[Covariate, ...]:
    """A table or one column, whose rows are `paired` with ``rows``."""
    if given is None:
        return ()
    if isinstance(given, Mapping) and all(np.ndim(column) for column in given.values()):
        given = pd.DataFrame(given)
    if np.ndim(given) < 2:  # type: ignore[arg-type]
        return (Covariate.read(*_column(given, rows, "covariates")),)
    columns = (_column(column, rows, "covariates") for _, column in as_frame(given)[0].items())
    return tuple(Covariate.read(name, column) for name, column in columns)


def read_groups(given: ColumnLike, rows: Sized) -> Covariate:
    """One group for each of the ``rows``, as a factor."""
    return Covariate.read(*_column(given, rows, "by"), factor=True)


def _column(given: object, rows: Sized, what: str) -> tuple[Hashable, pd.Series]:
    name = getattr(given, "name", None)
    values = paired(given, rows, what)
    if isinstance(values, str) or np.shape(values) != (len(rows),):
        raise ValueError(
            f"{what} must hold one entry for each of the {len(rows):,} samples; got "
            + (f"{values!r}." if isinstance(values, str) else f"shape {np.shape(values)}.")
        )
    return "group" if name is None else name, pd.Series(values).infer_objects()


def _whole(values: np.ndarray) -> pd.Series:
    whole = values.dtype.kind == "f" and (values % 1 == 0).all()
    return pd.Series(values.astype(int) if whole else values)
