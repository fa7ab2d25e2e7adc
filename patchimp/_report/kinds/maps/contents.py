"""Read what a map holds, however it was narrowed or masked, and whichever release wrote it."""

import json

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._folders.version import check_format
from patchimp._report.contents import names
from patchimp._report.dominant import dominant_feature

_OUTPUT_DIMENSIONS = ("target", "label")


def holds_maps(value: object) -> bool:
    """Tell whether something is, or was cut from, a Dataset of `map_attribution`."""
    if not isinstance(value, xr.Dataset) or "point" in value.coords:
        return False
    return "dominant" in value or ("attribution" in value and {"y", "x"} <= set(value.dims))


def checked_maps(maps: xr.Dataset) -> xr.Dataset:
    """Return a map with the dimensions ``feature``, ``y`` and ``x``, or refuse it."""
    has_variables = {"prediction", "attribution", "feature"} <= set(maps.variables)
    has_axes = {"y", "x"} <= set(maps.dims) & set(maps.coords)
    if not has_variables or not has_axes:
        raise PatchimpError(
            "This map has lost its rows, columns, features or variables. Pass it as "
            "map_attribution returned it, or cut to a box with .sel(x=slice(...), y=slice(...))."
        )
    if not maps["attribution"].size:
        raise PatchimpError(
            "This map is empty. Widen the selection. As `y` runs from north to south, a slice of "
            "it starts with the larger number."
        )
    other_dimensions = set(maps["attribution"].dims) - {"feature", "y", "x", *_OUTPUT_DIMENSIONS}
    if other_dimensions:
        raise PatchimpError(
            f"This map has gained the dimension {listing(other_dimensions)}. Choose one of its "
            "labels with .sel()."
        )
    if "patchimp_format" in maps.attrs:
        check_format(maps.attrs["patchimp_format"], "This map")
    if "feature" not in maps.dims:
        maps = maps.assign(attribution=maps["attribution"].expand_dims("feature"))
    error = maps.variables.get("attribution_error")
    if error is not None and {"y", "x"} & set(error.dims):  # `where` spread it over the cells
        of_features = error.max([axis for axis in "yx" if axis in error.dims]).compute()
        maps = maps.drop_vars("attribution_error").assign_coords(attribution_error=of_features)
    return maps


def output_dimension(maps: xr.Dataset) -> str | None:
    """Name the coordinate of a map's targets or classes, if it has one."""
    return next((name for name in _OUTPUT_DIMENSIONS if name in maps.coords), None)


def by_output(maps: xr.Dataset, target: object = None) -> dict[str, xr.Dataset]:
    """Return the part of a checked map for each target or class, or for the one that is named."""
    dimension = output_dimension(maps)
    if dimension is None:
        outputs = [str(name) for name in json.loads(maps.attrs.get("targets", '["prediction"]'))]
    else:
        outputs = names(maps, dimension)
    if target is not None and str(target) not in outputs:
        raise unknown("class" if dimension == "label" else "target", target, outputs)
    return {
        name: maps.isel({dimension: number}) if dimension in maps.dims else maps
        for number, name in enumerate(outputs)
        if target is None or name == str(target)
    }


def only_output(maps: xr.Dataset, target: object) -> xr.Dataset:
    """Check a map, and narrow it to the one target or class that a figure can show."""
    outputs = by_output(checked_maps(maps), target)
    if len(outputs) > 1:
        noun = "class" if output_dimension(maps) == "label" else "target"
        raise PatchimpError(f"A map shows one {noun}. Pass `target` as one of {listing(outputs)}.")
    [of_output] = outputs.values()
    return of_output


def shows_change(maps: xr.Dataset) -> bool:
    """Tell whether the attributions share out a change between two sets of rasters."""
    return "prediction_before" in maps.variables or "mean_prediction_before" in maps.variables


def dominant_cells(maps: xr.Dataset) -> np.ndarray:
    """Return the (y, x) number of the dominant feature in a loaded map of one output.

    It is found anew, as the numbers in ``dominant`` go stale when features are selected.
    """
    attribution = maps.variables["attribution"].transpose("feature", "y", "x").values
    error = None
    if "attribution_error" in maps.variables:
        error = np.nan_to_num(maps.variables["attribution_error"].values.ravel())
    return dominant_feature(attribution, axis=0, error=error)


def applicable_cells(maps: xr.Dataset) -> np.ndarray:
    """Return (y, x) values of a loaded map: 1 where the model applies, 0 where not, else NaN."""
    applicable = maps.variables["applicable"].astype(np.float32)
    if "dissimilarity" in maps.variables:
        applicable = applicable.where(maps.variables["dissimilarity"].notnull())
    return applicable.transpose("y", "x").values
