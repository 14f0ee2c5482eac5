"""Which predictors hold in every environment."""
