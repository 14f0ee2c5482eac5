"""Robust and invariant linear regression, solved from each environment's second moments."""
