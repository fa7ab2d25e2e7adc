"""Count what each channel of some patches holds, a chunk at a time."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.lazy import is_lazy

FEW_CODES = 50
_SAMPLE = 1000  # points, which are enough to show how a layer changes from cell to cell
_DIGESTS = 2**52  # which any reader of JSON keeps whole
_REMEMBERED = "patchimp_tallies"


@dataclass(frozen=True)
class Tally:
    """One channel's counts. Those of two sets of points add up."""

    incomplete: int
    """Windows with a missing cell."""
    missing_centres: int
    low: float | None
    high: float | None
    codes: list[float] | None
    """Its values, if they are whole numbers and few."""
    changes: int = 0
    """Of such values: how often neighbouring cells differ."""
    unit_changes: int = 0
    """How often they differ by 1, as a rounded quantity mostly does."""
    digest: int = 0
    """Equal for channels that agree at every point. It is 0 if it can say nothing."""

    def __add__(self, other: "Tally") -> "Tally":
        ends = [end for end in (self.low, self.high, other.low, other.high) if end is not None]
        codes = None if self.codes is None or other.codes is None else {*self.codes, *other.codes}
        return Tally(
            self.incomplete + other.incomplete,
            self.missing_centres + other.missing_centres,
            min(ends, default=None),
            max(ends, default=None),
            sorted(codes) if codes is not None and len(codes) <= FEW_CODES else None,
            self.changes + other.changes,
            self.unit_changes + other.unit_changes,
            (self.digest + other.digest) % _DIGESTS,
        )


def count(patches: np.ndarray, start: int = 0) -> list[Tally]:
    """The tally of each channel of (point, channel, row, col), from the point at ``start`` on."""
    cells = patches.reshape(*patches.shape[:2], -1)
    centres = patches[:, :, patches.shape[2] // 2, patches.shape[3] // 2].astype(float)
    # Over points first, which runs along whole rows of memory.
    lows, highs = (end(end(cells, axis=0), axis=1).astype(float) for end in (np.min, np.max))
    incomplete = np.zeros(len(lows), int)
    for channel in np.flatnonzero(~np.isfinite(lows) | ~np.isfinite(highs)):
        known = np.isfinite(cells[:, channel])
        incomplete[channel] = (~known.all(axis=1)).sum()
        values = cells[:, channel][known]
        lows[channel], highs[channel] = (
            (values.min(), values.max()) if values.size else (np.nan,) * 2
        )
    missing = ~np.isfinite(centres)
    is_whole = ((centres == np.round(centres)) | missing).all(axis=0)
    digests, sample = _digests(cells, centres, start), patches[: max(_SAMPLE - start, 0)]
    return [
        Tally(
            int(incomplete[channel]),
            int(missing[:, channel].sum()),
            None if np.isnan(lows[channel]) else float(lows[channel]),
            None if np.isnan(highs[channel]) else float(highs[channel]),
            codes := _codes(cells[:, channel]) if is_whole[channel] else None,
            *(_changes(sample[:, channel]) if len(sample) and len(codes or ()) > 2 else (0, 0)),
            int(digests[channel]),
        )
        for channel in range(len(lows))
    ]


def total(parts: Iterable[list[Tally]]) -> list[Tally]:
    return [reduce(Tally.__add__, tallies) for tallies in zip(*parts, strict=True)]


def tallies_of(variable: xr.Variable) -> list[Tally]:
    """An array's tallies: those taken at extraction if it is unchanged, else counted now."""
    data = variable.data
    step = max(1, (16 << 20) * len(data) // max(data.nbytes, 1))
    if not is_lazy(data):
        return total(
            count(data[start : start + step], start) for start in range(0, len(data), step)
        )
    name, remembered = variable.encoding.get(_REMEMBERED, (None, None))
    if name == data.name:  # Any subsetting or arithmetic gives a dask array another name.
        return [Tally(**tally) for tally in remembered]
    import dask

    blocks = data.rechunk((step, -1, -1, -1)).to_delayed().ravel()
    return total(dask.compute(*map(dask.delayed(count), blocks, range(0, len(data), step))))


def as_json(tallies: list[Tally]) -> list[dict[str, Any]]:
    return [asdict(tally) for tally in tallies]


def remember(store: xr.Dataset, name: str, tallies: list[dict[str, Any]]) -> None:
    """Attach saved tallies to an array that has just been opened."""
    if name in store.variables:
        variable = store.variables[name]
        variable.encoding[_REMEMBERED] = (variable.data.name, tallies)


def _changes(patches: np.ndarray) -> tuple[int, int]:
    _, height, width = patches.shape
    cross = patches[:, height // 2], patches[:, :, width // 2]
    steps = abs(np.hstack([np.diff(line.astype(np.float32)) for line in cross]))
    return int((steps > 0).sum()), int((steps == 1).sum())


def _digests(cells: np.ndarray, centres: np.ndarray, start: int) -> np.ndarray:
    """From three cells of each window, weighted by its position so that any chunks add up."""
    sample = np.stack([cells[..., 0], centres, cells[..., -1]], axis=1).astype(np.float32)
    bits = np.where(np.isnan(sample), 0, sample + 0).view(np.uint32).astype(np.uint64)
    weights = pd.util.hash_array(np.arange(3 * start, 3 * (start + len(cells))) + 1)
    return np.asarray(weights @ bits.reshape(len(weights), -1)) % _DIGESTS


def _codes(cells: np.ndarray) -> list[float] | None:
    values = cells.ravel()
    if len(pd.unique(values[:2000])) > FEW_CODES + 1:  # Most layers can be ruled out early.
        return None
    codes = pd.unique(values).astype(float)
    codes = codes[np.isfinite(codes)]
    is_few = len(codes) <= FEW_CODES and (codes == np.round(codes)).all()
    return sorted(codes.tolist()) if is_few else None
