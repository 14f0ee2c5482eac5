"""The model: families of outcomes, the hierarchy of sites, and the PyMC model that they make."""
