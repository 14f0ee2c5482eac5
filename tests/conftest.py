import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bayes_transfer as bt
from tests.samples import embeddings

IMAGES = Path(__file__).parents[2] / "shared" / "data" / "images"


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test names: parallel workers must agree on the names, and the bytes of an
    archive or a workbook hold the time at which they were made."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache.

    Parallel workers share one, so that what either has compiled serves both.
    """
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "BAYES_TRANSFER_CACHE", str(folder / "shared-cache"))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    from bayes_transfer.inference.compiling.programs import Store

    Store.shared.cache_clear()
    monkeypatch.setenv("BAYES_TRANSFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pretrained(name):
    from bayes_transfer.backbones.networks import BackboneUnavailableError, load_backbone

    try:
        return load_backbone(name)
    except BackboneUnavailableError:
        pytest.skip(f"the weights of {name} cannot be downloaded")


@pytest.fixture(scope="session")
def resnet18():
    return pretrained("resnet18")


@pytest.fixture(scope="session")
def dinov2():
    return pretrained("dinov2-small")


@pytest.fixture(scope="session")
def minilm():
    return pretrained("minilm")


@pytest.fixture(scope="session")
def flowers(tmp_path_factory):
    """Real photos: ``labelled`` has 5 and ``new`` has 8 of each of five classes."""
    if not (IMAGES / "flowers.zip").exists():
        pytest.skip("needs the flower photos in ../shared/data/images")
    root = tmp_path_factory.mktemp("flowers")
    with zipfile.ZipFile(IMAGES / "flowers.zip") as archive:
        photos = [Path(name) for name in sorted(archive.namelist()) if name.endswith(".jpg")]
        for folder in {photo.parent for photo in photos}:
            for i, photo in enumerate([p for p in photos if p.parent == folder][:13]):
                target = root / ("labelled" if i < 5 else "new") / folder.name / photo.name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.read(photo.as_posix()))
    return root


@pytest.fixture(scope="session")
def task():
    """Five examples of each of five named classes, and new rows with their names."""
    X, y, new, truth = embeddings(np.random.default_rng(0), [5] * 5)
    names = np.array(["ash", "beech", "cedar", "elm", "fir"])
    return X, names[y], new, names[truth]


@pytest.fixture(scope="session")
def fitted(task):
    return bt.FewShotClassifier(backbone=None, random_state=0).fit(*task[:2])
