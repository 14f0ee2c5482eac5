"""The fast method: a Gaussian approximation of the likelihood, and its check against the model."""
