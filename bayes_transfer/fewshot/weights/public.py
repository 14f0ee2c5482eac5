"""The names from below `fewshot` that it makes public. Its stub can only import from within it."""

from bayes_transfer.backbones.features import softmax_weights as softmax_weights
from bayes_transfer.priors.comparison import compare_priors as compare_priors
from bayes_transfer.priors.comparison import loo_priors as loo_priors
from bayes_transfer.priors.custom import CustomPrior as CustomPrior
from bayes_transfer.priors.gaussian import GaussianPrior as GaussianPrior
from bayes_transfer.priors.laplace import LaplacePrior as LaplacePrior
from bayes_transfer.priors.mixture import MixturePrior as MixturePrior
