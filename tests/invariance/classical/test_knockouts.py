import h5py
import numpy as np
import pandas as pd
import pytest

from bayes_transfer.invariance.classical.genes import read_kemmeren, simulate_knockouts


def write(path, panel, transposed=False, **changes):
    wild, values = panel.deleted.isna(), panel.expression.to_numpy()
    contents = {
        "obser/data": values[wild].T if transposed else values[wild],
        "inter/data": values[~wild].T if transposed else values[~wild],
        "ids/genes": np.array(list(panel.expression), dtype="S"),
        "ids/mutants": np.array(list(panel.deleted[~wild]), dtype="S"),
    }
    with h5py.File(path, "w") as file:
        for name, array in (contents | changes).items():
            if array is not None:
                file[name] = array
    return path


@pytest.fixture
def panel():
    return simulate_knockouts(12, 7, 5, random_state=0)


def test_a_deletion_moves_its_descendants_and_nothing_else():
    panel = simulate_knockouts(30, 5000, 30, random_state=0)
    wild = panel.expression[panel.deleted.isna()]
    np.testing.assert_allclose(wild.std(), 1, atol=0.05)
    mutants = panel.expression.set_index(panel.deleted)[5000:]
    related = np.array([[gene in panel.causes[g] for g in mutants] for gene in mutants.index])
    own = mutants.index.to_numpy()[:, None] == mutants.columns.to_numpy()
    values = mutants.to_numpy()
    assert (values[own] == -5).all()
    assert np.mean(values[~related & ~own] ** 2) == pytest.approx(1, abs=0.2)
    assert np.mean(values[related] ** 2) > 4


def test_stress_changes_the_mutants_only():
    calm, stressed = (simulate_knockouts(stressed=share, random_state=0) for share in (0, 1))
    pd.testing.assert_frame_equal(calm.expression[:160], stressed.expression[:160])
    ratio = stressed.expression[160:].std() / calm.expression[160:].std()
    assert 2.5 < ratio.median() <= 3


@pytest.mark.parametrize("transposed", [False, True])
def test_a_file_in_the_kemmeren_layout_is_read(panel, transposed, tmp_path):
    found = read_kemmeren(write(tmp_path / "yeast.hdf5", panel, transposed))
    pd.testing.assert_frame_equal(found.expression, panel.expression)
    pd.testing.assert_series_equal(found.deleted, panel.deleted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids/mutants": None}, "lacks.*ids/mutants"),
        ({"ids/genes": np.array([b"a", b"b"])}, "names 2 genes"),
        ({"ids/genes": np.arange(12)}, "text in"),
    ],
)
def test_a_wrong_layout_is_explained(panel, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_kemmeren(write(tmp_path / "yeast.hdf5", panel, **changes))


def test_absent_and_truncated_files_are_explained(panel, tmp_path):
    with pytest.raises(ValueError, match="no file"):
        read_kemmeren(tmp_path / "yeast.hdf5")
    path = write(tmp_path / "yeast.hdf5", panel)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="whole HDF5 file"):
        read_kemmeren(path)
