"""How large a table file may be."""

MAX_MIB = 1024
MAX_COLUMNS = 25_000
MAX_CELLS = 100_000_000
MAX_WORKBOOK_CELLS = 10_000_000


def check_bytes(size: int) -> None:
    """Refuse a file that is too large once it is decompressed."""
    if size > MAX_MIB * 2**20:
        raise ValueError(
            f"The file holds over {MAX_MIB:,} MiB once it is decompressed, which is the limit. "
            "Use fewer rows, or read it with Dask and fit in Python."
        )


def check_cells(rows: int, columns: int) -> None:
    """Refuse a table of too many cells."""
    if rows * columns > MAX_CELLS or columns > MAX_COLUMNS:
        raise ValueError(
            f"The table has {rows:,} rows of {columns:,} cells; the limits are {MAX_CELLS:,} cells "
            f"and {MAX_COLUMNS:,} columns. Use fewer rows or columns, or read it with Dask and fit "
            "in Python."
        )
