"""Data frames, in memory or on Dask's workers, as screened rows grouped by site."""
