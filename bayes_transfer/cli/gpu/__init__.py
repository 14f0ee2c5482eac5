"""``bayes-transfer check-gpu``, with the jobs that it runs and the peers that it times."""
