"""The mixture-of-Gaussians prior, from known superclasses or from EM."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayes_transfer.data import validation
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.priors import base, conjugate, gaussian
from bayes_transfer.priors.conjugate import Conjugate
from bayes_transfer.priors.densities import Elliptical
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.types import Seed

# The hyperprior's degrees of freedom are chosen from this grid, by cross-validation.
_DEGREES = (3, 10, 30, 100, 300, 1000, 3000)
_FOLDS = 3
_MAX_ITERATIONS = 300


@with_constructor
class MixturePrior(base.WeightPrior):
    """Every class's weights come from one of several Gaussians: equation (4.13).

    Parameters
    ----------
    components
        The number of Gaussians for EM to find, or ``"superclasses"`` for one per group that is
        passed to `fit`.
    covariance
        ``"isotropic"``, ``"diagonal"`` or ``"full"``.
    estimate
        ``"map"`` draws each Gaussian towards the mean of all weights, by one class's worth, and
        towards the average isotropic covariance, by as much as cross-validation asks for.
        ``"mle"`` is plain maximum likelihood; EM then drops a Gaussian left with one class.
    random_state
        Seeds the k-means clustering that EM starts from.
    """

    components: int | str = 3
    covariance: str = "isotropic"
    estimate: str = "map"
    random_state: Seed = 0

    def responsibilities(self, weights: ArrayLike) -> np.ndarray:
        """The probability of each Gaussian, in place of the last axis of ``weights``.

        Of a classifier's ``weights_``, these show which modes the sampler visited, and how often.
        """
        weights, density = np.asarray(weights), self._state.density
        rows = validation.read_features(weights.reshape(-1, weights.shape[-1])).values
        self._check_width(rows.shape[1], "The weights have")
        assert isinstance(density, Elliptical)
        return special.softmax(density.log_joint(rows), axis=1).reshape(*weights.shape[:-1], -1)

    def _learn(self, weights: np.ndarray, superclasses: np.ndarray | None) -> base.Learnt:
        covariance = validation.one_of("covariance", self.covariance, conjugate.COVARIANCES)
        estimate = validation.one_of("estimate", self.estimate, ("map", "mle"))
        names, groups = np.unique(self._groups(weights, superclasses), return_inverse=True)
        base.check_size(len(names), weights.shape[1], covariance)
        shares, known = np.eye(len(names))[groups], self.components == "superclasses"
        hyperprior = None if estimate == "mle" else _cross_validate(weights, shares, covariance)
        if estimate == "mle" and known and (lone := names[shares.sum(axis=0) < 2]).size:
            raise ValueError(
                f"The superclasses {lone[:10].tolist()} have one base class each, which gives no "
                "variance by maximum likelihood. Use estimate='map'."
            )

        iterations = 0 if known else _MAX_ITERATIONS
        density = expectation_maximisation(weights, shares, hyperprior, covariance, iterations)
        parameters = gaussian.describe(density.means, density.factors, covariance)
        parameters["proportion"] = ("gaussian", np.exp(density.log_proportions))
        labels = names.astype(str) if known else np.arange(len(density.means))
        return base.Learnt(density, parameters.assign_coords(gaussian=labels), hyperprior)

    def _groups(self, weights: np.ndarray, superclasses: np.ndarray | None) -> np.ndarray:
        from sklearn.cluster import KMeans

        if isinstance(self.components, str):
            validation.one_of("components", self.components, ["superclasses"])
            if superclasses is None:
                raise ValueError(
                    "components='superclasses' needs to know them. Call fit(weights, "
                    "superclasses), with one name per base class."
                )
            return superclasses
        components = validation.positive_integer("components", self.components)
        if 2 * components > (distinct := len(np.unique(weights, axis=0))):
            raise ValueError(
                f"{components} components need at least {2 * components} distinct base classes; "
                f"got {distinct}. Use fewer components."
            )
        seed = int(validation.random_generator(self.random_state).integers(2**31))
        return KMeans(components, n_init=5, random_state=seed).fit_predict(weights)

    def _observe(self, learnt: base.Learnt) -> None:
        density = learnt.density
        assert isinstance(density, Elliptical)
        rows = [
            conjugate.gaussian(learnt.hyperprior, self.covariance, mean, factor, f"_{k}")
            for k, (mean, factor) in enumerate(zip(density.means, density.factors, strict=True))
        ]
        joint = pt.stack([pm.logp(row, learnt.weights) for row in rows])
        joint = joint if joint.ndim == 2 else joint.sum(axis=-1)
        if len(rows) > 1:
            shares = learnt.parameters["proportion"].to_numpy()
            joint += pt.log(pm.Dirichlet("proportion", np.ones(len(rows)), initval=shares))[:, None]
        if self.components == "superclasses" and learnt.superclasses is not None:
            groups = np.unique(learnt.superclasses, return_inverse=True)[1]
            pm.Potential("weights", joint[groups, np.arange(len(groups))], dims="base_class")
        else:
            pm.Potential("weights", pt.logsumexp(joint, axis=0), dims="base_class")


def expectation_maximisation(
    weights: np.ndarray,
    shares: np.ndarray,
    hyperprior: Conjugate | None,
    covariance: str,
    iterations: int,
) -> Elliptical:
    """The mixture that EM reaches from each row's first ``shares`` (row, Gaussian)."""
    density = _maximise(weights, shares, hyperprior, covariance)
    for _ in range(iterations):
        before, shares = shares, special.softmax(density.log_joint(weights), axis=1)
        density = _maximise(weights, shares, hyperprior, covariance)
        if before.shape == shares.shape and np.abs(shares - before).max() < 1e-5:
            break
    return density


def _maximise(
    weights: np.ndarray, shares: np.ndarray, hyperprior: Conjugate | None, covariance: str
) -> Elliptical:
    """The M step, given each base class's ``shares`` (class, Gaussian)."""
    shares = shares[:, shares.sum(axis=0) > (1.5 if hyperprior is None else 1e-6)]
    means, factors = [], []
    for share in shares.T:
        if hyperprior is None:
            whose = "the weights of one component"
            mean, variance = gaussian.maximum_likelihood(weights, share, covariance, whose)
            if not variance.any():
                raise ValueError(
                    "A component holds only copies of one row of weights, so it has no variance. "
                    "Remove the copies, or use estimate='map'."
                )
        else:
            mean, scatter = hyperprior.update(weights[share > 0], share[share > 0], covariance)
            variance = scatter / hyperprior.mode_divisor(share.sum(), len(mean), covariance)
        means.append(mean)
        factors.append(conjugate.factor_of(variance))
    return Elliptical(np.log(shares.sum(axis=0) / shares.sum()), np.array(means), np.array(factors))


def _cross_validate(weights: np.ndarray, shares: np.ndarray, covariance: str) -> Conjugate:
    """The hyperprior under which held-out base weights are most probable, given the groups."""
    (count, width), gaussians = weights.shape, shares.shape[1]
    residuals = weights - shares @ (shares.T @ weights / shares.sum(axis=0)[:, None])
    # The overall variance counts as one more class, in case no group has two.
    variance = (np.square(residuals).sum() + weights.var(axis=0).sum()) / width
    variance /= count - gaussians + 1
    fold = np.argsort(np.lexsort((np.abs(weights).sum(axis=1), shares.argmax(axis=1)))) % _FOLDS

    def hyperprior(degrees: float) -> Conjugate:
        """The hyperprior of this strength whose mode lies at the pooled variance."""
        degrees *= width if covariance == "isotropic" else 1
        shape = Conjugate(weights.mean(axis=0), 1.0, float(degrees), 1.0)
        return replace(shape, scatter=variance * shape.mode_divisor(0, width, covariance))

    def held_out(candidate: Conjugate) -> float:
        return sum(
            _maximise(weights[fold != k], shares[fold != k], candidate, covariance)
            .log_density(weights[fold == k])
            .sum()
            for k in range(_FOLDS)
        )

    return max(map(hyperprior, _DEGREES), key=held_out)
