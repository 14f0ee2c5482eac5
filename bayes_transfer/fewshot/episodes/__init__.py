"""N-way k-shot episodes: methods and baselines, run in batches and scored."""
