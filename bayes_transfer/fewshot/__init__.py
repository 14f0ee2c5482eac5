"""Few-shot classification on the features of a pretrained network (thesis, chapter 4).

Its names are imported on first use. The main estimator is `bayes_transfer.FewShotClassifier`.
"""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

if TYPE_CHECKING:
    from bayes_transfer.fewshot.episodes.evaluation import evaluate
    from bayes_transfer.fewshot.episodes.plots import plot_evaluation
    from bayes_transfer.fewshot.features import softmax_weights
    from bayes_transfer.fewshot.online import OnlineClassifier
    from bayes_transfer.fewshot.training.trainer import train_backbone
    from bayes_transfer.fewshot.weights.comparison import compare_priors, loo_priors
    from bayes_transfer.fewshot.weights.custom import CustomPrior
    from bayes_transfer.fewshot.weights.gaussian import GaussianPrior
    from bayes_transfer.fewshot.weights.laplace import LaplacePrior
    from bayes_transfer.fewshot.weights.mixture import MixturePrior
    from bayes_transfer.fewshot.weights.plots import plot_prior_check, plot_weights

__all__ = [
    "CustomPrior",
    "GaussianPrior",
    "LaplacePrior",
    "MixturePrior",
    "OnlineClassifier",
    "compare_priors",
    "evaluate",
    "loo_priors",
    "plot_evaluation",
    "plot_prior_check",
    "plot_weights",
    "softmax_weights",
    "train_backbone",
]

__getattr__, __dir__ = exports(
    __name__,
    {
        "CustomPrior": ".weights.custom",
        "GaussianPrior": ".weights.gaussian",
        "LaplacePrior": ".weights.laplace",
        "MixturePrior": ".weights.mixture",
        "OnlineClassifier": ".online",
        "compare_priors": ".weights.comparison",
        "evaluate": ".episodes.evaluation",
        "loo_priors": ".weights.comparison",
        "plot_evaluation": ".episodes.plots",
        "plot_prior_check": ".weights.plots",
        "plot_weights": ".weights.plots",
        "softmax_weights": ".features",
        "train_backbone": ".training.trainer",
    },
)
