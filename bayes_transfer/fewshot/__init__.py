"""Few-shot classification on the features of a pretrained network (thesis chapter 4)."""
