"""The one hierarchical regression, on which `invariance` and `multitask` are built."""
