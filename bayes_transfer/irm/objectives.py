"""The IRM penalty, V-REx and group DRO, for any Torch training loop."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from bayes_transfer.data.validation import one_of

LOSSES = ("squared", "binary", "multiclass")
METHODS = ("irm", "vrex", "group_dro", "erm")


def penalty(
    outputs: Tensor,
    targets: Tensor,
    environment: Tensor | ArrayLike | None = None,
    *,
    loss: str,
    unbiased: bool = True,
) -> Tensor:
    """The IRM penalty: how much each environment would gain by rescaling the outputs.

    With a frozen layer that multiplies the outputs by ``theta``, it is the mean over environments
    of ``(d risk / d theta)^2`` at ``theta = 1``. That derivative has a closed form, so no second
    backward pass is needed.

    Parameters
    ----------
    outputs, targets, loss
        ``"squared"``: predictions and values of one shape, with the mean squared error.
        ``"binary"``: logits and zeros or ones of one shape. ``"multiclass"``: logits
        (row, class) and class positions (row,).
    environment
        An integer per row. Leave it out if the batch comes from one environment.
    unbiased
        The square of a minibatch's mean is too large by its variance, which punishes confident
        outputs as such. By default that is subtracted, so the result may be negative, and an
        environment with a single row is passed over. Use False on a full training set.
    """
    outputs, targets = _checked(outputs, targets, loss)
    slopes = scale_slopes(outputs, targets, loss)
    if environment is None and not unbiased:
        return slopes.mean().square()
    counts, means, variances = moments(slopes, _positions(environment, outputs))
    if not unbiased:
        return means.square().mean()
    paired = counts > 1
    if not paired.any():
        raise ValueError(
            "The unbiased penalty needs two rows of one environment. Use larger batches."
        )
    return (means.square() - variances)[paired].mean()


def objective(
    outputs: Tensor,
    targets: Tensor,
    environment: Tensor | ArrayLike | None,
    *,
    loss: str,
    method: str = "irm",
    strength: float = 100.0,
    unbiased: bool = True,
) -> Tensor:
    """What to minimise on a batch of two or more environments. The rest is as in `penalty`.

    ``method`` is one of these, where ``risk`` holds each environment's mean loss:

    - ``"irm"``: ``(mean(risk) + strength * penalty) / (1 + strength)``
    - ``"vrex"``: the same, with the variance of ``risk`` as the penalty (Krueger et al., 2021)
    - ``"group_dro"``: ``log(mean(exp(strength * risk))) / strength``, which grows from the mean
      risk to the worst one (Sagawa et al., 2020)
    - ``"erm"``: ``mean(risk)``, as do all the others at a strength of zero
    """
    one_of("method", method, METHODS)
    if not 0 <= strength < torch.inf:
        raise ValueError(f"strength must be a finite number of at least 0; got {strength!r}.")
    outputs, targets = _checked(outputs, targets, loss)
    positions = _positions(environment, outputs)
    if method != "erm" and not positions.any():
        raise ValueError(
            "The batch comes from a single environment, so there is nothing to compare. "
            "Draw every batch from at least two."
        )
    return batch_objective(outputs, targets, positions, loss, method, strength, unbiased)


def batch_objective(
    outputs: Tensor,
    targets: Tensor,
    positions: Tensor,
    loss: str,
    method: str,
    strength: float,
    unbiased: bool,
) -> Tensor:
    """`objective` without its checks."""
    _, risks, variances = moments(losses(outputs, targets, loss), positions)
    if method == "erm" or strength == 0:
        return risks.mean()
    if method == "group_dro":
        worst = risks.max().detach()
        return worst + (strength * (risks - worst)).expm1().mean().log1p() / strength
    if method == "vrex":
        excess = risks.var(correction=0) - (1 - 1 / len(risks)) * (unbiased * variances).mean()
    else:
        _, slopes, variances = moments(scale_slopes(outputs, targets, loss), positions)
        excess = (slopes.square() - unbiased * variances).mean()
    return (risks.mean() + strength * excess) / (1 + strength)


def losses(outputs: Tensor, targets: Tensor, loss: str) -> Tensor:
    """Each row's loss."""
    if loss == "multiclass":
        return functional.cross_entropy(outputs, targets, reduction="none")
    if loss == "binary":
        return _per_row(
            functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        )
    return _per_row((outputs - targets).square())


def scale_slopes(outputs: Tensor, targets: Tensor, loss: str) -> Tensor:
    """Per row, the derivative of the loss of ``theta * outputs`` at ``theta = 1``."""
    if loss == "multiclass":
        return (outputs.softmax(1) * outputs).sum(1) - outputs.gather(1, targets[:, None])[:, 0]
    if loss == "binary":
        return _per_row(outputs * (outputs.sigmoid() - targets))
    return _per_row(2 * outputs * (outputs - targets))


def moments(values: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per environment: its rows, their mean, and that mean's variance (zero for a single row)."""
    counts = torch.bincount(positions)
    zeros = values.new_zeros(len(counts))
    means = zeros.index_add(0, positions, values) / counts
    squares = zeros.index_add(0, positions, values.square()) / counts
    return counts, means, (squares - means.square()) / (counts - 1).clamp(min=1)


def _per_row(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1) if values.ndim > 1 else values


def _checked(outputs: Tensor, targets: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    one_of("loss", loss, LOSSES)
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        raise TypeError("outputs and targets must be Torch tensors. Use torch.as_tensor.")
    if outputs.dtype not in (torch.float32, torch.float64):
        outputs = outputs.float()  # Sums of squares overflow in half precision.
    if loss == "multiclass":
        fits = outputs.ndim == 2 and outputs.shape[1] > 1 and targets.shape == outputs.shape[:1]
        if fits and len(outputs) and not targets.is_floating_point():
            return outputs, targets.long()
        wanted = "logits (row, class) and integer class positions (row,)"
    else:
        pair = [t[:, 0] if t.shape[1:] == (1,) else t for t in (outputs, targets)]
        if pair[0].shape == pair[1].shape and outputs.ndim and len(outputs):
            return pair[0], pair[1].to(outputs.dtype)
        wanted = "outputs and targets of one shape, with rows first"
    raise ValueError(
        f"loss={loss!r} needs {wanted}; got {tuple(outputs.shape)} and {tuple(targets.shape)} of "
        f"{targets.dtype}."
    )


def _positions(environment: Tensor | ArrayLike | None, outputs: Tensor) -> Tensor:
    if environment is None:
        return outputs.new_zeros(len(outputs), dtype=torch.long)
    try:
        codes = torch.as_tensor(environment, device=outputs.device)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "environment must hold integers. Number the names with pd.factorize."
        ) from error
    if codes.shape != outputs.shape[:1]:
        raise ValueError(
            f"environment must hold one integer for each of the {len(outputs)} rows; got shape "
            f"{tuple(codes.shape)}."
        )
    return codes.unique(return_inverse=True)[1]
