"""What each kind of file may hold, as the files in ``schemas/`` list it.

A layout there names its ``kinds``, each with the module of its class if `bayes_transfer.load`
restores it. ``holds`` maps a prefix to the names that may follow it, with ``*`` as a wildcard. An
array is named ``group/variable``, and a setting ``key`` or ``key.key``.

Nothing else can be written, so that renaming a field in the code cannot change the format unseen.
To rename or remove an entry, raise the format's version and add a step to `migrations`.
"""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from bayes_transfer.storage.records import Saved


def homes() -> dict[str, str]:
    """The module of each kind of object that can be restored."""
    return {kind: home for kind, layout in _layouts().items() if (home := layout["kinds"][kind])}


def unlisted(saved: Saved) -> list[str]:
    """Whatever ``saved`` holds that its kind's schema does not list."""
    entries = [f"{name}/{variable}" for name, group in saved.groups.items() for variable in group]
    for key, value in saved.settings.items():
        if isinstance(value, dict):
            entries += [f"{key}.{inner}" for inner in value]
        elif value is not None:
            entries.append(key)
    holds = _layouts()[saved.kind]["holds"].items()
    listed = [prefix + name for prefix, names in holds for name in names.split()]
    return [entry for entry in entries if not any(fnmatchcase(entry, p) for p in listed)]


@cache
def _layouts() -> dict[str, Any]:
    files = sorted(Path(__file__).with_name("schemas").glob("*.toml"))
    layouts = [each for file in files for each in tomllib.loads(file.read_text("utf-8"))["layout"]]
    return {kind: layout for layout in layouts for kind in layout["kinds"]}
