"""The base of every estimator that can be saved, and what the Bayesian ones add to it."""
