"""What is chosen before sampling: the predictors, the family, the curves and the interactions."""
