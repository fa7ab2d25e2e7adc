"""What extraction decides about each layer, and its record in the store."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._extraction.classes import Classes, declared_classes
from patchimp._rasters.arrays import ArrayRaster
from patchimp._rasters.dates import latest_steps, moments
from patchimp._rasters.grid import Grid
from patchimp._rasters.nodata import Codes, apply_codes, given_codes
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Raster
from patchimp._rasters.sources import open_rasters
from patchimp._rasters.stack import Stack, align, on_grid


class Layers(NamedTuple):
    """Rasters on one grid, and how their cells become channels."""

    stack: Stack
    classes: Classes
    nodata: Codes
    """The layers that it lacks are searched for stray codes as they are cut."""
    time: str | None
    """The column of dates that chooses each point's step."""
    searched: list[str]
    """The layers whose codes the user left to that search. It sees only the cells that are read."""

    def record(self) -> dict[str, Any]:
        """The attributes of the patches, from which `reopen_layers` makes these again."""
        stack = self.stack
        # Names alone: a store gets shared, and a whole path or URL can hold a secret.
        sources = {layer: file_name(r.label).name for r in stack.rasters for layer in r.layers}
        dated = [layer for r in stack.rasters if r.steps is not None for layer in r.layers]
        decided = {
            "classes": self.classes,
            "nodata": {layer: self.nodata[layer] for layer in stack.layers},
            "searched": self.searched,
            "framed": stack.is_framed,
            "time": self.time,
            "dated": dated,
        }
        return {
            "cell_size": [stack.grid.affine[0], -stack.grid.affine[4]],
            "sources": json.dumps(sources),
            "warped": json.dumps(stack.warped_layers),
            "grid": stack.grid.to_json(),
            "extraction": json.dumps(decided),
        }


def open_layers(rasters: Any, categorical: Any, like: Any, nodata: Any, time: str | None) -> Layers:
    """Check the arguments of `extract` that concern the rasters."""
    opened = open_rasters(rasters, dated=time is not None)
    if time is not None and all(raster.steps is None for raster in opened):
        raise PatchimpError(
            f"time={time!r} was given, but no raster has a dimension of dates or years. Pass "
            "netCDF, zarr or an xarray cube; xarray.concat joins single dates into one."
        )
    classes = declared_classes(categorical, [name for raster in opened for name in raster.layers])
    codes = given_codes(nodata, opened)
    for raster in opened:
        apply_codes(raster, codes)
    stack = align(opened, like, classes)
    return Layers(stack, classes, codes, time, [n for n in stack.layers if n not in codes])


def reopen_layers(
    record: Mapping[str, Any], wanted: list[str], rasters: Any, date: Any = None
) -> Layers:
    """Some layers of a `Layers.record`, found by name and to be read the same way.

    With a ``date``, dated layers are fixed at their step of that date. Rasters that hold none of
    the layers are left out, but others keep all their bands, so choose channels by name.
    """
    decided = json.loads(record["extraction"])
    opened = open_rasters(rasters, dated=decided["time"] is not None)
    owners = {layer: raster for raster in opened for layer in raster.layers}
    if absent := [layer for layer in wanted if layer not in owners]:
        raise PatchimpError(
            f"The rasters lack the layers {listing(absent)}; they have {listing(owners, 20)}. "
            "Pass those that the store was extracted from, or name them with a mapping."
        )
    needed = list(dict.fromkeys(owners[layer] for layer in wanted))
    codes: Codes = {}
    for raster in needed:
        for layer, coding in zip(raster.layers, raster.codings, strict=True):
            # An inherited code is still refused, unless the user has said what it means.
            if not (coding.is_inherited and layer in decided["searched"]):
                codes[layer] = decided["nodata"].get(layer, [])
        apply_codes(raster, codes)
    if date is not None:
        needed = [_at_date(raster, date) for raster in needed]
    classes = decided["classes"]
    stack = on_grid(needed, Grid.from_json(record["grid"]), classes, decided["framed"])
    time = decided["time"] if date is None else None
    return Layers(stack, classes, codes, time, decided["searched"])


def _at_date(raster: Raster, date: Any) -> Raster:
    if not isinstance(raster, ArrayRaster) or raster.steps is None:
        return raster
    [step] = latest_steps(raster.steps, moments(pd.Series([date]), "The date"))
    if step < 0:
        raise PatchimpError(
            f"{listing(raster.layers)} has no step at or before {date}. Choose a later date."
        )
    return raster.at(int(step))
