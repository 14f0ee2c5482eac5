"""Training a base network: the first phase of the thesis's method."""
