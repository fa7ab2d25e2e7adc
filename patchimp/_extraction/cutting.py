"""Cut a stack's patches in parallel, into memory or into scratch files.

Points are cut in slabs of neighbours, so that each block of a raster is read about once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.nodata import codes_text, is_usual_code, stray_codes
from patchimp._core.progress import progress_bar
from patchimp._core.resources import check_fits
from patchimp._core.scheduler import run_tasks
from patchimp._extraction.classes import (
    check_class_count,
    codes_met,
    layer_channels,
    place_channels,
    whole_codes,
)
from patchimp._extraction.layers import Layers
from patchimp._folders.location import Location
from patchimp._rasters.arrays import ArrayRaster
from patchimp._rasters.dates import latest_steps
from patchimp._rasters.grid import Grid
from patchimp._rasters.nodata import WatchedRaster, apply_codes
from patchimp._rasters.raster import Raster
from patchimp._rasters.warping import with_source
from patchimp._rasters.windows import cut_windows

TASK_BYTES = 64 << 20
_NEIGHBOURHOOD = 1024  # cells

# Receives a raster's number, a slab's number and its windows, which are None if on disk.
Keep = Callable[[int, int, Any], None]


@dataclass(frozen=True)
class ChannelSpan:
    """Where one raster's channels go in the store, and the classes of each of its layers."""

    channels: slice
    codes: list[list[int] | None]


class Cutter:
    """Cuts every raster about every point, and settles the layers' classes and nodata codes."""

    def __init__(self, layers: Layers, xy: Any, when: np.ndarray | None, window: int) -> None:
        self.layers, self.window, self._when = layers, window, when
        self.stack, self.classes, self.nodata = layers.stack, layers.classes, layers.nodata
        self.window_count = len(xy) * len(self.stack.layers)
        rows, cols = self.stack.grid.locate(*xy.T)
        order = np.lexsort((cols, rows // _NEIGHBOURHOOD))
        bands = max(len(raster.layers) for raster in self.stack.rasters)
        count = math.ceil(len(xy) / max(1, TASK_BYTES // (4 * bands * window**2)))
        self.slabs = [np.sort(slab) for slab in np.array_split(order, count)]
        self._cells = [np.array([rows[slab], cols[slab]]) for slab in self.slabs]
        self._met: dict[str, set[float]] = defaultdict(set)
        self._seen: dict[str, set[float]] = defaultdict(set)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        channels = layer_channels(self.stack.layers, self.classes)
        return sum(map(len, self.slabs)), len(channels), self.window, self.window

    def cut(
        self, bar: Any, categorical: bool, keep: Keep | None = None, scratch: Any = None
    ) -> None:
        """Cut the rasters that have a categorical layer, or the others."""
        numbers = [
            number
            for number, raster in enumerate(self.stack.rasters)
            if categorical == any(layer in self.classes for layer in raster.layers)
        ]
        self._run(numbers, keep, scratch, bar.update)
        # Only now is it known which codes are stray, and warping will have blended them.
        self._run(self._mask_strays(numbers), keep, scratch, lambda _: None)
        if categorical:
            self._settle_classes()

    def _run(self, numbers: list[int], keep: Keep | None, scratch: Any, advance: Any) -> None:
        jobs = [(number, slab) for number in numbers for slab in range(len(self.slabs))]

        def receive(position: int, result: Any) -> None:
            (number, slab), (windows, met, seen) = jobs[position], result
            for layer, values in seen.items():
                self._seen[layer] |= values
            for layer, values in met.items():
                self._met[layer] |= values
                so_far = np.array([*self._met[layer]])
                self._class_codes(layer, so_far[~is_usual_code(so_far)].tolist())
            if keep:
                keep(number, slab, windows)
            advance(len(self.slabs[slab]) * len(self.stack.rasters[number].layers))

        run_tasks([self._task(*job, scratch) for job in jobs], receive, "cut")

    def _mask_strays(self, numbers: list[int]) -> list[int]:
        """Settle these rasters' nodata codes, and return those that must be cut again."""
        again = []
        found: dict[str, list[float]] = {}
        for number in numbers:
            raster = self.stack.rasters[number]
            for layer in raster.layers:
                if layer not in self.nodata:
                    values = self._seen[layer] - set(self.classes.get(layer) or ())
                    codes = [float(str(np.float32(code))) for code in stray_codes([*values])]
                    self.nodata[layer] = codes
                    found |= {layer: codes} if codes else {}
            if found.keys() & set(raster.layers):
                apply_codes(raster, dict(found))
                again.append(number)
        for layer in found:
            self._met.pop(layer, None)
        if found:
            warn(
                f"A usual nodata code lies far from all other values in {codes_text(found)}. Its "
                "cells are taken as missing. Give the code in `nodata` to confirm that, or pass "
                f"nodata={{{next(iter(found))!r}: []}} if it is a true value."
            )
        return again

    def spans(self) -> list[ChannelSpan]:
        spans, start = [], 0
        for raster in self.stack.rasters:
            stop = start + len(layer_channels(raster.layers, self.classes))
            spans.append(
                ChannelSpan(slice(start, stop), [self.classes.get(n) for n in raster.layers])
            )
            start = stop
        return spans

    def _task(self, number: int, slab: int, scratch: Location | None) -> Callable[[], Any]:
        raster = self.stack.rasters[number]
        steps = None
        if raster.steps is not None and self._when is not None:
            steps = latest_steps(raster.steps, self._when[self.slabs[slab]])
        return partial(
            _cut_slab,
            raster,
            self._cells[slab],
            self.stack.offsets[number],
            self.window,
            steps,
            searched=[layer for layer in raster.layers if layer not in self.nodata],
            frame=self.stack.grid if self.stack.is_framed else None,
            categorical=[layer for layer in raster.layers if layer in self.classes],
            file=scratch and scratch_file(scratch, number, slab),
        )

    def _class_codes(self, layer: str, values: Collection[float]) -> list[int]:
        codes = whole_codes(layer, values)
        if self.classes[layer] is None:
            check_class_count(layer, len(codes))
        return codes

    def _settle_classes(self) -> None:
        for layer, listed in self.classes.items():
            met = self._class_codes(layer, self._met[layer])
            if listed is None and not met:
                raise PatchimpError(
                    f"Categorical layer {layer!r} is missing in every window. Leave it out, or "
                    f"give its classes: categorical={{{layer!r}: [1, 2, 3]}}."
                )
            if listed is None:
                self.classes[layer] = met
            elif others := sorted(set(met) - set(listed)):
                warn(
                    f"Layer {layer!r} also holds the classes {listing(others)}, which "
                    "`categorical` does not list. Their cells are 0 in all of its channels."
                )


def cut_into_memory(cutter: Cutter, progress: bool | None) -> np.ndarray:
    """The patches as one array. Categorical layers come first, as they decide its size."""
    waiting: dict[tuple[int, int], np.ndarray] = {}

    def wait(number: int, slab: int, windows: np.ndarray) -> None:
        waiting[number, slab] = windows

    def place(number: int, slab: int, windows: np.ndarray) -> None:
        span = spans[number]
        place_channels(patches[:, span.channels], cutter.slabs[slab], windows, span.codes)

    _check_fits(cutter.shape)
    with progress_bar(cutter.window_count, "windows", progress, "Extracting") as bar:
        cutter.cut(bar, categorical=True, keep=wait)
        _check_fits(cutter.shape)
        patches, spans = np.empty(cutter.shape, np.float32), cutter.spans()
        while waiting:
            (number, slab), windows = waiting.popitem()
            place(number, slab, windows)
        cutter.cut(bar, categorical=False, keep=place)
    return patches


def _check_fits(shape: tuple[int, ...]) -> None:
    remedy = "Use extract(..., out='store.zarr') to write them to disk, or a smaller window."
    check_fits(f"Patches shaped {shape}", 4 * math.prod(shape), 2, remedy)


def _cut_slab(
    raster: Raster,
    cells: np.ndarray,
    offset: tuple[int, int],
    window: int,
    steps: np.ndarray | None,
    searched: list[str],
    frame: Grid | None,
    categorical: list[str],
    file: Location | None,
) -> tuple[np.ndarray | None, dict[str, set[float]], dict[str, set[float]]]:
    rows, cols = cells
    seen: dict[str, set[float]] = {layer: set() for layer in searched}

    def cut(raster: Raster, chosen: Any) -> np.ndarray:
        watched = with_source(raster, partial(WatchedRaster, seen=seen)) if seen else raster
        return cut_windows(watched, rows[chosen] - offset[0], cols[chosen] - offset[1], window)

    if steps is None:
        windows = cut(raster, slice(None))
    else:
        windows = np.full((len(rows), len(raster.layers), window, window), np.nan, np.float32)
        for step in np.unique(steps[steps >= 0]):
            one_step = with_source(raster, partial(ArrayRaster.at, step=int(step)))
            windows[steps == step] = cut(one_step, steps == step)
    if frame is not None:
        reach = np.arange(window) - window // 2
        inside = frame.holds((rows[:, None] + reach)[..., None], (cols[:, None] + reach)[:, None])
        np.copyto(windows, np.nan, where=~inside[:, None])
    met = {layer: codes_met(windows[:, raster.layers.index(layer)]) for layer in categorical}
    if file is None:
        return windows, met, seen
    file.write(np.ascontiguousarray(windows).data, durable=False)
    return None, met, seen


def scratch_file(scratch: Location, raster: int, slab: int) -> Location:
    return scratch.child(f"{raster}-{slab}")
