"""Time and memory of reading tables beside pandas, and of decoding large photos beside Pillow."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from PIL import Image

from bayes_transfer.data.images.decoding import decode
from bayes_transfer.data.table_files.reading import TableFile


def write_files(folder):
    """Each file, with the options that pandas needs to give the same columns."""
    rng = np.random.default_rng(0)

    def table(rows, columns, decimals=4):
        values = rng.normal(size=(rows, columns)).round(decimals)
        numbers = pd.DataFrame(values).add_prefix("x").rename(columns={"x0": "y"})
        return numbers.assign(site=rng.choice(["Basel", "Bern", "Chur"], rows))

    rows = 300_000
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=rows), "D")
    mixed = table(rows, 7).assign(id=[f"P{i:07}" for i in range(rows)], day=days)
    mixed["smoker"] = rng.choice(["yes", "no"], rows)
    mixed.loc[::7, "x1"] = np.nan
    table(170_000, 20).to_csv(folder / "numbers.csv", index=False)
    table(170_000, 20).to_csv(folder / "decimal commas.csv", index=False, sep=";", decimal=",")
    mixed.to_csv(folder / "mixed.csv", index=False, na_rep="NA")
    table(1_500_000, 2, 1).to_csv(folder / "narrow.csv.gz", index=False)
    table(3_500, 1_000).to_csv(folder / "wide.csv", index=False)
    noise = rng.integers(256, size=(100, 100, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((10_000, 10_000)).save(folder / "100 megapixels.jpg")
    return {
        "numbers.csv": {},
        "decimal commas.csv": {"sep": ";", "decimal": ","},
        "mixed.csv": {"parse_dates": ["day"]},
        "narrow.csv.gz": {},
        "wide.csv": {},
        "100 megapixels.jpg": {},
    }


def measure(path, options):
    """CPU seconds and the process's peak MiB: ours if ``options`` is None, else the peer's."""
    start = time.process_time()
    if path.suffix == ".jpg":
        Image.MAX_IMAGE_PIXELS = None
        decode(path, least_side=224) if options is None else Image.open(path).load()
    elif options is None:
        TableFile.open(path, ["y", "site"]).table(text=["site"])
    else:
        pd.read_csv(path, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / 2 ** (20 if sys.platform == "darwin" else 10)


def main(rounds: int = 3):
    """Each read has a process of its own, with the same imports. The best round counts."""
    context, rows = multiprocessing.get_context("spawn"), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for name, options in pool.submit(write_files, Path(folder)).result().items():
            ours, peer = (
                np.min(
                    [pool.submit(measure, Path(folder, name), x).result() for _ in range(rounds)], 0
                )
                for x in (None, options)
            )
            rows[name] = [ours[0], ours[0] / peer[0], ours[1], ours[1] / peer[1]]
    columns = ["seconds", "times the peer's", "peak MiB", "times the peer's"]
    print(pd.DataFrame(rows, columns).T.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
