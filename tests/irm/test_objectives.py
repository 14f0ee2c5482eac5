"""The penalties, against automatic differentiation and against their definitions."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_transfer import irm
from tests.irm.references import RISKS, batch, double_backward

every_loss = pytest.mark.parametrize("loss", RISKS)


@every_loss
@settings(max_examples=15, derandomize=True, deadline=None)
@given(rows=st.integers(3, 40), seed=st.integers(0, 999), scale=st.floats(0.01, 30))
def test_the_closed_form_has_the_value_and_gradient_of_a_double_backward(loss, rows, seed, scale):
    raw, y = batch(loss, rows, seed)
    environment = 7 * (torch.arange(rows) % 3)
    ours = irm.penalty(scale * raw, y, environment, loss=loss, unbiased=False)
    parts = [(scale * raw[environment == e], y[environment == e]) for e in (0, 7, 14)]
    theirs = sum(double_backward(*part, loss=loss) for part in parts) / 3
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, raw), torch.autograd.grad(theirs, raw))
    alone = irm.penalty(*parts[0], loss=loss, unbiased=False)
    torch.testing.assert_close(alone, double_backward(*parts[0], loss=loss))


@every_loss
def test_the_mean_over_all_minibatches_is_the_penalty_of_their_source(loss):
    outputs, y = batch(loss, 4, 0)
    draws = [list(rows) for rows in np.ndindex(4, 4, 4)]

    def mean(unbiased):
        values = [irm.penalty(outputs[r], y[r], loss=loss, unbiased=unbiased) for r in draws]
        return sum(values) / len(values)

    whole = double_backward(outputs, y, loss=loss)
    torch.testing.assert_close(mean(True), whole)
    assert mean(False) > 1.01 * whole


def test_vrex_is_unbiased_too():
    outputs, y = batch("squared", 6, 0)
    environment, options = torch.arange(6) // 3, {"loss": "squared", "method": "vrex"}
    draws = [[a, b, 3 + c, 3 + d] for a, b, c, d in np.ndindex(3, 3, 3, 3)]
    values = [irm.objective(outputs[r], y[r], environment[r], **options) for r in draws]
    whole = irm.objective(outputs, y, environment, unbiased=False, **options)
    torch.testing.assert_close(sum(values) / len(values), whole)


@every_loss
def test_each_objective_is_what_it_says(loss):
    outputs, y = batch(loss, 30, 1)
    environment = torch.arange(30) // 12
    risks = torch.stack(
        [RISKS[loss](outputs[environment == e], y[environment == e]) for e in range(3)]
    )
    variance = sum((a - b) ** 2 for a, b in combinations(risks, 2)) / 9
    penalty = irm.penalty(outputs, y, environment, loss=loss, unbiased=False)
    expected = {
        ("erm", 5): risks.mean(),
        ("irm", 5): (risks.mean() + 5 * penalty) / 6,
        ("vrex", 5): (risks.mean() + 5 * variance) / 6,
        ("group_dro", 5): (5 * risks).exp().mean().log() / 5,
        ("group_dro", 0): risks.mean(),
        ("group_dro", 1e9): risks.max(),
    }
    for (method, strength), value in expected.items():
        options = {"loss": loss, "method": method, "strength": strength, "unbiased": False}
        torch.testing.assert_close(irm.objective(outputs, y, environment, **options), value)


def test_a_column_of_outputs_is_not_broadcast_against_its_targets():
    outputs, y = batch("binary", 10, 0)
    same = irm.penalty(outputs, y[:, 0].bool(), loss="binary")
    torch.testing.assert_close(same, irm.penalty(outputs, y, loss="binary"))
    assert irm.penalty((300 * outputs).half(), y, loss="squared").isfinite()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"environment": [1] * 6}, "single environment"),
        ({"environment": [0, 1]}, "each of the 6 rows"),
        ({"environment": list("ababab")}, "pd.factorize"),
        ({"loss": "multiclass"}, "needs logits"),
        ({"loss": "hinge"}, "'squared', 'binary', 'multiclass'"),
        ({"targets": torch.zeros(6, 2)}, "of one shape"),
        ({"targets": np.zeros(6)}, "Torch tensors"),
        ({"strength": -1}, "at least 0"),
    ],
)
def test_bad_batches_are_refused(change, message):
    given = {"outputs": torch.ones(6), "targets": torch.ones(6), "environment": [0, 1] * 3}
    with pytest.raises((ValueError, TypeError), match=message):
        irm.objective(**{**given, "loss": "squared", **change})


def test_the_unbiased_penalty_needs_a_pair():
    with pytest.raises(ValueError, match="two rows of one environment"):
        irm.penalty(torch.ones(2), torch.ones(2), [0, 1], loss="squared")
