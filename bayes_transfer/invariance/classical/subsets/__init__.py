"""Fit, test and score many subsets of the predictors, for the searches and for ICP."""
