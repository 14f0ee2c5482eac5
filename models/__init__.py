"""The zoo: cards, recipes and fitted priors, with the code that rebuilds them."""
