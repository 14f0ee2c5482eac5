"""Competing experts, which undo unknown distortions (thesis 3.4). Imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
