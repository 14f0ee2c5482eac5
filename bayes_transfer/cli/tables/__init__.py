"""The commands that take tables."""
