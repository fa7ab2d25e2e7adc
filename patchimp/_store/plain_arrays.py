"""Turn any column name and dtype into plain arrays that zarr holds, and back.

Each saved variable has a recipe, a JSON object in its attribute ``patchimp``, that says how to put
it back. Reading it runs no code. A recipe holds the variable's ``name`` and its ``position`` in the
store, and whichever of these it needs:

- ``unit`` and ``timezone``, of dates and durations;
- ``dtype``, of numbers or booleans that pandas holds with a mask;
- ``json``, the dtype of cells that were saved as JSON text;
- ``missing``, the key of an extra array that marks the missing values;
- ``categories``, the key of an extra array of categories, and ``ordered``. The categories are a
  column too, and the entries of their recipe begin with ``categories_``.
"""

import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series
from patchimp._core.names import SafeNames
from patchimp._store.layout import ColumnArray, as_variable, column_values

RECIPE = "patchimp"
_OF_CATEGORIES = "categories_"

Recipe: TypeAlias = dict[str, Any]
_Entry = TypeVar("_Entry")


class _PlainColumn(NamedTuple):
    """A column as arrays that zarr holds, and what it takes to put it back."""

    array: np.ndarray
    recipe: Recipe
    extra_arrays: dict[str, np.ndarray]  # by their role, such as "categories" or "missing"


def encode(store: xr.Dataset) -> xr.Dataset:
    """Return the store with NumPy's dtypes only, under keys that are safe as names of files.

    Each variable gets a recipe: an attribute that says how to restore its name and dtype. A column
    may need extra arrays, whose role is to hold its categories or mark its missing values.
    """
    safe_names = SafeNames(taken=set(store.dims) - set(store.variables))
    dimensions_first = sorted(store.variables, key=lambda name: name not in store.dims)
    # Spaces would split xarray's list of coordinates.
    key_by_name = {name: safe_names.new(str(name).replace(" ", "_")) for name in dimensions_first}
    encoded: dict[Hashable, xr.Variable] = {}
    for position, (name, variable) in enumerate(store.variables.items()):
        if variable.ndim == 1:
            plain = _to_plain(as_series(variable))
        else:
            plain = _PlainColumn(variable.data, {}, {})
        recipe = {"name": str(name), "position": position, **plain.recipe}
        for role, extra_array in plain.extra_arrays.items():
            extra_key = safe_names.new(f"{key_by_name[name]}_{role}")
            extra_dims = (f"{extra_key}_index",) if "categories" in role else variable.dims
            encoded[extra_key] = xr.Variable(extra_dims, extra_array)
            recipe[role] = extra_key
        attrs = {**variable.attrs, RECIPE: json.dumps(recipe)}
        encoded[key_by_name[name]] = xr.Variable(variable.dims, plain.array, attrs)
    coordinate_keys = [key_by_name[name] for name in store.variables if name in store.coords]
    return xr.Dataset(encoded, attrs=store.attrs).set_coords(coordinate_keys)


def decode(saved: xr.Dataset) -> xr.Dataset:
    """Return the store that `encode` was given. Arrays of two or more dimensions stay unread.

    Each saved variable's recipe says how to restore it, and names its extra arrays, if any.
    """
    recipe_by_key = {
        key: json.loads(variable.attrs.get(RECIPE, "{}"))
        for key, variable in saved.variables.items()
    }
    extra_keys = set()
    for recipe in recipe_by_key.values():
        extra_keys |= _keys_of_extra_arrays(recipe)
    last_position = len(recipe_by_key)  # for variables that another program wrote
    keys_in_order = sorted(
        recipe_by_key, key=lambda key: recipe_by_key[key].get("position", last_position)
    )

    data_variables: dict[Hashable, xr.Variable] = {}
    coordinates: dict[Hashable, xr.Variable] = {}
    for key in keys_in_order:
        if key in extra_keys:
            continue
        name = recipe_by_key[key].get("name", key)
        variable = _restored_variable(saved, key, recipe_by_key[key])
        if key in saved.coords:
            coordinates[name] = variable
        else:
            data_variables[name] = variable
    return xr.Dataset(data_variables, coordinates, saved.attrs)


def _restored_variable(saved: xr.Dataset, key: Hashable, recipe: Recipe) -> xr.Variable:
    """Give one saved variable back its dtype, as its ``recipe`` of saved notes describes it.

    Only scalars and columns are read.
    """
    variable = saved.variables[key]
    attrs = {name: value for name, value in variable.attrs.items() if name != RECIPE}
    if variable.ndim == 0:
        return xr.Variable((), variable.values, attrs)
    if variable.ndim == 1:
        return as_variable(_from_plain(variable.values, recipe, saved), attrs, variable.dims[0])
    return xr.Variable(variable.dims, variable.data, attrs)


def _keys_of_extra_arrays(recipe: Recipe) -> set[str]:
    """Return the keys of the arrays of categories and of missing values that go with a column.

    ``recipe`` is the notes saved with the column, on how to restore it.
    """
    return {key for role, key in recipe.items() if role.endswith(("categories", "missing"))}


def _to_plain(column: pd.Series) -> _PlainColumn:
    """Split a column of any dtype into NumPy arrays, and a recipe: notes on how to restore it."""
    dtype: Any = column.dtype  # pandas' dtypes share few attributes
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical_to_plain(column)
    recipe: Recipe = {}
    if dtype.kind in "mM":  # On reading, xarray would choose a unit of time for itself.
        recipe["unit"] = getattr(column.array, "unit", "ns")
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return _PlainColumn(column.to_numpy(), recipe, {})
    if isinstance(dtype, pd.DatetimeTZDtype):
        import pyarrow

        # Arrow gives every library's zones a name that pandas reads again, and `str` does not.
        recipe["timezone"] = pyarrow.array(column[:0]).type.tz
        return _PlainColumn(column.dt.tz_convert(None).to_numpy(), recipe, {})

    is_missing = column.isna().to_numpy()
    extra_arrays = {"missing": is_missing} if is_missing.any() else {}
    if dtype.kind in "biuf":
        recipe["dtype"] = str(dtype)
        numbers = column.to_numpy(getattr(dtype, "numpy_dtype", float), na_value=dtype.type(0))
        return _PlainColumn(numbers, recipe, extra_arrays)
    cells = column.to_numpy(object)
    if pd.api.types.infer_dtype(cells) == "string":
        return _PlainColumn(np.where(is_missing, "", cells), recipe, extra_arrays)
    recipe["json"] = str(dtype)
    texts = np.array([json.dumps(cell, default=_cell_to_json) for cell in cells], object)
    return _PlainColumn(np.where(is_missing, "null", texts), recipe, extra_arrays)


def _categorical_to_plain(column: pd.Series) -> _PlainColumn:
    """Split a categorical column into NumPy arrays of its codes and of its categories.

    The recipe is the notes on how to restore the column from them.
    """
    categories = _to_plain(pd.Series(column.cat.categories))
    recipe = {"ordered": bool(column.cat.ordered), **_marked_as_of_categories(categories.recipe)}
    extra_arrays = _marked_as_of_categories(categories.extra_arrays)
    extra_arrays["categories"] = categories.array
    return _PlainColumn(column.cat.codes.to_numpy(), recipe, extra_arrays)


def _marked_as_of_categories(entries: Mapping[str, _Entry]) -> dict[str, _Entry]:
    """Prefix the names of entries that describe a column's categories, and not the column."""
    return {_OF_CATEGORIES + name: entry for name, entry in entries.items()}


def _from_plain(array: np.ndarray, recipe: Recipe, saved: xr.Dataset) -> ColumnArray:
    """Rebuild a column from its saved array and its ``recipe``, the notes on its dtype.

    ``saved`` holds any arrays of categories or of missing values that the recipe names.
    """
    if "categories" in recipe:
        return _categorical_from_plain(array, recipe, saved)
    if "unit" in recipe and array.dtype.kind in "mM":
        array = array.astype(f"{array.dtype.kind}8[{recipe['unit']}]")
    if "timezone" in recipe:
        return pd.DatetimeIndex(array, tz="UTC").tz_convert(recipe["timezone"]).array
    if "json" in recipe:
        cells = [json.loads(text, object_hook=_cell_from_json) for text in array]
        return column_values(pd.Series(cells, dtype=_dtype_named(recipe["json"])))
    column: ColumnArray
    if "dtype" in recipe:
        column = pd.array(array, dtype=recipe["dtype"])
    else:
        column = array.astype(object) if array.dtype.kind in "TU" else array
    if "missing" in recipe:
        is_missing = saved[recipe["missing"]].values
        column[is_missing] = np.nan
    return column


def _categorical_from_plain(codes: np.ndarray, recipe: Recipe, saved: xr.Dataset) -> pd.Categorical:
    """Rebuild a categorical column from its codes, and from its categories in ``saved``.

    ``recipe`` is the notes saved with the column, on how to restore it and its categories.
    """
    recipe_of_categories = {
        name.removeprefix(_OF_CATEGORIES): entry
        for name, entry in recipe.items()
        if name.startswith(_OF_CATEGORIES)
    }
    categories = _from_plain(saved[recipe["categories"]].values, recipe_of_categories, saved)
    return pd.Categorical.from_codes(codes, pd.Index(categories), recipe["ordered"])


def _dtype_named(name: str) -> Any:
    """Return the dtype of this name, or ``object`` if pandas cannot read the name.

    That is so for Arrow's lists and decimals.
    """
    try:
        return pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):
        return object


def _cell_to_json(cell: object) -> object:
    """Return what to save in place of a value that JSON has no form for."""
    if isinstance(cell, pd.Interval):
        return {"__interval__": [cell.left, cell.right, cell.closed]}
    if isinstance(cell, np.generic | np.ndarray):
        return cell.tolist()
    return str(cell)


def _cell_from_json(saved_cell: dict[str, Any]) -> object:
    """Turn a JSON object back into the interval that it stands for, if it does."""
    if "__interval__" not in saved_cell:
        return saved_cell
    left, right, closed = saved_cell["__interval__"]
    return pd.Interval(_interval_end(left), _interval_end(right), closed)


def _interval_end(saved_end: float | str) -> Any:
    """Read one end of a saved interval: a number, or a duration or a date that was made text."""
    if not isinstance(saved_end, str):
        return saved_end
    if "days" in saved_end:
        return pd.Timedelta(saved_end)
    date = pd.Timestamp(saved_end)
    # Both ends must be in one zone, but summer time may have given them different offsets.
    return date.tz_convert("UTC") if date.tz else date
