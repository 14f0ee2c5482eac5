"""Few-shot classification on the features of a pretrained network (thesis, chapter 4).

Its names are imported on first use. The main estimator is `bayes_transfer.FewShotClassifier`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
