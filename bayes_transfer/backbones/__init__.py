"""Pretrained networks that turn images into features, the cache of those, and the zoo's cards."""
