"""Any PyMC model to a DataTree: NUTS through JAX, Laplace or MAP, and the convergence check."""
