"""Find a table's header by the names that the user gave."""

from collections.abc import Sequence
from functools import cache

from bayes_transfer.data.columns import label

LINES_SEARCHED = 200


def find_header(
    lines: Sequence[Sequence[object]], required: Sequence[str]
) -> tuple[int, list[str]]:
    """The position of the line that has most ``required`` names, and all of that line's names.

    A tie goes to the first line that has as many entries as the line below it, which skips titles.
    A name that differs from a required one only in its capitals is given the required spelling.
    """
    wanted = {name.casefold(): name for name in required}

    @cache
    def row(position: int) -> list[str]:
        cells = lines[position] if position < len(lines) else []
        return ["" if cell is None else label(cell) for cell in cells]

    def rank(position: int) -> tuple[bool, int, bool]:
        names, below = row(position), row(position + 1)
        found = len(wanted.keys() & {name.casefold() for name in names})
        # A first column of row numbers need have no name.
        entries = len(names[:1]) + sum(map(bool, names[1:]))
        full = len(names) > 1 and entries >= sum(map(bool, below)) > 0
        return any(names), found, full

    usual = rank(0) == (True, len(wanted), True)
    position = 0 if usual else max(range(len(lines)), key=rank, default=0)
    if not any(names := row(position)):
        raise ValueError("The file is empty. Give a table with a header and rows.")
    absent = {key: name for key, name in wanted.items() if name not in names}
    return position, [absent.get(name.casefold(), name) for name in names]
