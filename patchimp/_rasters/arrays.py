"""Rasters held by xarray: in memory, lazy, or from netCDF and zarr."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._rasters.array_codings import band_codings, per_band
from patchimp._rasters.georeference import with_grid
from patchimp._rasters.grid import Pair
from patchimp._rasters.raster import Raster, ReadBands, StoredBand
from patchimp._rasters.steps import Variables, read_steps, time_dim

_DEFAULT_CHUNK_SIDE = 256  # cells, for an array that has no chunks


@dataclass(frozen=True, eq=False)
class ArraySource:
    """An array whose last axes are y and x. A cube's first axis is time."""

    variable: xr.Variable

    def at_step(self, step: int) -> "ArraySource":
        """Return the source of the bands at one position along the time axis."""
        return ArraySource(self.variable[step])

    def open(self) -> AbstractContextManager[ReadBands]:
        """Give a function that reads the bands at some rows and columns. Nothing needs closing."""
        return nullcontext(self._read)

    def _read(self, rows: slice, cols: slice) -> list[StoredBand]:
        """Return each band's (row, col) numbers in a rectangle, with no nodata code masked yet."""
        # This already runs in a task, which must not wait for other workers.
        numbers = self.variable[..., rows, cols].compute(scheduler="synchronous").values
        return [StoredBand(plane) for plane in numbers.reshape(-1, *numbers.shape[-2:])]


def array_raster(
    array: xr.DataArray, label: str, keeps_time_axis: bool, other_variables: Variables
) -> Raster:
    """Make a raster of a DataArray. Each combination of its dimensions besides y and x is a band.

    With ``keeps_time_axis``, a dimension of time gives steps and no bands. ``other_variables``
    are those of its Dataset, if it has one.
    """
    if array.dtype.kind not in "biuf":
        raise PatchimpError(f"{label} holds {array.dtype}, but a raster must hold numbers.")
    if not array.size:
        raise PatchimpError(f"{label} has no cells: its sizes are {dict(array.sizes)}.")
    array, grid = with_grid(array, label)
    steps, one_step = None, array
    time_dimension = time_dim(array) if keeps_time_axis else None
    if time_dimension is not None:
        steps = read_steps(array, time_dimension, other_variables, label)
        array = array.transpose(time_dimension, ...)
        one_step = array[0]
    band_labels = _band_labels(one_step)
    return Raster(
        label=label,
        source=ArraySource(array.variable),
        layers=band_labels,
        codings=band_codings(array, len(band_labels), label),
        grid=grid,
        chunk_shape=_chunk_shape(array),
        cell_bytes=float(len(band_labels) * (array.dtype.itemsize + 4)),  # as read, and as float32
        steps=steps,
        coordinates=_listed_coordinates(array),
    )


def _listed_coordinates(array: xr.DataArray) -> Pair | None:
    """Return the numbers that label the array's rows and its columns, if it has both."""
    y_dim, x_dim = array.dims[-2:]
    if y_dim not in array.coords or x_dim not in array.coords:
        return None
    return array[y_dim].values.astype(float), array[x_dim].values.astype(float)


def _chunk_shape(array: xr.DataArray) -> tuple[int, int]:
    """Return the height and width of dask's chunks, or else of those in the array's file."""
    chunk_size_by_dim = {dim: sizes[0] for dim, sizes in array.variable.chunksizes.items()}
    chunk_size_by_dim = chunk_size_by_dim or array.encoding.get("preferred_chunks", {})
    height, width = (
        int(np.max(chunk_size_by_dim.get(dim, _DEFAULT_CHUNK_SIDE))) for dim in array.dims[-2:]
    )
    return height, width


def _band_labels(array: xr.DataArray) -> list[str]:
    """Return a text for each band, from its description or its coordinates; "" if it has none."""
    band_dims = [dim for dim in array.dims[:-2] if array.sizes[dim] > 1]
    has_band_names = "band" in array.coords and array["band"].dtype.kind not in "iu"
    if band_dims in ([], ["band"]) and not has_band_names:
        band_count = array.sizes.get("band", 1)
        descriptions = per_band(array, "long_name", band_count) or [""] * band_count
        return [str(description or "").strip() for description in descriptions]
    if not band_dims:
        return _as_text(pd.Index(np.ravel(array["band"])))

    labels = []
    for combination in itertools.product(*(_as_text(array[dim].to_index()) for dim in band_dims)):
        words = list(combination)
        if has_band_names and "band" in band_dims:
            # A band's name goes before its date, whichever dimension comes first.
            words.insert(0, words.pop(band_dims.index("band")))
        labels.append("_".join(words))
    return labels


def _as_text(index: pd.Index) -> list[str]:
    """Spell the labels along a dimension as parts of layers' names."""
    if isinstance(index, pd.MultiIndex):
        levels = [_as_text(index.get_level_values(level)) for level in range(index.nlevels)]
        return ["_".join(words) for words in zip(*levels, strict=True)]
    if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex):
        days = index.strftime("%Y-%m-%d")
        days_suffice = days.nunique() == index.nunique()
        return list(days if days_suffice else index.strftime("%Y-%m-%d %H:%M:%S"))
    if index.dtype.kind == "f":
        return [str(np.float32(label)) for label in index]
    if index.dtype.kind == "m":  # lengths of time
        return list(index.astype(str))
    return [label.decode() if isinstance(label, bytes) else str(label) for label in index]
