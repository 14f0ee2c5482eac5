"""The feature cache gives back what was stored or nothing, and stays within its bound."""

import numpy as np
import pytest

from bayes_transfer.backbones.cache import FeatureCache

VECTORS = {bytes([i]): np.random.default_rng(i).random(512, np.float32) for i in range(100)}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def file(empty_cache):
    FeatureCache("net").put(VECTORS)
    return next(empty_cache.rglob("*.sqlite"))


def test_entries_belong_to_one_backbone_device_and_precision(file):
    np.testing.assert_equal(FeatureCache("net").get([*VECTORS]), VECTORS)
    for other in [("other",), ("net", "cuda"), ("net", "cpu", "float16")]:
        assert FeatureCache(*other).get([*VECTORS]) == {}


def test_a_damaged_vector_counts_as_absent(file):
    content = file.read_bytes()
    file.write_bytes(content.replace(VECTORS[b"\7"].tobytes()[:8], bytes(8)))
    assert VECTORS.keys() - FeatureCache("net").get([*VECTORS]).keys() == {b"\7"}


@pytest.mark.parametrize("kept", [10, 5000, 100_000])
def test_a_truncated_cache_is_rebuilt(file, kept):
    file.write_bytes(file.read_bytes()[:kept])
    assert len(FeatureCache("net").get([*VECTORS])) < len(VECTORS)
    FeatureCache("net").put(VECTORS)
    np.testing.assert_equal(FeatureCache("net").get([*VECTORS]), VECTORS)


def test_the_oldest_entries_make_way(file, monkeypatch):
    monkeypatch.setenv("BAYES_TRANSFER_CACHE_MB", "1")
    for name in "abcdef":
        FeatureCache(name).put(VECTORS)
    assert file.stat().st_size <= 10**6
    assert [len(FeatureCache(name).get([*VECTORS])) for name in ("net", "f")] == [0, 100]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(empty_cache):
    empty_cache.write_text("a file")
    with pytest.warns(UserWarning, match="without the feature cache"):
        assert FeatureCache("net").get([*VECTORS]) == {}
