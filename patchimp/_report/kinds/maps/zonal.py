"""Average a map over zones, by area on the ground, one tile at a time."""

from collections.abc import Hashable, Iterator

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of
from patchimp._rasters.grid import crs_name
from patchimp._rasters.zones import ZoneCells, Zones
from patchimp._report.kinds.maps.areas import cell_areas
from patchimp._report.kinds.maps.contents import applicable_cells, dominant_cells
from patchimp._report.kinds.maps.gridded import GriddedMap

MOST_ZONES = 10_000
_PREDICTIONS = ("prediction", "prediction_before")
_VARIABLES_READ = ("attribution", *_PREDICTIONS, "applicable")

# For each column of the table, a sum over a zone's cells: one number, or one for each feature.
_Sums = dict[str, np.ndarray]


def zonal_means(maps: xr.Dataset, zones: Zones | None) -> tuple[list[Hashable], xr.Dataset]:
    """Name the zones that have mapped cells, and give their means by ``zone`` and ``feature``.

    The map is of one output. Without zones, all of it is one, whose name is None.
    """
    gridded, crs = GriddedMap.of(maps), crs_of(maps)
    sums_by_zone: dict[Hashable, _Sums] = {}
    for tile, tile_dataset in gridded.tiles([name for name in _VARIABLES_READ if name in maps]):
        # (cell,)
        is_mapped = (
            tile_dataset.variables["prediction"].notnull().transpose("y", "x").values.ravel()
        )
        if not is_mapped.any():
            continue
        grid = gridded.grid.part(tile)
        everywhere = [ZoneCells(None, np.arange(tile.size))]
        zones_here = everywhere if zones is None else zones.cells_by_zone(grid)
        areas = cell_areas(grid, crs).ravel()  # (cell,)
        for zone, sums in _sums_of_tile(tile_dataset, areas, is_mapped, iter(zones_here)):
            earlier = sums_by_zone.get(zone, {})
            sums_by_zone[zone] = {name: sums[name] + earlier.get(name, 0) for name in sums}
        if len(sums_by_zone) > MOST_ZONES:
            raise PatchimpError(
                f"`by` makes more than {MOST_ZONES:,} zones of this map. Merge them, or cut a "
                "raster of measurements into classes."
            )
    if not sums_by_zone:
        raise _nothing_mapped(gridded, zones)
    zone_names: list[Hashable] = [None] if zones is None else zones.in_order(set(sums_by_zone))
    means = _means([sums_by_zone[zone] for zone in zone_names])
    return zone_names, means if crs is not None else means.drop_vars("area_km2")


def _sums_of_tile(
    tile_dataset: xr.Dataset, areas: np.ndarray, is_mapped: np.ndarray, zones: Iterator[ZoneCells]
) -> Iterator[tuple[Hashable, _Sums]]:
    """Yield each zone's sums over a tile, by the name of the table's column.

    All but ``n_cells`` are weighted by area. ``areas`` and ``is_mapped`` are (cell,), and each of
    the ``zones`` is a name with the positions of its cells.
    """
    feature_count = tile_dataset.sizes["feature"]
    attribution = tile_dataset.variables["attribution"].transpose("feature", "y", "x").values
    attribution = attribution.reshape(feature_count, -1)
    # A cell in doubt gets the number after the last feature's.
    dominant = np.nan_to_num(dominant_cells(tile_dataset).ravel(), nan=feature_count).astype(int)
    values_to_average = {
        f"mean_{name}": tile_dataset.variables[name].transpose("y", "x").values.ravel()
        for name in _PREDICTIONS
        if name in tile_dataset
    }
    if "applicable" in tile_dataset:
        values_to_average["applicable_share"] = np.nan_to_num(
            applicable_cells(tile_dataset)
        ).ravel()

    for zone, flat_cells in zones:
        flat_cells = flat_cells[is_mapped[flat_cells] & (areas[flat_cells] > 0)]
        if not flat_cells.size:
            continue
        weights, zone_attribution = areas[flat_cells], attribution[:, flat_cells]
        area_dominated = np.bincount(dominant[flat_cells], weights, feature_count + 1)
        sums = {
            "importance": np.abs(zone_attribution) @ weights,
            "mean_attribution": zone_attribution @ weights,
            "dominant_share": area_dominated[:-1],
            "in_doubt_share": area_dominated[-1],
        }
        for name, values in values_to_average.items():
            sums[name] = values[flat_cells] @ weights
        yield zone, sums | {"area": weights.sum(), "n_cells": np.array(flat_cells.size)}


def _means(sums_of_zones: list[_Sums]) -> xr.Dataset:
    """Divide each zone's area-weighted sums, which are by column of the table, by its area."""
    sums = xr.Dataset()
    for name, first in sums_of_zones[0].items():
        dimensions = ("zone", "feature") if np.ndim(first) else ("zone",)
        sums[name] = dimensions, np.array([of_zone[name] for of_zone in sums_of_zones])
    means = sums.drop_vars(["area", "n_cells"]) / sums["area"]
    return means.assign(area_km2=sums["area"] / 1e6, n_cells=sums["n_cells"])


def _nothing_mapped(gridded: GriddedMap, zones: Zones | None) -> PatchimpError:
    """Return the error for a map that has no value at all, or none in any zone."""
    if zones is None:
        return PatchimpError("No cell of this map has a value. Widen the selection.")
    bounds = ", ".join(f"{edge:.9g}" for edge in gridded.grid.bounds)
    return PatchimpError(
        f"No zone of `by` holds the centre of a mapped cell. The map spans ({bounds}) in "
        f"{crs_name(gridded.grid.crs)}. Check that the zones lie there, and that they have a CRS."
    )
