"""Count what each channel of some patches holds, a chunk at a time."""

import operator
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.lazy import is_lazy

FEW_CODES = 50
_POINTS_FOR_CHANGES = 1000  # enough to show how a layer changes from cell to cell
_CELLS_FOR_FIRST_LOOK = 2000
_DIGEST_MODULUS = 2**52  # any reader of JSON keeps smaller numbers whole
_SAVED_TALLIES = "patchimp_tallies"  # a key of a variable's encoding


@dataclass(frozen=True)
class Tally:
    """One channel's counts. Those of two sets of points add up.

    Stores on disk keep these fields by name.
    """

    incomplete: int
    """How many windows have a missing cell."""
    missing_centres: int
    """How many windows miss the point's cell."""
    low: float | None
    """The least value, or None if all are missing."""
    high: float | None
    """The greatest value, or None if all are missing."""
    codes: list[float] | None
    """The distinct values, if they are whole numbers and few."""
    changes: int = 0
    """How often neighbouring cells differ. It is counted only where there are codes."""
    unit_changes: int = 0
    """How often they differ by 1, as those of a rounded quantity mostly do."""
    digest: int = 0
    """A number that is equal for channels that agree at every point, or 0 if it can say nothing."""

    def __add__(self, other: "Tally") -> "Tally":
        """Return one channel's counts over two sets of points, from the tally of each.

        ``codes`` are its distinct values while they are whole and few. ``changes`` counts the
        neighbouring cells that differ, ``unit_changes`` those that differ by 1, and ``digest`` is a
        hash of the values.
        """
        extremes = [
            extreme
            for extreme in (self.low, self.high, other.low, other.high)
            if extreme is not None
        ]
        codes = None
        if self.codes is not None and other.codes is not None:
            all_codes = {*self.codes, *other.codes}
            if len(all_codes) <= FEW_CODES:
                codes = sorted(all_codes)
        return Tally(
            incomplete=self.incomplete + other.incomplete,
            missing_centres=self.missing_centres + other.missing_centres,
            low=min(extremes, default=None),
            high=max(extremes, default=None),
            codes=codes,
            changes=self.changes + other.changes,
            unit_changes=self.unit_changes + other.unit_changes,
            digest=(self.digest + other.digest) % _DIGEST_MODULUS,
        )


def count(patches: np.ndarray, start: int = 0) -> list[Tally]:
    """Return the tally of each channel of patches shaped (point, channel, row, col).

    ``start`` is the position in the store of the first of these points. A tally counts the windows
    that miss a cell, and has the range and a hash of the values. If those are whole and few it
    lists them as ``codes``, and counts how often neighbouring cells differ.
    """
    point_count, channel_count, height, width = patches.shape
    cells = patches.reshape(point_count, channel_count, -1)  # (point, channel, cell)
    centres = patches[:, :, height // 2, width // 2].astype(float)  # (point, channel)
    lows, highs, incomplete_windows = _ranges_and_gaps(cells)
    is_centre_missing = ~np.isfinite(centres)
    has_whole_centres = ((centres == np.round(centres)) | is_centre_missing).all(axis=0)
    digests = _digests(cells, centres, start)
    patches_for_changes = patches[: max(_POINTS_FOR_CHANGES - start, 0)]

    tallies = []
    for channel in range(channel_count):
        codes = _few_whole_values(cells[:, channel]) if has_whole_centres[channel] else None
        change_count, changes_by_one = 0, 0
        if len(patches_for_changes) and codes is not None and len(codes) > 2:
            change_count, changes_by_one = _count_changes(patches_for_changes[:, channel])
        is_empty = np.isnan(lows[channel])
        tally = Tally(
            incomplete=int(incomplete_windows[channel]),
            missing_centres=int(is_centre_missing[:, channel].sum()),
            low=None if is_empty else float(lows[channel]),
            high=None if is_empty else float(highs[channel]),
            codes=codes,
            changes=change_count,
            unit_changes=changes_by_one,
            digest=int(digests[channel]),
        )
        tallies.append(tally)
    return tallies


def total(chunk_tallies: Iterable[list[Tally]]) -> list[Tally]:
    """Add up the counts of missing cells and values of several chunks, channel by channel.

    Each chunk gives a list with a tally for each channel, and so does the sum.
    """
    by_channel = zip(*chunk_tallies, strict=True)
    return [reduce(operator.add, channel_tallies) for channel_tallies in by_channel]


def tallies_of(variable: xr.Variable) -> list[Tally]:
    """Return the tally of each channel of a store's patches, shaped (point, channel, row, col).

    They are those saved at extraction if the array is unchanged, and are otherwise counted. A tally
    sums up a channel's missing cells and values.
    """
    patches = variable.data
    points_per_chunk = max(1, BATCH_BYTES * len(patches) // max(patches.nbytes, 1))
    starts = range(0, len(patches), points_per_chunk)
    if not is_lazy(patches):
        return total(count(patches[start : start + points_per_chunk], start) for start in starts)
    name_when_opened, saved_tallies = variable.encoding.get(_SAVED_TALLIES, (None, None))
    if patches.name == name_when_opened:  # Subsetting or arithmetic renames a dask array.
        return [Tally(**fields) for fields in saved_tallies]
    import dask

    chunks = patches.rechunk((points_per_chunk, -1, -1, -1)).to_delayed().ravel()
    tasks = [dask.delayed(count)(chunk, start) for chunk, start in zip(chunks, starts, strict=True)]
    return total(dask.compute(*tasks))


def as_json(tallies: list[Tally]) -> list[dict[str, Any]]:
    """Return channels' counts in the form in which a store on disk keeps them."""
    return [asdict(tally) for tally in tallies]


def remember(store: xr.Dataset, name: str, saved_tallies: list[dict[str, Any]]) -> None:
    """Attach its channels' saved counts to the array ``name`` of a store that was just opened.

    The dask array's name goes with them, to show later whether the array is still the same.
    """
    if name in store.variables:
        variable = store.variables[name]
        variable.encoding[_SAVED_TALLIES] = (variable.data.name, saved_tallies)


def _ranges_and_gaps(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each channel's least and greatest value, and how many of its windows miss a cell.

    ``cells`` is shaped (point, channel, cell). A channel with no value at all gets NaN for both.
    """
    # Points are reduced first, because that runs along whole rows of memory.
    lows = cells.min(axis=0).min(axis=1).astype(float)
    highs = cells.max(axis=0).max(axis=1).astype(float)
    incomplete_windows = np.zeros(len(lows), int)
    channels_with_gaps = np.flatnonzero(~np.isfinite(lows) | ~np.isfinite(highs))
    for channel in channels_with_gaps:
        is_known = np.isfinite(cells[:, channel])  # (point, cell)
        incomplete_windows[channel] = (~is_known.all(axis=1)).sum()
        known_values = cells[:, channel][is_known]
        lows[channel] = known_values.min() if known_values.size else np.nan
        highs[channel] = known_values.max() if known_values.size else np.nan
    return lows, highs, incomplete_windows


def _count_changes(windows: np.ndarray) -> tuple[int, int]:
    """Count how often neighbouring cells differ, and how often they differ by just 1.

    ``windows`` is one channel, shaped (point, row, col). Only its middle row and column are read.
    """
    _, height, width = windows.shape
    middle_row = windows[:, height // 2, :].astype(np.float32)
    middle_column = windows[:, :, width // 2].astype(np.float32)
    differences = abs(np.hstack([np.diff(middle_row), np.diff(middle_column)]))
    return int((differences > 0).sum()), int((differences == 1).sum())


def _digests(cells: np.ndarray, centres: np.ndarray, start: int) -> np.ndarray:
    """Hash each channel by the first, the middle and the last cell of every window.

    ``cells`` is shaped (point, channel, cell) and ``centres`` (point, channel). A value's weight
    depends on its position in the store, where these points begin at ``start``. So the hashes of
    chunks add up to that of the whole, however it was cut.
    """
    sampled_cells = np.stack([cells[..., 0], centres, cells[..., -1]], axis=1).astype(np.float32)
    point_count, cells_per_point, channel_count = sampled_cells.shape
    # Equal values must have equal bits: adding 0 turns -0 into 0, and NaN has many patterns.
    normalised = np.where(np.isnan(sampled_cells), 0, sampled_cells + 0)
    # The bits are (sampled cell, channel).
    bits = normalised.view(np.uint32).astype(np.uint64).reshape(-1, channel_count)
    positions = np.arange(cells_per_point * start, cells_per_point * (start + point_count))
    weights = pd.util.hash_array(positions + 1)  # 0 would hash to 0
    return np.asarray(weights @ bits) % _DIGEST_MODULUS


def _few_whole_values(channel_cells: np.ndarray) -> list[float] | None:
    """Return a channel's distinct values in order if they are whole and few, and otherwise None."""
    flat_cells = channel_cells.ravel()
    # Most layers can be ruled out early. One more value is allowed for NaN.
    if len(pd.unique(flat_cells[:_CELLS_FOR_FIRST_LOOK])) > FEW_CODES + 1:
        return None
    distinct = pd.unique(flat_cells).astype(float)
    codes = distinct[np.isfinite(distinct)]
    if len(codes) > FEW_CODES or (codes != np.round(codes)).any():
        return None
    return sorted(codes.tolist())
