"""Which raster covariates does a fitted model rely on?

The public names are listed in ``__init__.pyi`` and imported on first use, so that
``import patchimp`` and ``patchimp --help`` are quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
