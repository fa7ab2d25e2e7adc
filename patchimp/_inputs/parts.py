"""One input of a model, found in a store: which cells it is, and how they are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from math import prod
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import DTypeLike

from patchimp._core.columns import as_series
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import read_here

# Rows of a variable of the store, in the user's own container. A column is a NumPy or pandas array
# shaped (row,). Anything else is a NumPy or dask array shaped (row, channel, ...).
StoredValues: TypeAlias = Any

# Resampling a constant raster moves some of its cells by about this many of a float's last digits.
_ROUNDING_STEPS = 2


@dataclass(frozen=True, eq=False)
class Part:
    """One of a model's inputs: a window of the patches, another array of the store, or a column."""

    name: str  # "window 3", or the name of the array or column
    source: str  # the name of the store's variable that it is cut from
    feature_of: dict[str, str]  # the channels that it takes, in order, each with its feature
    positions: np.ndarray | None = None  # of those channels in the variable; None for a column
    crop: tuple[slice, ...] = ()  # along each axis that follows the channels
    is_numeric: bool = True  # if not, it is a column of text or categories, or holds class codes
    axis: int | None = 1  # of the features in the user's array; None for a raster that has none

    # Each statistic is shaped (channel,), or is absent. A std of 0 marks a channel that never
    # varied in training, all of whose cells are filled.
    mean: np.ndarray | None = None
    std: np.ndarray | None = None
    fill: np.ndarray | None = None

    @cached_property
    def channels(self) -> list[str]:
        return list(self.feature_of)

    @property
    def is_column(self) -> bool:
        """Whether it is a column, the only part that has no positions on a channel axis."""
        return self.positions is None

    @property
    def holds_codes(self) -> bool:
        """Whether it is a raster of class codes, which are never scaled."""
        return not self.is_numeric and not self.is_column

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one channel of one point, such as (row, col); empty for a column."""
        return tuple(cut.stop - cut.start for cut in self.crop)

    def centre(self) -> "Part":
        """Return the part cropped to the cell under the point. Every time step is kept."""
        if len(self.crop) < 2:
            return self
        *time_cuts, row_cut, col_cut = self.crop
        return replace(self, crop=(*time_cuts, _middle(row_cut), _middle(col_cut)))

    def only(self, is_kept: np.ndarray) -> "Part":
        """Return the part with just the channels that the (channel,) mask ``is_kept`` marks."""
        if self.positions is None:
            return self
        feature_of = dict(compress(self.feature_of.items(), is_kept))
        return replace(self, feature_of=feature_of, positions=self.positions[is_kept])

    def unscaled(self) -> "Part":
        return replace(self, mean=None, std=None, fill=None)

    def select(self, stored: StoredValues) -> StoredValues:
        """Return the part's cells from some rows of its variable, lazily if those are lazy."""
        if self.positions is None:
            return stored
        cropped = stored[:, :, *self.crop]
        return cropped[:, as_index(self.positions)]

    def scaled(self, selected: StoredValues, dtype: DTypeLike | None = None) -> np.ndarray:
        """Fill and scale the cells that `select` gave, as a new (row, channel, ...) array.

        Without a ``dtype``, the result has the smallest float type that holds the cells.
        """
        if self.is_column:
            column = pd.Series(selected).to_numpy(np.float64, na_value=np.nan, copy=True)
            cells = column[:, None]
        else:
            cells = np.array(selected, np.promote_types(selected.dtype, np.float32), order="C")

        def along_channels(statistic: np.ndarray) -> np.ndarray:
            """Shape a (channel,) statistic to broadcast against the cells."""
            return statistic.astype(cells.dtype).reshape(-1, *[1] * len(self.shape))

        if self.fill is not None:
            np.copyto(cells, along_channels(self.fill), where=np.isnan(cells))
        std = self.std
        if std is not None and not std.all():
            # The model has learnt nothing from such a channel, and its weights for it are chance.
            never_varied = std == 0
            constants = np.zeros(len(std)) if self.fill is None else np.nan_to_num(self.fill)
            cells[:, never_varied] = along_channels(constants[never_varied])
            std = np.where(never_varied, 1, std)
        if self.mean is not None:
            cells -= along_channels(self.mean)
        if std is not None:
            cells /= along_channels(std)
        return cells if dtype is None else cells.astype(dtype, copy=False)

    def would_alter(self, column: StoredValues) -> bool:
        """Tell whether filling or scaling would alter a column, which otherwise keeps its dtype."""
        is_shifted = self.mean is not None and self.mean.any()
        is_stretched = self.std is not None and (self.std != 1).any()
        is_filled = self.fill is not None and pd.isna(column).any()
        return self.is_numeric and bool(is_shifted or is_stretched or is_filled)

    def column_names(self) -> list[str]:
        """Return the names of its columns in the table layout, one for each channel."""
        if prod(self.shape[-2:]) == 1:
            return self.channels
        if self.source == "patches":
            window = self.shape[-2]
            return [f"{channel}_mean{window}" for channel in self.channels]
        return [f"{self.name}_{channel}_mean" for channel in self.channels]


def _middle(cut: slice) -> slice:
    """Return the slice of the one cell in the middle of a slice."""
    middle = (cut.start + cut.stop) // 2
    return slice(middle, middle + 1)


def as_index(positions: np.ndarray) -> np.ndarray | slice:
    """Return consecutive positions as a slice, which needs no copy, and others as they are."""
    start = int(positions[0])
    stop = start + len(positions)
    are_consecutive = np.array_equal(positions, np.arange(start, stop))
    return slice(start, stop) if are_consecutive else positions


def stored_values(store: xr.Dataset, variable_name: str) -> StoredValues:
    """Return all rows of a variable: a column in memory, and an array as held, perhaps lazy."""
    variable = store.variables[variable_name]
    stored = variable.data
    is_plain_numpy = isinstance(stored, np.ndarray) and stored.dtype.kind in "biuf"
    if is_plain_numpy or variable.ndim > 1:
        return stored
    return as_series(variable).values


def read_parts(
    store: xr.Dataset, parts: Sequence[Part], rows: np.ndarray
) -> tuple[StoredValues, ...]:
    """Read the unscaled cells of each part into memory, for these positions of the store."""
    # Each chunk is read once only if rows are taken in the store's order.
    sorted_rows, place_among_sorted = np.unique(rows, return_inverse=True)
    if not np.array_equal(sorted_rows, rows):
        sorted_cells_by_part = read_parts(store, parts, sorted_rows)
        return tuple(cells[place_among_sorted] for cells in sorted_cells_by_part)

    selections = []
    for part in parts:
        stored = stored_values(store, part.source)
        if part.positions is None:
            selections.append(stored[rows])
        else:
            # The channels are picked last, as picking them may copy every row.
            cropped_rows = stored[:, :, *part.crop][rows]
            selections.append(cropped_rows[:, as_index(part.positions)])
    return read_here(*selections)


def channel_moments(part: Part, selected: StoredValues) -> pd.DataFrame:
    """Describe the known values among the cells that were read for a part.

    The table has a row for each channel, with its ``mean``, its ``std``, and whether it
    ``is_binary``, holding only 0 and 1. A channel that varies by rounding alone has a std of 0.
    """
    cells = part.unscaled().scaled(selected)
    moments = []
    for index, channel in enumerate(part.channels):
        channel_cells = cells[:, index]
        known = channel_cells[np.isfinite(channel_cells)].astype(np.float64)
        if not known.size:
            raise PatchimpError(
                f"{channel!r} is missing in every training row, so it has no mean. Leave it out "
                "with Inputs(channels=...), or check that its raster covers the points."
            )
        varies = differ_beyond_rounding(known.min(), known.max(), cells.dtype)
        std = known.std() if varies else 0.0
        is_binary = ((known == 0) | (known == 1)).all()
        moments.append((known.mean(), std, is_binary))
    return pd.DataFrame(moments, index=part.channels, columns=["mean", "std", "is_binary"])


def differ_beyond_rounding(lowest: float, highest: float, dtype: np.dtype) -> bool:
    """Tell whether two numbers lie further apart than rounding to a float type could put them."""
    magnitude = max(abs(lowest), abs(highest))
    return highest - lowest > _ROUNDING_STEPS * float(np.finfo(dtype).eps) * magnitude
