"""Find a table's header by the names that the user gave."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bayes_transfer.data.tables.columns import label

LINES_SEARCHED = 200


def find_header(lines: Sequence[Sequence[Any]], required: Sequence[str]) -> tuple[int, list[str]]:
    """The position of the line that has most ``required`` names, and all of that line's names.

    Among equals it is the first with as many entries as the line below it, so titles are passed
    over. A name that differs from a required one only in its capitals takes that one's spelling.
    """
    rows = [[label(cell) if cell is not None else "" for cell in line] for line in lines]
    wanted = {name.casefold(): name for name in required}

    def rank(position: int) -> tuple[bool, int, bool]:
        names = rows[position]
        found = len(wanted.keys() & {name.casefold() for name in names})
        below = rows[position + 1] if position + 1 < len(rows) else []
        # A first column of row numbers need have no name.
        full = any(below) and len(names[:1]) + sum(map(bool, names[1:])) >= sum(map(bool, below))
        return any(names), found, full

    if not any(map(any, rows)):
        raise ValueError("The file is empty. Give a table with a header and rows.")
    position = max(range(len(rows)), key=rank)
    absent = {key: name for key, name in wanted.items() if name not in rows[position]}
    return position, [absent.get(name.casefold(), name) for name in rows[position]]
