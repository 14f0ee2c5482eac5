"""The commands that take images."""
