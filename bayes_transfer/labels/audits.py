"""An audit: the true classes of some rows of a batch, which a person has checked."""

from collections.abc import Sized
from dataclasses import dataclass

import numpy as np
import pandas as pd
import regex

from bayes_transfer.data.columns import SuspectDataWarning, encode, label
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import class_positions, flag
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.runtime.notices import warn

# What people write where they cannot tell. It counts as blank, unless a class has that name.
_UNSURE = regex.compile(
    r"[\W_]*|.*\?.*|n/?a|nan|null|skip(ped)?|unsure|not sure|unclear|uncertain|unknown|idk"
    r"|(can.?t|cannot) (tell|say)|(don.?t|do not) know",
    regex.IGNORECASE,
)
_MAX_NEW = 50


@dataclass(frozen=True)
class Audit:
    """``position`` is each row's audited class among ``classes``, or -1.

    The last ``new`` classes are those that only the audit names. ``blank`` marks the rows that
    were to be checked, and were not given a class. It is false if no row was.
    """

    classes: np.ndarray
    new: int
    position: np.ndarray
    blank: np.ndarray

    def __bool__(self) -> bool:
        return bool((self.position >= 0).any())

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.position >= 0)

    @property
    def new_classes(self) -> list:
        return self.classes[len(self.classes) - self.new :].tolist()

    def announce(self, samples: np.ndarray | pd.Index) -> None:
        """Name the new classes and the blank rows."""
        if self.new:
            names = listed(map(repr, self.new_classes))
            warn(f"The audit names {names}, which the classifier lacks. That is counted too.")
        if len(blank := samples[self.blank]):
            warn(
                f"{len(blank):,} row(s) of the audit are blank or marked as unsure: "
                f"{listed(blank)}. If the hard ones were skipped, the classifier looks better than "
                "it is. Label them, or give them a class of their own, such as 'unidentifiable'.",
                SuspectDataWarning,
            )

    def assumption(self, closed_set: bool = True) -> str:
        """What a result with this audit rests on, in words."""
        if not self:
            return (
                "Nothing was audited, so this rests on a prior for how far the classifier errs. It "
                "assumes that every sample belongs to one of the classes. Audit a random sample to "
                "check that and to narrow the result."
            )
        text = (
            f"It is assumed that the {len(self.rows):,} audited samples were drawn at random, "
            "perhaps within strata of predicted class, confidence and group"
        )
        text += ", and that the batch holds no class but those listed" * closed_set + "."
        if self.new:
            text += f" Only the audit names {', '.join(map(repr, self.new_classes))}."
        if blank := self.blank.sum():
            text += (
                f" {blank:,} more were left blank, and are assumed to be like the checked samples "
                "with the same predictions."
            )
        return text


def check_evidence(audited: bool, closed_set: bool) -> None:
    """Refuse to promise a precision that nothing supports."""
    if not (flag("closed_set", closed_set) or audited):
        raise ValueError(
            "Accepting predictions needs an audit, since nothing else shows that the batch holds "
            "only the known classes. If you know that it does, pass closed_set=True, or "
            "--closed-set to a command."
        )


def read_audit(audit: PerSample | None, rows: Sized, classes: np.ndarray) -> Audit:
    """``rows`` are as in `paired`, and ``classes`` are the classifier's."""
    position, blank = np.full(len(rows), -1), np.zeros(len(rows), bool)
    if audit is None:
        return Audit(classes, 0, position, blank)
    if isinstance(audit, pd.DataFrame) and audit.shape[1] == 1:
        audit = audit.iloc[:, 0]
    given = gaps.rows if (gaps := getattr(rows, "gaps", None)) else rows
    if isinstance(audit, pd.Series) and len(audit) != len(given):
        if not audit.index.is_unique:
            twice = audit.index[audit.index.duplicated()][0]
            raise ValueError(f"audit names the row {twice!r} twice. Keep one of its entries.")
        audit = audit.to_dict()
    unlisted = object()
    entries = paired(audit, rows, "audit", optional=True, strict=True, absent=unlisted)
    entries = np.asarray(entries, object)
    if entries.shape != position.shape:
        raise ValueError(
            f"audit must hold one entry for each of the {len(rows):,} samples, with None where "
            f"nobody checked, or map the samples' names to classes; got shape {entries.shape}."
        )
    on_sheet = np.array([entry is not unlisted for entry in entries], bool)
    filled = on_sheet & pd.notna(entries)
    filled[filled] = [bool(label(entry)) for entry in entries[filled]]
    position[filled] = class_positions(entries[filled], classes)
    other = filled & (position < 0)
    other[other] = [not _UNSURE.fullmatch(label(entry)) for entry in entries[other]]
    # An empty entry is a skipped row only on a sheet, which lists some rows and not all.
    blank = (filled if on_sheet.all() else on_sheet) & (position < 0) & ~other
    if not other.any():
        return Audit(classes, 0, position, blank)
    codes, names = encode(pd.Series(entries[other]), "audit")
    _check_new(names, classes, bool((position >= 0).any()))
    position[other] = len(classes) + codes
    return Audit(_joined(classes, names), len(names), position, blank)


def _check_new(names: list[str], classes: np.ndarray, any_known: bool) -> None:
    known = [*map(label, classes.tolist())]
    for i, name in enumerate(names[:_MAX_NEW]):
        if near := [other for other in known + names[:i] if _is_near(name, other)]:
            raise ValueError(
                f"audit names the class {name!r}, which is nearly {near[0]!r}. Correct the "
                "spelling or, if it is another class, give it a name that differs more."
            )
    if len(names) > _MAX_NEW or (not any_known and len(known) > 1):
        raise ValueError(
            f"audit names {len(names)} class(es) such as {names[:10]}, but those of the "
            f"predictions are {known[:30]}. Use the same names in both, and one such as 'other' "
            "for whatever belongs to none of them."
        )


def _is_near(name: str, other: str) -> bool:
    """One slip of the finger apart, or two in a long name. Numbers and short codes are exact."""
    name, other = (regex.sub(r"[\s_.-]", "", x.casefold()) for x in (name, other))
    if regex.findall(r"\d+", name) != regex.findall(r"\d+", other) or name.isdecimal():
        return False
    if name == other or max(len(name), len(other)) < 3:
        return name == other
    if len(name) == len(other) and name[1:] == other[1:]:  # Such as bear and pear.
        return False
    swaps = {name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(len(name) - 1)}
    slips = regex.fullmatch(f"(?:{regex.escape(other)}){{e<={1 + (len(other) > 9)}}}", name)
    return bool(slips) or other in {*swaps, f"{name}es", name.removesuffix("es")}


def _joined(classes: np.ndarray, names: list[str]) -> np.ndarray:
    """The known classes keep their type, so that a program can still select by them."""
    new: list = names
    if classes.dtype.kind in "iuf" and all(regex.fullmatch(r"-?\d+", name) for name in names):
        new = [*map(int, names)]
    elif classes.dtype.kind == "b":
        new = [{"True": True, "False": False}.get(name, name) for name in names]
    return class_array([*classes.tolist(), *new])


def class_array(names: list) -> np.ndarray:
    """NumPy would turn numbers that stand among text into text."""
    return np.array(names, object if len({isinstance(x, str) for x in names}) > 1 else None)
