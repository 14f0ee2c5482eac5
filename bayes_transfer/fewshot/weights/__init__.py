"""Classification under one of the priors in `bayes_transfer.priors` for each class's weights."""
