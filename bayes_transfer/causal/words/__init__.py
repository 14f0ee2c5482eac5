"""Cause and effect between words, judged from a corpus."""
