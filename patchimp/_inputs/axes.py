"""Which dimension of an array holds its features.

Inside the package it is always the second. `features_second` makes it so, and notes the order in
which the user stored the dimensions, because the model's arguments get that order back.
"""

from collections.abc import Hashable

import xarray as xr

from patchimp._core.columns import axis_of
from patchimp._core.errors import PatchimpError, unknown

_STORED_DIMS = "patchimp_stored_dims"


def stored_dims(variable: xr.Variable) -> tuple[Hashable, ...]:
    """Return an array's dimensions as the user stored them, before `features_second`."""
    return variable.attrs.get(_STORED_DIMS, variable.dims)


def stored_axis(variable: xr.Variable) -> int | None:
    """Return the axis of the features in the user's array; None for a raster that has none."""
    user_dims = stored_dims(variable)
    feature_dim = variable.dims[1]
    return user_dims.index(feature_dim) if feature_dim in user_dims else None


def features_second(store: xr.Dataset, array_name: str, feature_dim: Hashable | None) -> xr.Dataset:
    """Return the store with ``feature_dim`` as the second dimension of one of its arrays.

    Without ``feature_dim``, the names of the array's dimensions suggest it. A plain raster,
    (point, row, col), is one feature, and gains a dimension of length 1.
    """
    variable = store.variables[array_name]
    user_dims = stored_dims(variable)
    if feature_dim is not None and feature_dim not in user_dims[1:]:
        raise unknown(f"dimension of {array_name!r}:", feature_dim, user_dims[1:])
    feature_dim = feature_dim or _suggested_feature_dim(user_dims) or f"{array_name}_channel"

    is_arranged_already = _STORED_DIMS in variable.attrs
    if is_arranged_already:
        if variable.dims[1] == feature_dim:
            return store
        raise PatchimpError(
            f"The models take the features of {array_name!r} along both {variable.dims[1]!r} and "
            f"{feature_dim!r}. Give them the same `feature_dims`, or run them apart."
        )

    if feature_dim not in user_dims:
        variable = variable.set_dims((feature_dim, *user_dims))
        store = store.assign_coords({feature_dim: [array_name]})
    variable = variable.transpose("point", feature_dim, ...).copy(deep=False)
    variable.attrs = {_STORED_DIMS: user_dims}
    return store.assign({array_name: variable})


def _suggested_feature_dim(dims: tuple[Hashable, ...]) -> Hashable | None:
    """Return the second dimension, unless its name says time or place. A plain raster has none.

    >>> _suggested_feature_dim(("point", "year", "variable"))
    'variable'
    >>> _suggested_feature_dim(("point", "row", "col")) is None
    True
    """
    dims_after_point = dims[1:]
    meanings = [axis_of(dim) for dim in dims_after_point]
    if meanings in (["row", "col"], ["col", "row"]):
        return None
    if meanings[0] in ("time", "row", "col") and meanings.count("channel") == 1:
        return dims_after_point[meanings.index("channel")]
    return dims_after_point[0]
