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
from patchimp._rasters.dates import NO_DATE, moments
from patchimp._rasters.grid import crs_name, in_degrees, reproject
from patchimp._rasters.stack import Stack
from patchimp._store.layout import point_store

_CONTINENTAL = 100_000  # In the rasters' units.


def place(xy: np.ndarray, crs: str | None, stack: Stack, named_degrees: bool) -> np.ndarray:
    """The points in the rasters' CRS. It is an error if they cannot be meant for these rasters."""
    known = xy[np.isfinite(xy).all(axis=1)]
    if not len(known):
        raise PatchimpError("No point has both of its coordinates. Check `x` and `y`.")

    def inside(points: np.ndarray, source: str | None) -> int:
        return int(
            stack.holds(*reproject(points[:, 0], points[:, 1], source, stack.grid.crs)).sum()
        )

    count = inside(known, crs)
    is_swapped = 2 * count < len(known) and inside(known[:, ::-1], crs) > 10 * count
    is_projected = stack.grid.crs is not None and not stack.grid.in_degrees
    is_taken_for_metres = is_projected if crs is None else not in_degrees(crs)
    lacks_crs = is_taken_for_metres and (abs(known) <= 360).all()
    # Degrees taken for metres can land on a map that includes its origin, all in one spot.
    is_wide = np.ptp(stack.bounds[::2]) > _CONTINENTAL or stack.grid.in_degrees
    is_spot = lacks_crs and (named_degrees or is_wide) and not _is_local(crs or stack.grid.crs)
    if count and not is_swapped and not is_spot:
        return np.column_stack(reproject(xy[:, 0], xy[:, 1], crs, stack.grid.crs))
    if lacks_crs and (is_spot or not is_swapped):
        cause = (
            "The points look like longitude and latitude: give their CRS, as in crs='EPSG:4326', "
            "with the longitude as `x`."
        )
    elif is_swapped:
        cause = "`x` and `y` look swapped: `x` is the easting or longitude."
    elif crs is not None and inside(known, None):
        cause = (
            "As they stand the points would fit, so their stated CRS (or .prj file) looks wrong: "
            f"override it with crs={crs_name(stack.grid.crs)!r}."
        )
    elif crs is not None and in_degrees(crs) == (abs(known) > 360).any():
        cause = "The points' numbers do not suit their stated CRS: give the right one with `crs=`."
    elif stack.grid.crs is None:
        cause = "The rasters have no CRS, so the points must be in the same coordinates."
    else:
        cause = "The points are probably in another CRS: give it with `crs=`."
    stated = "no CRS given" if crs is None else crs_name(crs)
    raise PatchimpError(
        f"The points do not lie on the rasters. {cause}\n"
        f"  points:  {_extent(*known.min(axis=0), *known.max(axis=0))} ({stated})\n"
        f"  rasters: {_extent(*stack.bounds)} ({crs_name(stack.grid.crs)})"
    )


def points_on(stack: Stack, table: Points) -> xr.Dataset:
    """The store of the points that lie on the rasters, with the others listed."""
    assert table.xy is not None
    xy = place(table.xy, table.crs, stack, is_longitude(table.xy_columns[0]))
    store = point_store(table._replace(xy=xy, crs=stack.grid.crs or table.crs))
    store.attrs["table_rows"] = table.size
    kept = stack.holds(*xy.T)
    warn_of_points_off(stack, xy[kept])
    if kept.all():
        return store
    dropped = np.flatnonzero(~kept)
    is_located = np.isfinite(table.xy[dropped]).all(axis=1)
    reasons = np.where(is_located, "off the rasters", "no coordinates").astype(object)
    off = int(is_located.sum())
    counts = {"are off the rasters": off, "have no coordinates": len(dropped) - off}
    why = " and ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    warn(
        f"Of {table.size:,} points, {why}. They are dropped, and listed in `dropped_point`; "
        f"{kept.sum():,} are kept."
    )
    listed = {"dropped_point": dropped, "dropped_reason": ("dropped_point", reasons)}
    return store.isel(point=kept).assign_coords(listed)


def warn_of_points_off(stack: Stack, xy: np.ndarray) -> None:
    masks = stack.coverage(*xy.T)
    short = [r for r, mask in zip(stack.rasters, masks, strict=True) if not mask.all()]
    if short:
        off = len(xy) - reduce(np.logical_and, masks).sum()
        warn(
            f"{off:,} of {len(xy):,} points are off the layers "
            f"{listing(layer for raster in short for layer in raster.layers)}. They are kept, with "
            "NaN for the cells that those layers lack."
        )


def dates_on(layers: Layers, store: xr.Dataset) -> np.ndarray | None:
    """Each point's moment, if the layers are dated. Points that get no step are counted."""
    if layers.time is None:
        return None
    when = moments(column(store, layers.time), f"Column {layers.time!r}")
    firsts = {
        layer: raster.steps.min()
        for raster in layers.stack.rasters
        if raster.steps is not None
        for layer in raster.layers
    }
    if when.max() < min(firsts.values()):
        raise PatchimpError(
            f"No point has a date in {layers.time!r} at or after the first step of "
            f"{listing(firsts)}. Check the column; a year counts as its 1 January."
        )
    if undated := int((when == NO_DATE).sum()):
        warn(
            f"{undated:,} of {len(when):,} points have no date in {layers.time!r}. They are kept, "
            f"with NaN in {listing(firsts)}."
        )
    known = when[when != NO_DATE]
    if late := [layer for layer, first in firsts.items() if first > known.min()]:
        warn(
            f"{(known < max(firsts.values())).sum():,} of {len(when):,} points are dated before "
            f"the first step of {listing(late)}. They are kept, with NaN in a layer that has no "
            "step yet."
        )
    return when


def _is_local(crs: str | None) -> bool:
    return crs is not None and not pyproj.CRS(crs).is_projected


def _extent(west: float, south: float, east: float, north: float) -> str:
    return f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g}"
