"""The PyMC model of the labels, its priors, its reduced form and its predictions."""
