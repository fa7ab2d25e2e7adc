"""Describe rows by their traits: each channel's centre and window mean, a column, or a class."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._inputs.parts import Part, StoredValues, stored_values
from patchimp._inputs.pool import StoreArrays


class Trait(NamedTuple):
    """What one number in the description of a row is about."""

    channel: str
    is_centre: bool  # whether it is a value at the point itself, and not a window's mean


@dataclass(frozen=True, eq=False)
class Describer:
    """Turns rows of all that the models read into a table of traits."""

    covers: Mapping[str, Part]  # by the name of each array or column
    classes: Mapping[str, pd.Index]  # for each column of classes, those that training met

    @classmethod
    def of(
        cls, store: xr.Dataset, covers: Mapping[str, Part], training_rows: np.ndarray
    ) -> "Describer":
        """Find the classes that the training rows have in each column of text or categories."""
        classes = {}
        for name, cover in covers.items():
            if cover.is_column and not cover.is_numeric:
                column = pd.Series(stored_values(store, name)[training_rows])
                if not pd.api.types.is_datetime64_any_dtype(column):
                    classes[name] = pd.Index(column.dropna().astype(object).unique())
        return cls(covers, classes)

    @cached_property
    def traits(self) -> list[Trait]:
        """What each column of `describe` is about: a channel's centre or its window's mean."""
        traits = []
        for name, cover in self.covers.items():
            if name in self.classes:
                traits_per_channel = len(self.classes[name])
            else:
                traits_per_channel = prod(cover.shape[:-2] if len(cover.shape) > 1 else cover.shape)
            channels = [channel for channel in cover.channels for _ in range(traits_per_channel)]
            traits += [Trait(channel, is_centre=True) for channel in channels]
            if _has_window(cover.shape):
                traits += [Trait(channel, is_centre=False) for channel in channels]
        return traits

    @cached_property
    def is_centre(self) -> np.ndarray:
        """A mask of the traits that are values at the point itself."""
        return np.array([trait.is_centre for trait in self.traits])

    def membership(self, channel_sets: Sequence[Collection[str]]) -> np.ndarray:
        """Return a (trait, set) table that is 1 where a trait is of one of a set's channels."""
        channels = pd.Index([trait.channel for trait in self.traits])
        return np.column_stack([channels.isin(members) for members in channel_sets]).astype(float)

    def describe(self, values: StoreArrays) -> np.ndarray:
        """Return the (row, trait) description of rows that hold just what the covers select.

        A gap is NaN. Traits have the precision in which rasters are read, so that a cell and a
        point at the same place are alike to the last bit.
        """
        tables = []
        for name, cover in self.covers.items():
            if name in self.classes:
                tables.append(_class_flags(values[name], self.classes[name]))
            elif cover.is_column:
                tables.append(_numbers(values[name])[:, None])
            else:
                tables += _centres_and_means(values[name])
        traits = np.hstack(tables, dtype=np.float32)
        traits[np.isinf(traits)] = np.nan
        return traits


def _has_window(shape: tuple[int, ...]) -> bool:
    """Tell whether a channel of this shape has cells about its centre. A bare series has none."""
    return len(shape) > 1 and prod(shape[-2:]) > 1


def _class_flags(column: StoredValues, classes: pd.Index) -> np.ndarray:
    """Return (row, class) flags. A class that is not listed sets none, and a gap gives NaN."""
    labels = pd.Series(column).astype(object)
    flags = classes.get_indexer(pd.Index(labels))[:, None] == np.arange(len(classes))
    return np.where(labels.isna().to_numpy()[:, None], np.float32("nan"), flags)


def _numbers(column: StoredValues) -> np.ndarray:
    """Return a column as floats, with dates as days since 1970."""
    series = pd.Series(column)
    if pd.api.types.is_datetime64_any_dtype(series):
        since_1970 = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC")
        return (since_1970 / pd.Timedelta(days=1)).to_numpy(float)
    return series.to_numpy(float, na_value=np.nan)


def _centres_and_means(cells: np.ndarray) -> list[np.ndarray]:
    """Return (row, trait) centres of (row, channel, ...) cells, then any window's means likewise.

    A series gives one of each for every time step. A mean is that of the known cells.
    """
    row_count, shape = len(cells), cells.shape[2:]
    if not _has_window(shape):
        return [cells.reshape(row_count, prod(cells.shape[1:]))]
    height, width = shape[-2:]
    centres = cells[..., height // 2, width // 2]
    with np.errstate(invalid="ignore"):
        means = cells.mean(axis=(-2, -1), dtype=float)
        has_gaps = ~np.isfinite(means)
        windows = cells[has_gaps]
        is_known = np.isfinite(windows)
        sums = windows.sum(axis=(-2, -1), dtype=float, where=is_known)
        means[has_gaps] = sums / is_known.sum(axis=(-2, -1))
    trait_count = prod(centres.shape[1:])
    return [centres.reshape(row_count, trait_count), means.reshape(row_count, trait_count)]
