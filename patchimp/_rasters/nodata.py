"""Nodata codes that the files do not settle: those the user gives, and those found in the cells."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.nodata import is_usual_code, listed_codes
from patchimp._rasters.raster import Raster, ReadCells

# Each layer's codes beyond its file's own; None where even those are to be kept as values.
Codes: TypeAlias = dict[str, list[float] | None]

_CONTEXT = 16  # cells


def given_codes(nodata: Any, rasters: Sequence[Raster]) -> Codes:
    """Check the ``nodata`` argument. The layers that it leaves out are to be searched."""
    codings = {n: c for r in rasters for n, c in zip(r.layers, r.codings, strict=True)}
    if isinstance(nodata, str) and nodata == "auto":
        return {}
    if isinstance(nodata, Mapping):
        for layer in nodata:
            if layer not in codings:
                raise unknown("layer in `nodata`", layer, codings)
        listed = {layer: None if c is None else _finite_codes(c) for layer, c in nodata.items()}
        return {n: (c or None) if codings[n].is_inherited else c for n, c in listed.items()}
    if nodata is None:
        return {layer: None if coding.is_inherited else [] for layer, coding in codings.items()}
    codes = _finite_codes(nodata)
    # A code meant for all layers does not say whether another, inherited one still holds.
    return {
        layer: codes
        for layer, coding in codings.items()
        if not coding.is_inherited or set(coding.nodata) <= set(codes)
    }


def apply_codes(raster: Raster, codes: Codes) -> None:
    """Make a raster read with these codes from now on."""
    for band, (layer, coding) in enumerate(zip(raster.layers, raster.codings, strict=True)):
        if layer in codes:
            given = codes[layer]
            if given is None or coding.is_inherited:
                coding = coding._replace(nodata=(), is_inherited=False)
            raster.codings[band] = coding.with_codes(given or [])
        elif coding.is_inherited:
            raise PatchimpError(
                f"Layer {layer!r} carries the nodata code {listing(coding.nodata)}, but is not as "
                "it was read from a file, so its missing cells may have been mixed into others, "
                "and true values may equal the code. Mask its source before computing: open it "
                "with mask_and_scale=True, or use .where(source != code).drop_attrs(deep=False). "
                f"If it is right as it stands, pass nodata={{{layer!r}: None}} to keep every "
                f"value, or nodata={{{layer!r}: {coding.nodata[0]:.10g}}} to mask that code."
            )


class WatchedRaster(Raster):
    """A raster that notes, of each band read, all that `stray_codes` needs to know."""

    def __init__(self, raster: Raster, seen: dict[str, set[float]]) -> None:
        self.label, self.layers, self.codings = raster.label, raster.layers, raster.codings
        self.grid, self.block, self.cell_bytes = raster.grid, raster.block, raster.cell_bytes
        self._raster, self._seen = raster, seen
        # Between these, a band's values have nothing new to tell.
        self._lows = np.array([np.inf if layer in seen else -np.inf for layer in self.layers])
        self._highs = -self._lows

    @contextmanager
    def open(self) -> Iterator[ReadCells]:
        with self._raster.open() as read:
            yield partial(self._read, read)

    def _read(self, read: ReadCells, rows: slice, cols: slice) -> np.ndarray:
        cells = read(rows, cols)
        if self._note(cells) and min(cells.shape[1:]) < _CONTEXT:
            # A true 999 would look far from the others if its neighbours were not among them.
            self._note(read(_widened(rows, self.grid.height), _widened(cols, self.grid.width)))
        return cells

    def _note(self, cells: np.ndarray) -> bool:
        """Keep the extremes, and the codes beyond the other values. True if a code is new."""
        has_codes = False
        lows, highs = np.fmin.reduce(cells, (1, 2)), np.fmax.reduce(cells, (1, 2))
        for band in np.flatnonzero((lows < self._lows) | (highs > self._highs)):
            stored, seen = self.codings[band].stored, self._seen[self.layers[band]]
            values = np.array([lows[band], highs[band]])
            if is_usual_code(stored(values)).any():
                values = pd.unique(cells[band].ravel())
                is_code = is_usual_code(stored(values))
                codes = stored(values[is_code]).tolist()
                has_codes |= not seen.issuperset(codes)
                seen.update(codes)
                values = values[~is_code & ~np.isnan(values)]
            if values.size:
                self._lows[band] = min(self._lows[band], values.min())
                self._highs[band] = max(self._highs[band], values.max())
                seen.update(stored(np.array([values.min(), values.max()])).tolist())
        return has_codes


def _widened(cells: slice, size: int) -> slice:
    return slice(max(cells.start - _CONTEXT, 0), min(cells.stop + _CONTEXT, size))


def _finite_codes(codes: Any) -> list[float]:
    """A cell of NaN or infinity is missing anyway."""
    return [code for code in listed_codes(codes) if np.isfinite(code)]
