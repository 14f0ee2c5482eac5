"""Folders, files and arrays in; named, upright RGB pictures out."""
