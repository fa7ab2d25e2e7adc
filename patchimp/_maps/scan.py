"""One pass over the rasters under a map, before any cell is predicted.

It finds the nodata codes and classes that the store's points never met, and sums up the values, so
that a run does not resume on other rasters. It sees every cell, whatever the tiles and `step`.
"""

import zlib
from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from patchimp._core.errors import joined, warn
from patchimp._core.nodata import codes_text, is_usual_code, stray_codes
from patchimp._core.progress import progress_bar
from patchimp._core.scheduler import run_tasks
from patchimp._extraction.classes import codes_met, whole_codes
from patchimp._maps.area import Area
from patchimp._maps.patches import Patches
from patchimp._rasters.nodata import WatchedRaster, apply_codes
from patchimp._rasters.raster import Raster
from patchimp._rasters.warping import with_source
from patchimp._rasters.windows import BOX_BYTES, cut_box

_FAR_OFF = 2**39  # where `Grid.locate` puts a point that has no place on a grid


def scan(
    patches: Patches, area: Area, known: dict[str, Any], progress: bool | None
) -> dict[str, str]:
    """Mask stray codes from now on, and return a checksum of each layer.

    ``known`` has each channel's values in the store, which the models have taken as true.
    """
    stack, searched, classes = patches.layers.stack, patches.layers.searched, patches.layers.classes
    categories = {n: [*own.categories] for n, own in known.items() if hasattr(own, "categories")}
    rows, cols = _reach(patches, area)
    tasks = [
        partial(_look, raster, *box, searched, [*classes, *categories])
        for raster, offset in zip(stack.rasters, stack.offsets, strict=True)
        for box in _boxes(raster, rows - offset[0], cols - offset[1])
    ]
    sums = dict.fromkeys(stack.layers, 0)
    seen: dict[str, set[float]] = defaultdict(set)  # the values that may be nodata codes
    met: dict[str, set[float]] = defaultdict(set)  # the classes

    def receive(position: int, found: Any) -> None:
        for layer, (checksum, values, codes) in found.items():
            sums[layer] += checksum
            seen[layer] |= values
            met[layer] |= codes
        bar.update()

    with progress_bar(len(tasks), "tiles", progress, "Reading") as bar:
        run_tasks(tasks, receive, "scan")
    _warn_of_new_classes(patches, categories, met, strays=_mask_strays(patches, seen, known))
    return {layer: f"{total:x}" for layer, total in sums.items()}


def _reach(patches: Patches, area: Area) -> list[np.ndarray]:
    """The first and last row and column of the patches' grid that the map reads."""
    whole, ends = slice(None), (slice(0, 1), slice(-1, None))
    borders = [area.part(*own) for end in ends for own in ((end, whole), (whole, end))]
    # On another grid the extremes may lie inside, as about a pole.
    inside = area.part(*(slice(None, None, max(len(own) // 64, 1)) for own in area.axes))
    cells = np.hstack([patches.cells(own) for own in (*borders, inside)])
    cells = cells[:, (abs(cells) < _FAR_OFF).all(axis=0)]
    halo = np.array([-(patches.window // 2), (patches.window - 1) // 2])
    return [np.array([own.min(), own.max()] if own.size else [0, 0]) + halo for own in cells]


def _boxes(raster: Raster, rows: np.ndarray, cols: np.ndarray) -> list[tuple[range, range]]:
    grid, most = raster.grid, int(BOX_BYTES / 4 // raster.cell_bytes)
    down = range(max(rows[0], 0), min(rows[1] + 1, grid.height))
    across = range(cols[0], cols[1] + 1)
    if not grid.period:
        across = range(max(across.start, 0), min(across.stop, grid.width))
    width = max(min(len(across), most // raster.block[0]), 1)
    height = max(most // width, 1)
    strips = [down[at : at + height] for at in range(0, len(down), height)]
    return list(product(strips, (across[at : at + width] for at in range(0, len(across), width))))


def _look(
    raster: Raster, rows: range, cols: range, searched: list[str], categorical: list[str]
) -> dict[str, Any]:
    """Each layer's checksum, the values that the search for codes needs, and its classes."""
    seen: dict[str, set[float]] = {layer: set() for layer in raster.layers if layer in searched}
    cells = cut_box(with_source(raster, partial(WatchedRaster, seen=seen)), rows, cols)
    place = zlib.crc32(f"{rows} {cols}".encode())
    return {
        layer: (
            zlib.crc32(np.ascontiguousarray(plane).data, place),
            seen.get(layer, set()),
            codes_met(plane) if layer in categorical else set(),
        )
        for layer, plane in zip(raster.layers, cells, strict=True)
    }


def _mask_strays(
    patches: Patches, seen: dict[str, set[float]], known: dict[str, Any]
) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    classes = patches.layers.classes
    for raster in patches.layers.stack.rasters:
        for layer, coding in zip(raster.layers, raster.codings, strict=True):
            true = np.array(classes.get(layer) or [], np.float32)
            if layer in known:
                true = coding.stored(np.asarray(known[layer], np.float32))
                true = true[~np.isnan(true)]
            if true.size:
                strays = stray_codes([*seen[layer], true.min(), true.max()])
                codes = np.setdiff1d(np.array(strays, np.float32), true[is_usual_code(true)])
                found |= {layer: [float(str(code)) for code in codes]} if codes.size else {}
        apply_codes(raster, dict(found))
    if found:
        warn(
            f"A usual nodata code lies far from all other values in {codes_text(found)}, where the "
            "store has no points. Its cells are taken as missing. Give the code in the `nodata` of "
            f"extract to confirm that, or nodata={{{next(iter(found))!r}: []}} if it is true."
        )
    return found


def _warn_of_new_classes(
    patches: Patches,
    categories: dict[str, list[float]],  # of the layers that are read as categorical columns
    met: dict[str, set[float]],
    strays: dict[str, list[float]],
) -> None:
    for layer, listed in {**patches.layers.classes, **categories}.items():
        expected = np.array([*(listed or ()), *strays.get(layer, ())], np.float32).tolist()
        new = met[layer].difference(expected)
        if layer in categories:
            others, value = [f"{code:.9g}" for code in sorted(new)], "missing in its column"
        else:
            others, value = list(map(str, whole_codes(layer, new))), "0 in all of its channels"
        as_channels = any(f"{layer}_{code}" in patches.channels for code in listed or ())
        if others and (as_channels or layer in categories):
            warn(
                f"Layer {layer!r} also holds the classes {joined(others, 8)}, which the store "
                f"lacks. Their cells are {value}, so the models have learnt little about them."
            )
