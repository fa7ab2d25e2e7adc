"""Tables and arrays to the store, and the store to disk and back.

The names are listed in ``__init__.pyi`` and imported on first use, so that a run on a plain table
does not wait for GDAL.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
