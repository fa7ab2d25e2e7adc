"""What extraction decides about each layer, and its record in the store."""

import json
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._extraction.classes import (
    Categorical,
    Classes,
    RasterChannels,
    channel_names,
    declared_classes,
)
from patchimp._rasters.dates import Date, moments_or_years
from patchimp._rasters.grid import Grid, Tile
from patchimp._rasters.nodata import Nodata, given_codes, refuse_inherited_codes
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Codes, Raster
from patchimp._rasters.sources import Rasters, layers_of, open_rasters
from patchimp._rasters.stack import Stack, align, on_grid
from patchimp._rasters.steps import NO_STEP


class Layers(NamedTuple):
    """Rasters on one grid, and how their cells become channels."""

    stack: Stack
    classes: Classes
    nodata: Codes
    """The codes that are settled. The layers that it lacks are searched as they are cut."""
    date_column: str | None
    """The column of dates that chooses each point's step."""
    auto_nodata_layers: list[str]
    """The layers whose codes the user left to that search. It sees only the cells that are read."""

    @property
    def channels(self) -> list[str]:
        channels_and_layers = channel_names(self.stack.layer_names, self.classes)
        return [channel for channel, _ in channels_and_layers]

    @property
    def raster_channels(self) -> list[RasterChannels]:
        """Where each raster of the stack goes among the channels."""
        channels_by_raster, start = [], 0
        for raster in self.stack.rasters:
            stop = start + len(channel_names(raster.layers, self.classes))
            band_classes = [self.classes.get(layer) for layer in raster.layers]
            channels_by_raster.append(RasterChannels(slice(start, stop), band_classes))
            start = stop
        return channels_by_raster

    def with_stray_codes(self, strays: Mapping[str, list[float]]) -> "Layers":
        """Return the layers with these nodata codes, by layer, masked too.

        A layer that is given an empty list is no longer searched for codes.
        """
        nodata = dict(self.nodata)
        for layer, codes in strays.items():
            nodata[layer] = [*(nodata.get(layer) or []), *codes]
        return self._replace(stack=self.stack.with_codes(strays), nodata=nodata)

    def cut_patches(self, rows: np.ndarray, cols: np.ndarray, window: int) -> np.ndarray:
        """Return the (point, channel, row, col) patches about the grid's (point,) cells."""
        patches = np.empty((len(rows), len(self.channels), window, window), np.float32)
        for stacked, channel_writer in zip(
            self.stack.stacked_rasters, self.raster_channels, strict=True
        ):
            channel_writer.write(patches, slice(None), stacked.cut_windows(rows, cols, window))
        return patches

    def cut_tile(self, tile: Tile) -> np.ndarray:
        """Return the (channel, row, col) values of a tile of the grid."""
        bands_by_raster = (stacked.cut_tile(tile) for stacked in self.stack.stacked_rasters)
        return self.as_channels(tile, bands_by_raster)

    def as_channels(self, tile: Tile, bands_by_raster: Iterable[np.ndarray]) -> np.ndarray:
        """Turn each raster's (band, row, col) values in a tile into (channel, row, col)."""
        one_patch = np.empty((1, len(self.channels), len(tile.rows), len(tile.cols)), np.float32)
        for bands, channel_writer in zip(bands_by_raster, self.raster_channels, strict=True):
            channel_writer.write(one_patch, slice(None), bands[np.newaxis])
        return one_patch[0]

    def record(self) -> "Record":
        """Describe how these layers are cut, so that a map can cut them in the same way."""
        stack = self.stack
        file_names, dated_layers = {}, []
        for raster in stack.rasters:
            # Names alone: a store gets shared, and a whole path or URL can hold a secret.
            file_names.update(dict.fromkeys(raster.layers, file_name(raster.label).name))
            if raster.steps is not None:
                dated_layers += raster.layers
        return Record(
            grid=stack.grid,
            is_clipped_to_grid=stack.is_clipped_to_grid,
            file_names=file_names,
            warped_layers=stack.warped_layers,
            classes=self.classes,
            nodata={layer: self.nodata[layer] for layer in stack.layer_names},
            auto_nodata_layers=self.auto_nodata_layers,
            date_column=self.date_column,
            dated_layers=dated_layers,
        )


class Record(NamedTuple):
    """How an array of patches was cut, so that a map can cut others in the same way.

    Fields mean what those of `Stack` and `Layers` do.
    """

    grid: Grid
    is_clipped_to_grid: bool
    file_names: Mapping[str, str]  # of every layer
    warped_layers: list[str]  # the layers that were resampled onto the grid
    classes: Classes
    nodata: Codes
    auto_nodata_layers: list[str]
    date_column: str | None
    dated_layers: list[str]  # the layers that have steps in time

    @classmethod
    def from_attrs(cls, attrs: Mapping[Hashable, Any]) -> "Record | None":
        """Read the record in the attributes of an array, if `extract` has left one there."""
        if "extraction" not in attrs:
            return None
        decisions = json.loads(attrs["extraction"])
        return cls(
            grid=Grid.from_json(attrs["grid"]),
            is_clipped_to_grid=decisions["framed"],
            file_names=json.loads(attrs["sources"]),
            warped_layers=json.loads(attrs["warped"]),
            classes=decisions["classes"],
            nodata=decisions["nodata"],
            auto_nodata_layers=decisions["searched"],
            date_column=decisions["time"],
            dated_layers=decisions.get("dated", []),
        )

    def to_attrs(self) -> dict[str, Any]:
        """Return how the patches were cut as an array's attributes, for `from_attrs` to read."""
        decisions = {
            "classes": self.classes,
            "nodata": self.nodata,
            "searched": self.auto_nodata_layers,
            "framed": self.is_clipped_to_grid,
            "time": self.date_column,
            "dated": self.dated_layers,
        }
        return {
            "cell_size": [self.grid.transform.x_per_col, -self.grid.transform.y_per_row],
            "sources": json.dumps(self.file_names),
            "warped": json.dumps(self.warped_layers),
            "grid": self.grid.to_json(),
            "extraction": json.dumps(decisions),
        }


def open_layers(
    rasters: Rasters,
    categorical: Categorical,
    like: Rasters | None,
    nodata: Nodata,
    time: str | None,
) -> Layers:
    """Check the arguments of `extract` that concern the rasters, and open them.

    ``time`` is the column of dates, which keeps a cube's steps from becoming layers.
    """
    opened = open_rasters(rasters, keeps_time_axis=time is not None)
    if time is not None and all(raster.steps is None for raster in opened):
        raise PatchimpError(
            f"time={time!r} was given, but no raster has a dimension of dates or years. Pass "
            "netCDF, zarr or an xarray cube; xarray.concat joins single dates into one."
        )
    classes = declared_classes(categorical, list(layers_of(opened)))
    codes_by_layer = given_codes(nodata, opened)
    stack = align([_with_codes(raster, codes_by_layer) for raster in opened], like, classes)
    layers_to_search = [layer for layer in stack.layer_names if layer not in codes_by_layer]
    return Layers(stack, classes, codes_by_layer, time, layers_to_search)


def reopen_layers(
    record: Record,
    rasters: list[Raster],
    grid: Grid,
    is_clipped_to_grid: bool,
    date: Date | None = None,
) -> Layers:
    """Put rasters on a grid, to be read with the codes and classes of a store's ``record``.

    With a ``date``, cubes are fixed at their step of that date. A code is inherited if a file kept
    it from the raster that it was made from, so that it may be a true value there.
    """
    codes_by_layer = {}
    for raster in rasters:
        for layer, coding in zip(raster.layers, raster.codings, strict=True):
            # An inherited code is still refused, unless the user has said what it means.
            is_unsettled = coding.has_inherited_codes and layer in record.auto_nodata_layers
            if not is_unsettled:
                codes_by_layer[layer] = record.nodata.get(layer, [])
    rasters = [_with_codes(raster, codes_by_layer) for raster in rasters]
    if date is not None:
        rasters = [_at_date(raster, date) for raster in rasters]
    stack = on_grid(rasters, grid, record.classes, is_clipped_to_grid)
    date_column = record.date_column if date is None else None
    return Layers(stack, record.classes, codes_by_layer, date_column, record.auto_nodata_layers)


def _with_codes(raster: Raster, codes: Codes) -> Raster:
    """Give a raster its codes, and refuse it if they leave an inherited one in doubt."""
    raster = raster.with_codes(codes)
    refuse_inherited_codes(raster)
    return raster


def _at_date(raster: Raster, date: Date) -> Raster:
    """Return a cube's step of a date. Any other raster is the same at all dates."""
    if raster.steps is None:
        return raster
    date_moments = moments_or_years(pd.Series([date]), "The date")
    [step] = raster.steps.step_of_each(date_moments).tolist()
    if step != NO_STEP:
        return raster.at_step(step)
    if date_moments[0] < raster.steps.starts.min():
        raise PatchimpError(
            f"{listing(raster.layers)} has no step at or before {date}. Choose a later date."
        )
    raise PatchimpError(
        f"{listing(raster.layers)} has no step whose time bounds hold {date}. Choose another date."
    )
