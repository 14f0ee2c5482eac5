import re
from pathlib import Path

GUIDE = Path(__file__).parents[3] / "docs" / "invariance-classical.md"


def test_the_guide_runs_and_finds_the_causes():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S):
        exec(block, names)
    assert names["search"].subset_ == names["data"].invariant_set
    assert set(names["icp"].subset_) <= set(names["data"].invariant_set)
    assert all(name in GUIDE.read_text("utf-8") for name in names["classical"].__all__)
