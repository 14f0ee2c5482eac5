"""The kinds of argument that users pass to every estimator."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    from numpy.typing import ArrayLike
    from PIL.Image import Image

    from bayes_transfer.runtime.files import PathLike

type Seed = int | np.random.Generator | np.random.RandomState | None
# Rows by predictors.
type TableLike = pd.DataFrame | dd.DataFrame | ArrayLike
# A value for each row, or the name of the table's column that holds them.
type ColumnLike = pd.Series | dd.Series | ArrayLike | Hashable
# A folder, a pattern or a file, a collection of single images, or an array of them.
type ImagesLike = PathLike | Iterable[PathLike | Image | np.ndarray] | pd.Series | np.ndarray
