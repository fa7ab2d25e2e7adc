"""Bring points onto the rasters in space and time, and say why when they miss."""

from functools import reduce

import numpy as np
import pyproj
import xarray as xr

from patchimp._core.columns import column
from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._extraction.layers import Layers
from patchimp._points.coordinate_names import is_longitude
from patchimp._points.points import Points
from patchimp._rasters.dates import NO_DATE, moments_or_years
from patchimp._rasters.grid import crs_name, in_degrees, reproject
from patchimp._rasters.stack import Stack
from patchimp._rasters.steps import NO_STEP, Steps
from patchimp._store.layout import point_store

_CONTINENTAL_WIDTH = 100_000  # in the rasters' units


def in_rasters_crs(
    xy: np.ndarray, crs: str | None, stack: Stack, named_as_degrees: bool
) -> np.ndarray:
    """Return (point, 2) coordinates in the rasters' CRS, unless they cannot be meant for them.

    ``named_as_degrees`` says whether their columns had names such as "longitude".
    """
    located_xy = xy[np.isfinite(xy).all(axis=1)]
    if not len(located_xy):
        raise PatchimpError("No point has both of its coordinates. Check `x` and `y`.")
    cause = _why_misplaced(located_xy, crs, stack, named_as_degrees)
    if cause is None:
        return np.column_stack(reproject(xy[:, 0], xy[:, 1], crs, stack.grid.crs))
    points_extent = _extent_text(*located_xy.min(axis=0), *located_xy.max(axis=0))
    stated_crs = "no CRS given" if crs is None else crs_name(crs)
    raise PatchimpError(
        f"The points do not lie on the rasters. {cause}\n"
        f"  points:  {points_extent} ({stated_crs})\n"
        f"  rasters: {_extent_text(*stack.bounds)} ({crs_name(stack.grid.crs)})"
    )


def _why_misplaced(
    xy: np.ndarray, crs: str | None, stack: Stack, named_as_degrees: bool
) -> str | None:
    """Return the likeliest reason why (point, 2) coordinates miss the rasters; None if they fit.

    ``crs`` is the one stated for them, if any. ``named_as_degrees`` says whether their columns had
    names such as "longitude".
    """
    rasters_crs = stack.grid.crs
    count_on_rasters = _count_on_rasters(stack, xy, crs)
    are_swapped = (
        2 * count_on_rasters < len(xy)
        and _count_on_rasters(stack, np.fliplr(xy), crs) > 10 * count_on_rasters
    )

    could_be_degrees = bool((abs(xy) <= 360).all())
    crs_assumed = crs or rasters_crs
    taken_for_metres = crs_assumed is not None and not in_degrees(crs_assumed)
    are_misread_degrees = could_be_degrees and taken_for_metres
    # Degrees taken for metres can land on a map that includes its origin, all in one spot.
    west, _, east, _ = stack.bounds
    is_wide_map = east - west > _CONTINENTAL_WIDTH or stack.grid.in_degrees
    are_in_one_spot = (
        are_misread_degrees and (named_as_degrees or is_wide_map) and not _is_local(crs_assumed)
    )

    if count_on_rasters and not are_swapped and not are_in_one_spot:
        return None
    if are_in_one_spot or (are_misread_degrees and not are_swapped):
        return (
            "The points look like longitude and latitude: give their CRS, as in crs='EPSG:4326', "
            "with the longitude as `x`."
        )
    if are_swapped:
        return "`x` and `y` look swapped: `x` is the easting or longitude."
    if crs is not None and _count_on_rasters(stack, xy, crs=None):
        return (
            "As they stand the points would fit, so their stated CRS (or .prj file) looks wrong: "
            f"override it with crs={crs_name(rasters_crs)!r}."
        )
    if crs is not None and in_degrees(crs) != could_be_degrees:
        return "The points' numbers do not suit their stated CRS: give the right one with `crs=`."
    if rasters_crs is None:
        return "The rasters have no CRS, so the points must be in the same coordinates."
    return "The points are probably in another CRS: give it with `crs=`."


def _count_on_rasters(stack: Stack, xy: np.ndarray, crs: str | None) -> int:
    """Count the (point, 2) coordinates, taken to be in ``crs``, that lie on any raster."""
    return int(stack.holds(*reproject(xy[:, 0], xy[:, 1], crs, stack.grid.crs)).sum())


def _is_local(crs: str | None) -> bool:
    """Tell whether a CRS that is not in degrees is a site's own, where small numbers are usual."""
    return crs is not None and not pyproj.CRS(crs).is_projected


def _extent_text(west: float, south: float, east: float, north: float) -> str:
    return f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g}"


def store_of_points_on(stack: Stack, table: Points) -> xr.Dataset:
    """Return a store, still without patches, of the points on the rasters. It lists the others."""
    assert table.xy is not None
    xy = in_rasters_crs(table.xy, table.crs, stack, is_longitude(table.xy_columns[0]))
    store = point_store(table._replace(xy=xy, crs=stack.grid.crs or table.crs))
    store.attrs["table_rows"] = table.size
    is_kept = stack.holds(*xy.T)
    warn_of_points_off(stack, xy[is_kept])
    if is_kept.all():
        return store

    dropped_rows = np.flatnonzero(~is_kept)
    is_located = np.isfinite(table.xy[dropped_rows]).all(axis=1)
    counts = {"are off the rasters": is_located.sum(), "have no coordinates": (~is_located).sum()}
    counts_text = " and ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    warn(
        f"Of {table.size:,} points, {counts_text}. They are dropped, and listed in "
        f"`dropped_point`; {is_kept.sum():,} are kept."
    )
    reasons = np.where(is_located, "off the rasters", "no coordinates").astype(object)
    kept_store = store.isel(point=is_kept)
    return kept_store.assign_coords(
        dropped_point=dropped_rows, dropped_reason=("dropped_point", reasons)
    )


def warn_of_points_off(stack: Stack, xy: np.ndarray) -> None:
    """Warn of how many of the (point, 2) coordinates lie beyond the edge of some layers."""
    is_covered_by_raster = stack.coverage(*xy.T)  # a (point,) mask for each raster
    partial_layers = []
    for raster, is_covered in zip(stack.rasters, is_covered_by_raster, strict=True):
        if not is_covered.all():
            partial_layers += raster.layers
    if partial_layers:
        off_count = len(xy) - reduce(np.logical_and, is_covered_by_raster).sum()
        warn(
            f"{off_count:,} of {len(xy):,} points are off the layers {listing(partial_layers)}. "
            "They are kept, with NaN for the cells that those layers lack."
        )


def point_moments(layers: Layers, store: xr.Dataset) -> np.ndarray | None:
    """Return each point's date as a number, or None if no column of dates chooses the steps.

    Warn of the points whose date is missing or lies in no step of a cube.
    """
    if layers.date_column is None:
        return None
    all_moments = moments_or_years(
        column(store, layers.date_column), f"Column {layers.date_column!r}"
    )
    steps_of_layer: dict[str, Steps] = {}
    for raster in layers.stack.rasters:
        if raster.steps is not None:
            steps_of_layer.update(dict.fromkeys(raster.layers, raster.steps))

    known_moments = all_moments[all_moments != NO_DATE]
    is_early, is_outside_bounds = {}, {}  # for each layer, of each known moment
    for layer, steps in steps_of_layer.items():
        has_no_step = steps.step_of_each(known_moments) == NO_STEP
        is_early[layer] = has_no_step & (known_moments < steps.starts.min())
        is_outside_bounds[layer] = has_no_step & ~is_early[layer]
    if all(mask.all() for mask in is_early.values()):
        raise PatchimpError(
            f"No point has a date in {layers.date_column!r} at or after the first step of "
            f"{listing(steps_of_layer)}. Check the column."
        )
    if all((is_early[layer] | is_outside_bounds[layer]).all() for layer in steps_of_layer):
        raise PatchimpError(
            f"No point has a date in {layers.date_column!r} within the time bounds of a step of "
            f"{listing(steps_of_layer)}. Check the column. For each step to last until the next, "
            "give the cube dates without bounds."
        )

    point_count = len(all_moments)
    undated_count = point_count - len(known_moments)
    if undated_count:
        warn(
            f"{undated_count:,} of {point_count:,} points have no date in {layers.date_column!r}. "
            f"They are kept, with NaN in {listing(steps_of_layer)}."
        )
    _warn_of_stepless(is_early, point_count, "before the first step")
    _warn_of_stepless(is_outside_bounds, point_count, "outside the time bounds of every step")
    return all_moments


def _warn_of_stepless(is_stepless: dict[str, np.ndarray], point_count: int, when: str) -> None:
    """Warn of the points whose date has no step in some layer, given a mask for each layer.

    ``when`` says where their dates lie, as in "before the first step".
    """
    stepless_layers = [layer for layer, mask in is_stepless.items() if mask.any()]
    if stepless_layers:
        count = reduce(np.logical_or, is_stepless.values()).sum()
        warn(
            f"{count:,} of {point_count:,} points are dated {when} of {listing(stepless_layers)}. "
            "They are kept, with NaN in a layer that has no step for them."
        )
