"""A prior for the next study, learnt from the fits or the estimates of earlier ones."""
