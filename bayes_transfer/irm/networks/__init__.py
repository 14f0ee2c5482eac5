"""Neural networks that are trained with an invariance penalty."""
