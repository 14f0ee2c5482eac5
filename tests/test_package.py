"""The package as it reaches a user: imports and installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.samples import image_folder

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_loads_no_numerical_library():
    loaded = call(sys.executable, "-c", "import sys, bayes_transfer.cli; print(*sys.modules)")
    assert not {"torch", "jax", "pymc", "numpy"} & set(loaded.split())


@pytest.fixture
def photos(tmp_path, request):
    """Real photos where there are some, else simulated ones."""
    try:
        return shutil.copytree(request.getfixturevalue("flowers"), tmp_path / "photos")
    except pytest.skip.Exception:
        image_folder(tmp_path / "photos" / "labelled")
        return image_folder(tmp_path / "photos" / "new", seed=1).parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_classifies_photos(source, photos, resnet18, tmp_path):
    """The package is installed afresh; its dependencies are those of the running environment."""
    uv, target = [sys.executable, "-m", "uv"], tmp_path / "installed"
    if source == "wheel":
        call(*uv, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", ROOT)
        requirement = next((tmp_path / "dist").glob("*.whl"))
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    call(
        *uv,
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        target,
        requirement,
    )

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target)}}
    zoo = call(
        sys.executable,
        "-c",
        "from bayes_transfer.runtime.files import MODELS; print(MODELS)",
        **options,
    )
    assert Path(zoo.strip()).is_relative_to(target)
    call(
        target / "bin" / "bayes-transfer",
        "classify",
        photos / "labelled",
        photos / "new",
        "--report",
        "r.html",
        **options,
    )
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert (table["prediction"] == table["image"].str.partition("/")[0]).mean() > 0.55
