"""A PyMC model as compiled JAX functions, which are kept on disk."""
