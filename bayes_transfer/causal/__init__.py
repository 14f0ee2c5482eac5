"""Cause or effect: two variables, images or words (thesis, chapters 2 and 5)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
