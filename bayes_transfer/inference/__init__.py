"""From any continuous PyMC model to a DataTree: the methods, and the convergence check."""
