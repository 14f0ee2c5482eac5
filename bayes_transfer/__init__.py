"""Transfer learning with uncertainty you can report.

The public names are imported on first use, so that importing the package loads neither
Torch nor JAX.
"""

from importlib import metadata

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = metadata.version("bayes-transfer")
