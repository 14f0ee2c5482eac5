"""Gaussian, mixture and Laplace densities of a vector, learnt from earlier ones (thesis 4.3.2)."""
