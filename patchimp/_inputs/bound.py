"""From rows of a store to a model's arguments, and from named units to cells of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.budgets import CELL_BYTES
from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.parts import Part, StoredValues, read_parts
from patchimp._inputs.pool import Argument, Cells, Feed, Layout, Pool, UnitCells
from patchimp._inputs.units import Unit, ring_numbers

_ONE_FLOAT_TYPE = ({np.dtype(np.float32)}, {np.dtype(np.float64)})


@dataclass(frozen=True, eq=False)
class BoundInputs:
    """A model's inputs, found in one store.

    Each part is one of the model's arguments, except in the table layout, where all the parts
    together make one table.
    """

    parts: Sequence[Part]
    layout: Layout
    as_matrix: bool = False  # the table reaches the model as one array, not as a DataFrame
    # A ring is no column of the table, so swaps by ring are made before the table is. A feed then
    # keeps the parts apart, and its route calls `tabulated`.
    tabulates_late: bool = False
    names: Sequence[str] | None = None  # of the parts, for a model that takes them by name

    def __post_init__(self) -> None:
        """Refuse text for a model of numbers, and a table that would repeat a column's name."""
        text_columns = [part.name for part in self.parts if part.is_column and not part.is_numeric]
        takes_only_numbers = self.layout != "table" or self.as_matrix
        if text_columns and takes_only_numbers:
            raise PatchimpError(
                f"This model takes arrays of numbers, but {listing(text_columns)} holds text, "
                "dates or categories. Encode it as numbers, leave it out of the inputs, or use a "
                "model that takes a DataFrame with Inputs(layout='table')."
            )
        if self.layout == "table" and self.columns.has_duplicates:
            repeated = self.columns[self.columns.duplicated()]
            raise PatchimpError(f"The table would have {listing(repeated)} twice. Drop one input.")

    @cached_property
    def columns(self) -> pd.Index:
        """The names of the columns in the table layout."""
        return pd.Index([name for part in self.parts for name in part.column_names()])

    @property
    def feature_of(self) -> dict[str, str]:
        """The feature of each channel that the model reads."""
        feature_of: dict[str, str] = {}
        for part in self.parts:
            feature_of |= part.feature_of
        return feature_of

    @property
    def row_bytes(self) -> int:
        """The size of one row of all the parts, before any table is made of them."""
        return sum(CELL_BYTES * len(part.channels) * prod(part.shape) for part in self.parts)

    @cached_property
    def with_rings(self) -> list[Part]:
        """The parts that have rings: those cut from the patches, or else from the first raster.

        Only one array has rings, because a cell has another size on another grid.
        """
        raster_names = [part.source for part in self.parts if len(part.shape) >= 2]
        if not raster_names:
            return []
        ringed_raster = "patches" if "patches" in raster_names else raster_names[0]
        return [part for part in self.parts if part.source == ringed_raster]

    def read(self, store: xr.Dataset, rows: np.ndarray) -> tuple[Argument, ...]:
        """Return the model's arguments for these positions of the store."""
        return self._arguments(read_parts(store, self.parts, rows))

    def as_given(self, arguments: Sequence[Argument]) -> tuple[Argument, ...] | dict[str, Argument]:
        """Return arguments as users get them: a tuple, or a dict if the parts have names."""
        return dict(zip(self.names, arguments, strict=True)) if self.names else tuple(arguments)

    def feed(self, pool: Pool) -> Feed:
        """Crop and scale a pool into the model's arguments."""
        selections = [part.select(pool.values[part.source]) for part in self.parts]
        arguments = self._arguments(selections)
        # A table is one argument for all the parts. Where a raster has no channel axis, its rows of
        # cells, on axis 1, stand in for channels.
        channel_axes = [self._channel_axis(part) or 1 for part in self.parts[: len(arguments)]]
        return Feed(arguments, tuple(channel_axes), pool.donors)

    def cells(self, unit: Unit) -> UnitCells:
        """Return the cells that a unit covers, by argument; none if the model does not get them.

        A table is argument 0, and its cells are columns. With ``tabulates_late`` the table is
        made only after the swaps, so each part is still an argument.
        """
        part_numbers: set[int] = set()
        for channel in unit.channels:
            part_numbers.update(self._part_numbers_of.get(channel, ()))

        cells_by_part: UnitCells = {}
        for part_number in sorted(part_numbers):
            cells = self._cells_in_part(unit, self.parts[part_number])
            if cells is not None:
                cells_by_part[part_number] = cells
        if self.layout != "table" or self.tabulates_late or not cells_by_part:
            return cells_by_part

        column_positions_by_part = [
            self._first_column_of_part[part_number] + cells.channels
            for part_number, cells in cells_by_part.items()
        ]
        return {0: Cells(np.concatenate(column_positions_by_part))}

    def tabulated(self, prepared: Sequence[StoredValues]) -> Argument:
        """Make one table of the scaled parts, in which a channel of many cells gives its mean.

        ``prepared`` has each part's values, (row, channel, ...), or (row,) for a column.
        """
        is_one_window = len(prepared) == 1 and prepared[0].ndim > 2
        if is_one_window and not self.as_matrix:
            # pandas is many times quicker with one array than with a column for each channel.
            return pd.DataFrame(_cell_means(prepared[0]), columns=self.columns, copy=True)
        column_arrays: list[StoredValues] = []
        for part_values in prepared:
            if isinstance(part_values, pd.DataFrame):  # a column that `_arguments` wrapped
                column_arrays.append(part_values.iloc[:, 0].values)
            elif part_values.ndim == 1:
                column_arrays.append(part_values)
            else:
                column_arrays.extend(_cell_means(part_values).T)
        distinct_dtypes = {column.dtype for column in column_arrays}
        if not self.as_matrix and distinct_dtypes in _ONE_FLOAT_TYPE:  # they too fit one array
            return pd.DataFrame(np.array(column_arrays).T, columns=self.columns, copy=False)
        if not self.as_matrix:
            return pd.DataFrame(dict(zip(self.columns, column_arrays, strict=True)))
        has_pandas_dtypes = not all(isinstance(dtype, np.dtype) for dtype in distinct_dtypes)
        if has_pandas_dtypes:
            column_arrays = [
                pd.Series(column).to_numpy(float, na_value=np.nan) for column in column_arrays
            ]
        return np.column_stack(column_arrays)

    def _cells_in_part(self, unit: Unit, part: Part) -> Cells | None:
        """Return the cells of one part that a unit covers, or None if it covers none."""
        if unit.part is not None and unit.part != part.name:
            return None
        cell_mask = None
        if unit.rings is not None:
            if part not in self.with_rings:
                return None
            is_in_rings = np.isin(ring_numbers(part.shape), unit.rings)
            if not is_in_rings.any():
                return None
            if not is_in_rings.all():
                cell_mask = is_in_rings
        if self._channel_axis(part) is None:  # the raster's rows stand in for channels
            return Cells(np.arange(part.shape[0]), cell_mask)
        is_in_unit = [channel in unit.channels for channel in part.channels]
        return Cells(np.flatnonzero(is_in_unit), cell_mask)

    def _arguments(self, selections: Sequence[StoredValues]) -> tuple[Argument, ...]:
        """Turn the unscaled cells of each part into the arguments of a feed.

        A table is one argument. With ``tabulates_late`` its parts stay apart for now, so that
        their rings can be swapped before their cells are averaged.
        """
        prepared = list(map(self._prepared, self.parts, selections))
        if self.layout != "table":
            return tuple(map(self._laid_out, self.parts, prepared))
        if not self.tabulates_late:
            return (self.tabulated(prepared),)
        # An argument has two axes at least, and only a frame keeps any column's dtype.
        return tuple(
            pd.DataFrame({0: part_values}) if part_values.ndim == 1 else part_values
            for part_values in prepared
        )

    def _prepared(self, part: Part, selected: StoredValues) -> StoredValues:
        """Scale a part's cells, (row, channel, ...). A column of a table stays shaped (row,)."""
        if part.holds_codes:
            return np.array(selected, np.int64, order="C")
        if self.layout != "table":
            return part.scaled(selected, np.float32)
        if not part.is_column:
            return part.scaled(selected)
        return part.scaled(selected)[:, 0] if part.would_alter(selected) else selected

    def _laid_out(self, part: Part, cells: np.ndarray) -> np.ndarray:
        """Move the channels of (row, channel, ...) cells to where the model takes them."""
        channel_axis = self._channel_axis(part)
        if channel_axis is None:
            return cells[:, 0]
        return np.ascontiguousarray(np.moveaxis(cells, 1, channel_axis))

    def _channel_axis(self, part: Part) -> int | None:
        """Return the axis of a part's channels in its argument; None if that has no such axis."""
        if self.layout == "table":
            return 1
        # `part.axis` is where the user stored the channels. The layout moves them only from axis 1.
        if self.layout == "channels_last" and part.axis == 1:
            return 1 + len(part.shape)
        return part.axis

    @cached_property
    def _part_numbers_of(self) -> dict[str, list[int]]:
        """The positions, in ``parts``, of the parts that hold each channel."""
        part_numbers_of: dict[str, list[int]] = {}
        for part_number, part in enumerate(self.parts):
            for channel in part.channels:
                part_numbers_of.setdefault(channel, []).append(part_number)
        return part_numbers_of

    @cached_property
    def _first_column_of_part(self) -> np.ndarray:
        """The position in the table of each part's first column, and last the table's width."""
        return np.cumsum([0, *(len(part.channels) for part in self.parts)])


def _cell_means(cells: np.ndarray) -> np.ndarray:
    """Average the known cells of (row, channel, ...) to (row, channel); NaN if none is known."""
    flat_cells = cells.reshape(*cells.shape[:2], -1)
    if flat_cells.shape[2] == 1:
        return flat_cells[:, :, 0]
    is_known = ~np.isnan(flat_cells)
    sums = flat_cells.sum(axis=2, dtype=np.float64, where=is_known)
    with np.errstate(invalid="ignore"):
        means = sums / is_known.sum(axis=2)
    return means.astype(cells.dtype)
