"""Rasters held by xarray: in memory, lazy, or from netCDF and zarr."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from copy import copy

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._rasters.array_codings import band_codings, per_band
from patchimp._rasters.dates import step_moments, time_dim
from patchimp._rasters.georeference import with_grid
from patchimp._rasters.raster import Raster, ReadCells


class ArrayRaster(Raster):
    """One DataArray. Each combination of its other dimensions is a band.

    If it is ``dated`` and has a dimension of time, that gives `steps` and no bands, and it is read
    through `at`.
    """

    def __init__(self, array: xr.DataArray, label: str, dated: bool = False) -> None:
        if array.dtype.kind not in "biuf":
            raise PatchimpError(f"{label} holds {array.dtype}, but a raster must hold numbers.")
        if not array.size:
            raise PatchimpError(f"{label} has no cells: its sizes are {dict(array.sizes)}.")
        self.label = label
        array, self.grid = with_grid(array, label)
        one_step = array
        if dated and (dim := time_dim(array)) is not None:
            self.steps = step_moments(array, dim, label)
            array = array.transpose(dim, ...)
            one_step = array[0]
        self.layers = _band_labels(one_step)
        self.codings = band_codings(array, len(self.layers), label)
        self._variable = array.variable
        stored = array.encoding.get("preferred_chunks", {})
        chunks = {dim: sizes[0] for dim, sizes in array.variable.chunksizes.items()} or stored
        height, width = (int(np.max(chunks.get(dim, 256))) for dim in array.dims[-2:])
        self.block = (height, width)
        self.cell_bytes = float(len(self.layers) * (array.dtype.itemsize + 4))

    def at(self, step: int) -> "ArrayRaster":
        one = copy(self)
        one.steps, one._variable = None, self._variable[step]
        return one

    def open(self) -> AbstractContextManager[ReadCells]:
        return nullcontext(self._read)

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        # This already runs in a task, which must not wait for other workers.
        raw = self._variable[..., rows, cols].compute(scheduler="synchronous").values
        planes = raw.reshape(-1, *raw.shape[-2:])
        return np.stack(
            [coding.values(plane) for plane, coding in zip(planes, self.codings, strict=True)]
        )


def _band_labels(array: xr.DataArray) -> list[str]:
    """What tells the bands apart; empty where nothing but their position does."""
    others = [dim for dim in array.dims[:-2] if array.sizes[dim] > 1]
    is_named = "band" in array.coords and array["band"].dtype.kind not in "iu"
    if others in ([], ["band"]) and not is_named:
        count = array.sizes.get("band", 1)
        described = per_band(array, "long_name", count)
        if described:
            return [str(text or "").strip() for text in described]
        return [""] * count
    if not others:
        return _as_text(pd.Index(np.ravel(array["band"])))
    labels = [_as_text(array[dim].to_index()) for dim in others]
    # A band's name goes before its date, whichever dimension comes first.
    order = sorted(range(len(others)), key=lambda place: others[place] != "band" or not is_named)
    return ["_".join(parts[place] for place in order) for parts in itertools.product(*labels)]


def _as_text(index: pd.Index) -> list[str]:
    if isinstance(index, pd.MultiIndex):
        levels = (_as_text(index.get_level_values(n)) for n in range(index.nlevels))
        return ["_".join(parts) for parts in zip(*levels, strict=True)]
    if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex):
        days = index.strftime("%Y-%m-%d")
        index = days if days.nunique() == index.nunique() else index.strftime("%Y-%m-%d %H:%M:%S")
    elif index.dtype.kind == "f":
        return [str(np.float32(label)) for label in index]
    elif index.dtype.kind == "m":
        index = index.astype(str)
    return [label.decode() if isinstance(label, bytes) else str(label) for label in index]
