"""Which dimension of an array holds its features.

Inside the package it is always the second. `features_second` makes it so, and the model's
arguments get the stored order back.
"""

from collections.abc import Hashable

import xarray as xr

from patchimp._core.columns import axis_of
from patchimp._core.errors import PatchimpError, unknown

_STORED_DIMS = "patchimp_stored_dims"


def stored_dims(variable: xr.Variable) -> tuple[Hashable, ...]:
    return variable.attrs.get(_STORED_DIMS, variable.dims)


def stored_axis(variable: xr.Variable) -> int | None:
    """Where the user's array has its features; None for a raster that is one feature."""
    dims = stored_dims(variable)
    return dims.index(variable.dims[1]) if variable.dims[1] in dims else None


def features_second(store: xr.Dataset, array: str, dimension: Hashable | None) -> xr.Dataset:
    """The store with this dimension of an array second; by default the one that names suggest."""
    variable = store.variables[array]
    dims = stored_dims(variable)
    if dimension is not None and dimension not in dims[1:]:
        raise unknown(f"dimension of {array!r}:", dimension, dims[1:])
    dimension = dimension or _suggested(dims) or f"{array}_channel"
    if _STORED_DIMS in variable.attrs:
        if variable.dims[1] == dimension:
            return store
        raise PatchimpError(
            f"The models take the features of {array!r} along both {variable.dims[1]!r} and "
            f"{dimension!r}. Give them the same `feature_dims`, or run them apart."
        )
    if dimension not in dims:
        variable = variable.set_dims((dimension, *dims))
        store = store.assign_coords({dimension: [array]})
    variable = variable.transpose("point", dimension, ...).copy(deep=False)
    variable.attrs = {_STORED_DIMS: dims}
    return store.assign({array: variable})


def _suggested(dims: tuple[Hashable, ...]) -> Hashable | None:
    """The second dimension, unless its name says time or place. A raster may have none.

    >>> _suggested(("point", "year", "variable")), _suggested(("point", "row", "col"))
    ('variable', None)
    """
    axes = [axis_of(dimension) for dimension in dims[1:]]
    if axes in (["row", "col"], ["col", "row"]):
        return None
    is_elsewhere = axes[0] in ("time", "row", "col") and axes.count("channel") == 1
    return dims[1 + axes.index("channel")] if is_elsewhere else dims[1]
