"""Which environment each image or row comes from."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.images.finding import ImageSet, PerSample
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.sites import MAX_SITES


def read_environments(
    environment: PerSample, rows: int, images: object = None, earlier: Collection[str] = ()
) -> tuple[list[str], np.ndarray]:
    """The environments' sorted names, and the positions among them of ``earlier`` and the rows.

    ``environment`` has a label per row, or is ``"subfolders"``, for ``images`` that were found
    as ``class/environment/file``. It is `paired` with ``images``, which may be features too.
    """
    if isinstance(environment, str):
        environment = _subfolders(environment, images)
    elif images is not None:
        environment = paired(environment, images, "environment")
    values = np.asarray(environment, dtype=object)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"environment must hold one label for each of the {rows:,} samples, in their order; "
            f"got {f'shape {values.shape}' if values.ndim else type(environment).__name__}."
        )
    column = pd.Series([*earlier, *values.ravel()], dtype=object)
    codes, names = columns.encode(column, "The environment")
    if (codes < 0).any():
        raise ValueError(
            f"The environment is missing for {(codes < 0).sum():,} sample(s), the first being "
            f"number {codes.argmin() - len(earlier)}. Fill it in or remove those samples. If one "
            "is called 'NA', read the file with keep_default_na=False."
        )
    if len(names) > MAX_SITES:
        raise ValueError(
            f"There are {len(names):,} environments; the limit is {MAX_SITES}. Check that "
            "`environment` names a camera or site rather than a measurement, or merge some."
        )
    return names, codes


def require_several(names: Sequence[str], rows: int) -> None:
    """Refuse data from fewer than two environments."""
    if len(names) < 2:
        raise ValueError(
            "Shortcuts are found by comparing environments, so at least two are needed, but all "
            f"samples (n_samples={rows}) come from {list(names)}. Pass an `environment` that tells "
            "cameras, sites or periods apart."
        )


def _subfolders(text: str, images: object) -> list[str]:
    if text != "subfolders" or not isinstance(images, ImageSet) or images.labels is None:
        raise ValueError(
            "environment must hold one label per sample or, for a folder laid out as "
            f"class/environment/image, be 'subfolders'; got {text!r}."
        )
    parts = [name.split("/") for name in images.names.tolist()]
    if loose := ["/".join(path) for path in parts if len(path) < 3]:
        raise ValueError(
            f"{len(loose)} image(s), such as {loose[:5]}, are in no environment's folder. Give "
            "each class one subfolder per environment, as in cat/camera1/1.jpg."
        )
    return [path[1] for path in parts]
