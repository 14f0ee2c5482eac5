"""Multi-task learning as the thesis has it (section 3.3), and its baselines."""

from bayes_transfer.multitask.classical.baselines import (
    FeatureLearningRegressor,
    PooledRegressor,
    TargetOnlyRegressor,
)
from bayes_transfer.multitask.classical.em import EMRegressor
from bayes_transfer.multitask.classical.plug_in import ConstrainedRegressor, PlugInRegressor

__all__ = [
    "ConstrainedRegressor",
    "EMRegressor",
    "FeatureLearningRegressor",
    "PlugInRegressor",
    "PooledRegressor",
    "TargetOnlyRegressor",
]
