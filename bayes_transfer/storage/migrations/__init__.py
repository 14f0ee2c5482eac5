"""From earlier formats to the present one. No other code knows an earlier format.

A step works on the file's contents alone and imports no estimator, so that later changes to the
package cannot alter what an old file means.
"""

from collections.abc import Callable

from bayes_transfer.storage.migrations import fewshot, irm, tables
from bayes_transfer.storage.records import Saved

_TABLES = ("InvariantClassifier", "InvariantRegressor", "MultiTaskClassifier", "MultiTaskRegressor")
# For each format, the steps that lead to it from the one before, by kind. Others are unchanged.
STEPS: dict[int, dict[str, Callable[[Saved], Saved]]] = {
    2: {"FewShotClassifier": fewshot.add_temperature},
    3: {
        "FewShotClassifier": fewshot.to_one_model,
        "OnlineClassifier": fewshot.to_one_model,
        "InvariantClassifier": tables.invariant,
        "InvariantRegressor": tables.invariant,
        "MultiTaskRegressor": tables.multitask,
    },
    4: dict.fromkeys(_TABLES, tables.with_exact_constants),
    5: dict.fromkeys(_TABLES, tables.without_far_values),
}


def migrate(saved: Saved, version: int) -> Saved:
    """What a file of that format would hold if it were written now."""
    for reached, steps in STEPS.items():
        if version < reached and saved.kind in steps:
            saved = steps[saved.kind](saved)
    # Such a fit may be in a file of any format, since it could be loaded and saved again.
    return irm.with_disclosure_control(saved) if saved.kind in irm.KINDS else saved
