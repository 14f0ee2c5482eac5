from . import causal as causal
from . import fewshot as fewshot
from . import invariance as invariance
from . import irm as irm
from . import mechanisms as mechanisms
from . import multitask as multitask
from .adaptation.estimators import AdaptedClassifier as AdaptedClassifier
from .adaptation.estimators import AdaptedRegressor as AdaptedRegressor
from .backbones.features import extract_features as extract_features
from .data.columns import ExtrapolationWarning as ExtrapolationWarning
from .data.columns import SuspectDataWarning as SuspectDataWarning
from .diagnostics.calibration import validation_model as validation_model
from .fewshot.classifier import FewShotClassifier as FewShotClassifier
from .inference.changes import replace_distribution as replace_distribution
from .inference.convergence import ConvergenceWarning as ConvergenceWarning
from .inference.sampling import sample as sample
from .invariance.estimators import InvariantClassifier as InvariantClassifier
from .invariance.estimators import InvariantRegressor as InvariantRegressor
from .labels.estimator import PredictedLabels as PredictedLabels
from .multitask.estimators import MultiTaskClassifier as MultiTaskClassifier
from .multitask.estimators import MultiTaskRegressor as MultiTaskRegressor
from .priors.studies.prior import LearntPrior as LearntPrior
from .priors.studies.prior import learn_prior as learn_prior
from .storage.loading import load as load

__version__: str
