"""Put rasters on one grid, and points in its cells."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, unknown
from patchimp._rasters.grid import Grid
from patchimp._rasters.raster import Raster
from patchimp._rasters.sources import open_rasters
from patchimp._rasters.warping import WarpedRaster


@dataclass(frozen=True)
class Stack:
    """Rasters whose cells coincide, though their extents may differ."""

    grid: Grid
    rasters: list[Raster]
    offsets: list[tuple[int, int]]
    """The grid's row and column of each raster's north-west cell."""
    is_framed: bool
    """Whether the grid's own extent bounds every layer, as it does when the user chose it."""

    @property
    def layers(self) -> list[str]:
        return [layer for raster in self.rasters for layer in raster.layers]

    @property
    def warped_layers(self) -> list[str]:
        return [name for r in self.rasters if isinstance(r, WarpedRaster) for name in r.layers]

    @property
    def bounds(self) -> tuple[float, ...]:
        if self.is_framed:
            return self.grid.bounds
        each = np.array([raster.grid.bounds for raster in self.rasters])
        return (*each[:, :2].min(axis=0), *each[:, 2:].max(axis=0))

    def coverage(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """For each raster, whether each point lies on it."""
        rows, cols = self.grid.locate(x, y)
        framed = self.grid.holds(rows, cols) | (not self.is_framed)

        @cache  # as most rasters have the same extent
        def within(extent: Grid | WarpedRaster, top: int, left: int) -> np.ndarray:
            return framed & extent.holds(rows - top, cols - left)

        extents = (r if isinstance(r, WarpedRaster) else r.grid for r in self.rasters)
        return [within(own, *offset) for own, offset in zip(extents, self.offsets, strict=True)]

    def holds(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Whether each point lies on any raster."""
        return reduce(np.logical_or, self.coverage(x, y))


def align(rasters: list[Raster], like: Any, categorical: Collection[str]) -> Stack:
    """The rasters on the first one's grid, or warped where need be onto that of ``like``."""
    reference = rasters[0] if like is None else _reference(rasters, like)
    if reference.grid.is_rotated:
        raise PatchimpError(
            f"{reference.label} is rotated, so its rows do not run from north to south. Name a "
            "north-up raster with `like=`, and the layers are warped onto its grid."
        )
    grid = reference.grid.upright()
    if grid.crs is None:
        grid = replace(grid, crs=next((r.grid.crs for r in rasters if r.grid.crs), None))
    stack = on_grid(rasters, grid, categorical, is_framed=like is not None)
    if like is None and stack.warped_layers:
        raster = next(r.source for r in stack.rasters if isinstance(r, WarpedRaster))
        raise PatchimpError(
            f"Layer {raster.layers[0]!r} ({raster.grid}) is not on the grid of "
            f"{reference.layers[0]!r} ({reference.grid}). Name the grid to warp onto, as in "
            f"like={reference.layers[0]!r}, or keep it on its own grid with add_patches."
        )
    return stack


def on_grid(
    rasters: list[Raster], grid: Grid, categorical: Collection[str], is_framed: bool
) -> Stack:
    """The rasters on a north-up grid, warped where their cells are not its own."""
    aligned, offsets = [], []
    for raster in rasters:
        offset = None if raster.grid.is_rotated else grid.offset_of(raster.grid.upright())
        aligned.append(WarpedRaster(raster, grid, categorical) if offset is None else raster)
        offsets.append(offset or (0, 0))
    return Stack(grid, aligned, offsets, is_framed)


def _reference(rasters: list[Raster], like: Any) -> Raster:
    owners = {layer: raster for raster in rasters for layer in raster.layers}
    if isinstance(like, str) and like in owners:
        return owners[like]
    try:
        return open_rasters(like)[0]
    except PatchimpError as error:
        if isinstance(like, str) and not set(like) & set("./\\"):
            raise unknown("layer for `like`", like, owners) from error
        raise
