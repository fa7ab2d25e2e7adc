"""Bring points into the rasters' CRS, and say why when they miss the rasters."""

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._rasters.grid import crs_name, in_degrees, reproject
from patchimp._rasters.stack import Stack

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
    lacks_crs = crs is None and is_projected and (abs(known) <= 360).all()
    # Degrees taken for metres can land on a map that includes its origin, all in one spot.
    is_spot = lacks_crs and (named_degrees or np.ptp(stack.bounds[::2]) > _CONTINENTAL)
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


def _extent(west: float, south: float, east: float, north: float) -> str:
    return f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g}"
