"""Evidence for a causal direction in a scatter plot: noise models and trained classifiers."""
