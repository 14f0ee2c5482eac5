"""The tasks with a known shortcut, the command that reproduces the slides' table, and the guide."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from typer.testing import CliRunner

from bayes_transfer import irm
from bayes_transfer.cli import app
from tests.conftest import IMAGES

GUIDE = Path(__file__).parents[2] / "docs" / "shortcuts.md"


def test_colored_mnist_has_the_slides_rates():
    digits = np.arange(30_000) % 10
    images = np.broadcast_to((digits + 1).astype(np.uint8)[:, None, None], (30_000, 28, 28))
    task = irm.colored_mnist(images, digits, random_state=0)
    assert task.X.shape == (25_000, 14, 14, 3) and task.X_test_oracle.shape == (5000, 14, 14)
    assert (task.X.sum(axis=-1) == task.X_oracle).all()
    assert np.mean((task.X_oracle[:, 0, 0] > 5) == task.y) == pytest.approx(0.75, abs=0.01)
    parts = [(task.X[task.environment == e], task.y[task.environment == e]) for e in (0, 1)]
    flips = [np.mean(X[:, 0, 0].argmax(1) != y) for X, y in (*parts, (task.X_test, task.y_test))]
    np.testing.assert_allclose(flips, [0.1, 0.2, 0.9], atol=0.012)
    with pytest.raises(ValueError, match="reshape"):
        irm.colored_mnist(images.reshape(-1, 784), digits)


def test_the_unit_tests_have_the_errors_that_their_definitions_imply():
    first, second, third = (irm.linear_unit_test(i, random_state=0) for i in (1, 2, 3))
    residuals = first.y - LinearRegression().fit(first.X[:, :5], first.y).predict(first.X[:, :5])
    errors = np.square(residuals).reshape(3, -1).mean(axis=1)
    np.testing.assert_allclose(errors, 5 * np.array([0.1, 1.5, 2]) ** 2, rtol=0.05)
    background = (second.X[:, 5:].sum(axis=1) > 0) == second.y
    np.testing.assert_allclose(background.reshape(3, -1).mean(1), [0.95, 0.97, 0.99], atol=0.006)
    np.testing.assert_allclose(second.y.reshape(3, -1).mean(1), [0.3, 0.5, 0.7], atol=0.015)
    wrong = (third.X_test[:, :5].sum(axis=1) < 0) != third.y_test
    assert wrong.mean() == pytest.approx(0.0127, abs=0.002)  # The normal's tail beyond sqrt(5).
    assert np.abs(np.corrcoef(third.X_test[:, 5:].T, third.y_test)[-1, :-1]).max() < 0.02
    scrambled = irm.linear_unit_test(3, scrambled=True, random_state=0).X
    np.testing.assert_allclose(scrambled[:9] @ scrambled[:9].T, third.X[:9] @ third.X[:9].T)


@pytest.mark.skipif(not (IMAGES / "mnist-train.npz").exists(), reason="needs ../shared/data/images")
def test_the_command_reproduces_the_table():
    result = CliRunner().invoke(
        app, ["colored-mnist", str(IMAGES / "mnist-train.npz"), "--seeds", "1"]
    )
    rows = re.findall(r"^(.*?) +([\d.]+) +([\d.]+)$", result.stdout, re.M)
    erm, default, by_loss, seen, oracle = (np.array(row[1:], float) for row in rows)
    assert "default" in rows[1][0] and "TEST" in rows[3][0]
    assert erm[0] > 83 and max(erm[1], by_loss[1]) < 16
    assert min(default[1], seen[1]) > 63 and oracle.min() > 70


def test_the_command_names_a_file_that_it_cannot_use(tmp_path):
    (tmp_path / "text.npz").write_text("no arrays")
    np.savez(tmp_path / "other.npz", x=[1])
    for name in ("text.npz", "other.npz", "absent.npz"):
        result = CliRunner().invoke(app, ["colored-mnist", str(tmp_path / name)])
        assert result.exit_code == 1 and name in result.output


def test_the_guide_runs_and_names_all_that_is_public(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text, names = GUIDE.read_text("utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, names)
    assert names["clf"].shortcuts_.sizes["shortcut"] == 1
    np.testing.assert_allclose(names["invariant"].coef_, [1, 0], atol=0.03)
    assert all(name in text for name in irm.__all__)
