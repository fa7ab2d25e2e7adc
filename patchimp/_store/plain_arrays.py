"""Turn any column name and dtype into plain arrays that zarr holds, and back.

A variable that needed changing says how in its attribute ``patchimp``, a JSON object. Reading it
runs no code.
"""

import json
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series
from patchimp._core.names import SafeNames
from patchimp._store.layout import as_variable, column_values

RECIPE = "patchimp"
Recipe = dict[str, Any]
ExtraArrays = dict[str, np.ndarray]  # categories and masks of missing values, by their role


def encode(store: xr.Dataset) -> xr.Dataset:
    """The store with names that are safe as file names, and NumPy dtypes only."""
    names = SafeNames(set(store.dims) - set(store.variables))
    keys = {  # Dimensions choose first. Spaces would split xarray's list of coordinates.
        name: names.new(str(name).replace(" ", "_"))
        for name in sorted(store.variables, key=lambda name: name not in store.dims)
    }
    variables: dict[Hashable, xr.Variable] = {}
    coordinates = []
    for position, (name, variable) in enumerate(store.variables.items()):
        key = keys[name]
        recipe: Recipe = {"name": str(name), "position": position}
        values, extras = variable.data, ExtraArrays()
        if variable.ndim == 1:
            values = _split(as_series(variable), "", recipe, extras)
        for role, array in extras.items():
            recipe[role] = names.new(f"{key}_{role}")
            dims = (recipe[role] + "_index",) if "categories" in role else variable.dims
            variables[recipe[role]] = xr.Variable(dims, array)
        attrs = {**variable.attrs, RECIPE: json.dumps(recipe)}
        variables[key] = xr.Variable(variable.dims, values, attrs)
        if name in store.coords:
            coordinates.append(key)
    return xr.Dataset(variables, attrs=store.attrs).set_coords(coordinates)


def decode(stored: xr.Dataset) -> xr.Dataset:
    """The store that was encoded. Arrays of two or more dimensions are left unread."""
    recipes = {
        key: json.loads(variable.attrs.get(RECIPE, "{}"))
        for key, variable in stored.variables.items()
    }
    extras = {key for recipe in recipes.values() for key in _extra_keys(recipe)}
    data: dict[Hashable, xr.Variable] = {}
    coords: dict[Hashable, xr.Variable] = {}
    for key in sorted(recipes, key=lambda key: recipes[key].get("position", len(recipes))):
        if key not in extras:
            group = coords if key in stored.coords else data
            group[recipes[key].get("name", key)] = _restored(stored, key, recipes[key])
    return xr.Dataset(data, coords, stored.attrs)


def _restored(stored: xr.Dataset, key: Hashable, recipe: Recipe) -> xr.Variable:
    variable = stored.variables[key]
    attrs = {name: value for name, value in variable.attrs.items() if name != RECIPE}
    if variable.ndim == 1:
        return as_variable(_join(variable.values, "", recipe, stored), attrs, variable.dims[0])
    return xr.Variable(variable.dims, variable.data if variable.ndim else variable.values, attrs)


def _extra_keys(recipe: Recipe) -> list[str]:
    return [key for role, key in recipe.items() if role.endswith(("categories", "missing"))]


def _split(values: pd.Series, prefix: str, recipe: Recipe, extras: ExtraArrays) -> np.ndarray:
    """A column's plain values. What else it takes to rebuild it goes in the recipe or extras."""
    dtype: Any = values.dtype
    if dtype.kind in "mM":  # xarray chooses its own unit on reading.
        recipe[prefix + "unit"] = getattr(values.array, "unit", "ns")
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return values.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        recipe["ordered"] = bool(dtype.ordered)
        extras["categories"] = _split(pd.Series(dtype.categories), "categories_", recipe, extras)
        return values.cat.codes.to_numpy()
    if isinstance(dtype, pd.DatetimeTZDtype):
        import pyarrow

        # Arrow gives every library's zones a name that pandas reads again, and `str` does not.
        recipe[prefix + "timezone"] = pyarrow.array(values[:0]).type.tz
        return values.dt.tz_convert(None).to_numpy()
    missing = values.isna().to_numpy()
    if missing.any():
        extras[prefix + "missing"] = missing
    if dtype.kind in "biuf":
        recipe[prefix + "dtype"] = str(dtype)
        return values.to_numpy(getattr(dtype, "numpy_dtype", float), na_value=dtype.type(0))
    cells = values.to_numpy(object)
    if pd.api.types.infer_dtype(cells) == "string":
        return np.where(missing, "", cells)
    recipe[prefix + "json"] = str(dtype)
    texts = np.array([json.dumps(cell, default=_as_json) for cell in cells], object)
    return np.where(missing, "null", texts)


def _join(values: np.ndarray, prefix: str, recipe: Recipe, stored: xr.Dataset) -> Any:
    if not prefix and "categories" in recipe:
        labels = _join(stored[recipe["categories"]].values, "categories_", recipe, stored)
        return pd.Categorical.from_codes(values, pd.Index(labels), recipe["ordered"])
    if prefix + "unit" in recipe and values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[{recipe[prefix + 'unit']}]")
    if prefix + "timezone" in recipe:
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(recipe[prefix + "timezone"]).array
    column: Any = values.astype(object) if values.dtype.kind in "TU" else values
    if prefix + "dtype" in recipe:
        column = pd.array(values, dtype=recipe[prefix + "dtype"])
    if prefix + "json" in recipe:
        cells = [json.loads(cell, object_hook=_from_json) for cell in values]
        column = column_values(pd.Series(cells, dtype=_dtype_named(recipe[prefix + "json"])))
    elif prefix + "missing" in recipe:
        column[stored[recipe[prefix + "missing"]].values] = np.nan
    return column


def _dtype_named(name: str) -> Any:
    """Pandas cannot read the names of Arrow's lists and decimals, whose cells stay objects."""
    try:
        return pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):
        return object


def _as_json(cell: Any) -> Any:
    if isinstance(cell, pd.Interval):
        return {"__interval__": [cell.left, cell.right, cell.closed]}
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else str(cell)


def _from_json(cell: dict[str, Any]) -> Any:
    if "__interval__" not in cell:
        return cell
    left, right, closed = cell["__interval__"]
    return pd.Interval(_interval_end(left), _interval_end(right), closed)


def _interval_end(saved: Any) -> Any:
    if not isinstance(saved, str):
        return saved
    if "days" in saved:
        return pd.Timedelta(saved)
    date = pd.Timestamp(saved)
    return date.tz_convert("UTC") if date.tz else date  # as summer time may part the two ends
