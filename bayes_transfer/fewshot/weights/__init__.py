"""Priors over a class's softmax weights, learnt from those of the base classes (thesis 4.3.2)."""
