"""Transfer without rows: an earlier table fit is the prior for one further site."""
