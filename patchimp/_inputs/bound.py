"""From rows of a store to a model's arguments, and from named units to cells of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.parts import Part, read_parts
from patchimp._inputs.pool import Argument, Cells, Feed, Layout, Pool, UnitCells
from patchimp._inputs.units import Unit, ring_numbers


@dataclass(frozen=True, eq=False)
class BoundInputs:
    """A model's inputs, found in one store."""

    parts: Sequence[Part]
    layout: Layout
    as_matrix: bool = False  # the table reaches the model as one array
    # A ring is no column of the table, so swaps by ring are made before the table is.
    tabulates_late: bool = False
    names: Sequence[str] | None = None  # of the parts, for a model that takes them by name

    def __post_init__(self) -> None:
        text = [part.name for part in self.parts if part.is_column and not part.is_numeric]
        if text and (self.layout != "table" or self.as_matrix):
            raise PatchimpError(
                f"This model takes arrays of numbers, but {listing(text)} holds text, dates or "
                "categories. Encode it as numbers, leave it out of the inputs, or use a model "
                "that takes a DataFrame with Inputs(layout='table')."
            )
        if self.layout == "table" and self.columns.has_duplicates:
            twice = self.columns[self.columns.duplicated()]
            raise PatchimpError(f"The table would have {listing(twice)} twice. Drop one input.")

    @cached_property
    def columns(self) -> pd.Index:
        return pd.Index([name for part in self.parts for name in part.column_names()])

    @property
    def feature_of(self) -> dict[str, str]:
        return {c: feature for part in self.parts for c, feature in part.feature_of.items()}

    @property
    def row_bytes(self) -> int:
        return sum(4 * len(part.channels) * int(np.prod(part.shape)) for part in self.parts)

    @cached_property
    def with_rings(self) -> list[Part]:
        """A step is another distance on another grid, so only the first grid has rings."""
        grids = [part.source for part in self.parts if len(part.shape) >= 2]
        grid = "patches" if "patches" in grids else next(iter(grids), None)
        return [part for part in self.parts if part.source == grid]

    def read(self, store: xr.Dataset, rows: np.ndarray) -> tuple[Argument, ...]:
        """The model's arguments for these positions of the store."""
        return self._arguments(read_parts(store, self.parts, rows))

    def as_given(self, arguments: Sequence[Argument]) -> Any:
        """Arguments as users get them: a tuple, or a dict if the parts have names."""
        return dict(zip(self.names, arguments, strict=True)) if self.names else tuple(arguments)

    def feed(self, pool: Pool) -> Feed:
        arguments = self._arguments([part.select(pool.values[part.source]) for part in self.parts])
        axes = [self._channel_axis(part) or 1 for part in self.parts[: len(arguments)]]
        return Feed(arguments, tuple(axes), pool.donors)

    def cells(self, unit: Unit) -> UnitCells:
        """The cells that a unit covers; none if the model does not receive them."""
        found: UnitCells = {}
        for index in sorted({i for c in unit.channels for i in self._parts_of.get(c, ())}):
            part, where = self.parts[index], None
            if unit.part not in (None, part.name):
                continue
            if unit.rings is not None:
                if part not in self.with_rings:
                    continue
                where = np.isin(ring_numbers(part.shape), unit.rings)
                if not where.any():
                    continue
            channels = np.flatnonzero([c in unit.channels for c in part.channels])
            if self._channel_axis(part) is None:
                channels = np.arange(part.shape[0])
            found[index] = Cells(channels, None if where is None or where.all() else where)
        if self.layout != "table" or self.tabulates_late or not found:
            return found
        columns = [self._first_columns[index] + cells.channels for index, cells in found.items()]
        return {0: Cells(np.concatenate(columns))}

    def tabulated(self, prepared: Sequence[Any]) -> Argument:
        """One table from the prepared parts."""
        columns: list[Any] = []
        for values in prepared:
            if isinstance(values, pd.DataFrame):
                columns.append(values.iloc[:, 0].values)
            else:
                columns += [values] if values.ndim == 1 else list(_cell_means(values).T)
        if not self.as_matrix:
            return pd.DataFrame(dict(zip(self.columns, columns, strict=True)))
        if not all(isinstance(column.dtype, np.dtype) for column in columns):
            columns = [pd.Series(column).to_numpy(float, na_value=np.nan) for column in columns]
        return np.column_stack(columns)

    def _arguments(self, selected: Sequence[Any]) -> tuple[Argument, ...]:
        prepared = list(map(self._prepared, self.parts, selected))
        if self.layout != "table":
            return tuple(
                cells[:, 0] if axis is None else np.ascontiguousarray(np.moveaxis(cells, 1, axis))
                for cells, axis in zip(prepared, map(self._channel_axis, self.parts), strict=True)
            )
        if self.tabulates_late:
            return tuple(pd.DataFrame({0: v}) if v.ndim == 1 else v for v in prepared)
        return (self.tabulated(prepared),)

    def _channel_axis(self, part: Part) -> int | None:
        """In its argument. The layout moves only the channels that are stored second."""
        if self.layout == "table":
            return 1
        is_moved = self.layout == "channels_last" and part.axis == 1
        return 1 + len(part.shape) if is_moved else part.axis

    def _prepared(self, part: Part, values: Any) -> Any:
        if part.holds_codes:
            return np.array(values, np.int64, order="C")
        in_table = self.layout == "table"
        if in_table and part.is_column and not part.changes(values):
            return values
        cells = part.scaled(values, None if in_table else np.float32)
        return cells[:, 0] if in_table and part.is_column else cells

    @cached_property
    def _parts_of(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, part in enumerate(self.parts):
            for channel in part.channels:
                found.setdefault(channel, []).append(index)
        return found

    @cached_property
    def _first_columns(self) -> np.ndarray:
        return np.cumsum([0, *(len(part.channels) for part in self.parts)])


def _cell_means(cells: np.ndarray) -> np.ndarray:
    """(row, channel) means of the known cells; NaN where there are none."""
    flat = cells.reshape(*cells.shape[:2], -1)
    if flat.shape[2] == 1:
        return flat[:, :, 0]
    known = ~np.isnan(flat)
    with np.errstate(invalid="ignore"):
        means = flat.sum(axis=2, dtype=np.float64, where=known) / known.sum(axis=2)
    return means.astype(cells.dtype)
