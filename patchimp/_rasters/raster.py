"""Bands on one grid, whatever source they are read from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._core.names import repeated
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.coding import Coding
from patchimp._rasters.grid import Grid, Pair, Tile
from patchimp._rasters.steps import Steps

# So many cells on each side of a code are looked at before it is judged.
_CONTEXT_CELLS = 16


class StoredBand(NamedTuple):
    """The (row, col) numbers of one band, and the cells that its masks hide if it has any."""

    numbers: np.ndarray
    is_hidden: np.ndarray | None = None


# Both take rows and columns inside the grid, in the order in which they are stored.
ReadBands: TypeAlias = Callable[[slice, slice], list[StoredBand]]
ReadCells: TypeAlias = Callable[[slice, slice], np.ndarray]  # gives (band, row, col) values

# Each layer's codes beyond its file's own; None where even those are to be kept as values.
Codes: TypeAlias = Mapping[str, list[float] | None]


class RasterSource(Protocol):
    """A file or array. It holds nothing open between readings, so it can be sent to a worker."""

    def open(self) -> AbstractContextManager[ReadBands]: ...

    def at_step(self, step: int) -> "RasterSource": ...


@dataclass(frozen=True, eq=False)
class Raster:
    """Bands on one grid, each of which is a layer."""

    label: str
    """What messages call the raster: its path, or a phrase such as "the DataArray 'rain'"."""
    source: RasterSource
    layers: list[str]
    """The name of each band. Until `open_rasters` names them, it is the band's own label or ""."""
    codings: list[Coding]
    grid: Grid
    chunk_shape: tuple[int, int]
    cell_bytes: float
    """The memory that reading one cell of every band takes."""
    steps: Steps | None = None
    """The steps in time, if it is a cube that was opened as dated. It is then read by `at_step`."""
    covered_tiles: tuple[Tile, ...] | None = None
    """The parts of the grid that have cells, if it is a mosaic with gaps."""
    coordinates: Pair | None = None
    """The y of each row and the x of each column, if it is an array that lists them."""

    def centres(self) -> Pair:
        """Return y from north to south and x from west to east, as xarray shows this raster."""
        grid = self.grid
        y, x = self.coordinates or grid.centres(np.arange(grid.height), np.arange(grid.width))
        return y[::-1] if grid.is_south_up else y, x[::-1] if grid.is_mirrored else x

    def at_step(self, step: int) -> "Raster":
        """Return a cube's bands at one of its steps, as a raster with no time axis."""
        return replace(self, source=self.source.at_step(step), steps=None)

    def with_codes(self, codes: Codes) -> "Raster":
        """Return the raster with these nodata codes for the layers that they name.

        They add to the file's own, which are dropped if None is given, or if the layer only
        inherited them from a raster that it was computed from.
        """
        codings = []
        for layer, coding in zip(self.layers, self.codings, strict=True):
            if layer in codes:
                if codes[layer] is None or coding.has_inherited_codes:
                    coding = coding.without_codes()
                coding = coding.with_codes(codes[layer] or [])
            codings.append(coding)
        return replace(self, codings=codings)

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Tell whether the raster has cells at these rows and columns, which may be fractional.

        ``covered_tiles`` is None unless the raster is a mosaic with gaps.
        """
        if self.covered_tiles is None:
            return self.grid.holds(rows, cols)
        cols = self.grid.wrapped(cols)
        is_covered = np.zeros(np.shape(rows), bool)
        for tile in self.covered_tiles:
            is_covered |= tile.holds(rows, cols)
        return is_covered

    @contextmanager
    def open(self, search: CodeSearch | None = None) -> Iterator[ReadCells]:
        """Give a function that reads (band, row, col) values at some rows and columns.

        A ``search`` for stray nodata codes is shown all the cells that are read.
        """
        with self.source.open() as read_bands:
            yield partial(self._read, read_bands, search)

    def _read(
        self, read_bands: ReadBands, search: CodeSearch | None, rows: slice, cols: slice
    ) -> np.ndarray:
        """Return the (band, row, col) values of a rectangle, and show them to the ``search``.

        If that meets a new nodata code among few cells, it is shown the cells around them too.
        """
        cells, has_new_code = self._decode(read_bands(rows, cols), search)
        if has_new_code and min(cells.shape[1:]) < _CONTEXT_CELLS:
            # A true 999 would look far from the others if its neighbours were not among them.
            context = read_bands(_widened(rows, self.grid.height), _widened(cols, self.grid.width))
            self._decode(context, search)
        return cells

    def _decode(
        self, bands: list[StoredBand], search: CodeSearch | None
    ) -> tuple[np.ndarray, bool]:
        """Scale and mask the bands' stored numbers, giving (band, row, col) values.

        Also tell whether the ``search`` for stray nodata codes met a new one in them.
        """
        cells = np.empty((len(bands), *bands[0].numbers.shape), np.float32)
        has_new_code = False
        for layer, coding, band, values in zip(
            self.layers, self.codings, bands, cells, strict=True
        ):
            coding.decode(band.numbers, out=values)
            if band.is_hidden is not None:
                values[band.is_hidden] = np.nan
            if search is not None:
                has_new_code |= search.note(layer, coding, band.numbers, values)
        return cells, has_new_code


def _widened(rows_or_cols: slice, size: int) -> slice:
    """Widen a slice of rows or columns at both ends, within the ``size`` that the grid has."""
    return slice(
        max(rows_or_cols.start - _CONTEXT_CELLS, 0), min(rows_or_cols.stop + _CONTEXT_CELLS, size)
    )


def open_variables(openers: Mapping[tuple[str, ...], Callable[[], Raster]]) -> dict[str, Raster]:
    """Open the variables of a container such as netCDF, each keyed by its groups and its name.

    They are returned by name, with the groups in front where a name recurs. One that cannot be
    read is left out with a warning, if others can.
    """
    rasters, faults = {}, []
    recurring_names = repeated(groups_and_name[-1] for groups_and_name in openers)
    for groups_and_name, opener in openers.items():
        name = (
            "_".join(groups_and_name)
            if groups_and_name[-1] in recurring_names
            else groups_and_name[-1]
        )
        try:
            rasters[name] = opener()
        except PatchimpError as error:
            faults.append(error)
    if not rasters:
        raise faults[0]
    for fault in faults:
        warn(f"{fault} It is left out.")
    return rasters


def read_tile(read: ReadCells, grid: Grid, band_count: int, tile: Tile) -> np.ndarray:
    """Return the (band, row, col) values of a tile, which may reach beyond the grid.

    Cells beyond the edges are NaN, unless the grid goes round the globe and so wraps.
    """
    rows, cols = tile
    top, bottom = max(rows.start, 0), min(rows.stop, grid.height)
    width_of_one_turn = min(grid.width, grid.cols_round_globe or grid.width)
    if (
        (top, bottom) == (rows.start, rows.stop)
        and cols.start >= 0
        and cols.stop <= width_of_one_turn
    ):
        return read(slice(top, bottom), slice(cols.start, cols.stop))

    cells = np.full((band_count, len(rows), len(cols)), np.nan, np.float32)
    if top >= bottom:
        return cells
    cells_in_grid_rows = cells[:, top - rows.start : bottom - rows.start]
    # The columns at which the grid begins: once, or again at every turn of the globe.
    first_cols = range(1)
    if grid.cols_round_globe:
        first_cols = range(
            cols.start // grid.cols_round_globe * grid.cols_round_globe,
            cols.stop,
            grid.cols_round_globe,
        )
    for first_col in first_cols:
        left, right = max(cols.start, first_col), min(cols.stop, first_col + width_of_one_turn)
        if left < right:
            piece = read(slice(top, bottom), slice(left - first_col, right - first_col))
            cells_in_grid_rows[..., left - cols.start : right - cols.start] = piece
    return cells
