"""Which raster covariates does a fitted model rely on?

`extract` cuts patches from rasters, `Model` describes what you fitted on them, and `importance`
measures it. `summary`, `plot` and `plot_map` show the result, and `map_attribution` maps it.
"""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that `patchimp --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
