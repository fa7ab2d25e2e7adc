"""Cut the windows of a store in parallel, into memory or into scratch files.

Points are cut in bundles of neighbours, so that each chunk of a raster is read about once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.nodata import is_usual_code
from patchimp._core.progress import progress_bar
from patchimp._core.resources import check_fits
from patchimp._core.scheduler import run_tasks
from patchimp._extraction.classes import check_class_count, class_codes
from patchimp._extraction.findings import Findings, warn_of_stray_codes
from patchimp._extraction.layers import Layers
from patchimp._folders.location import Location
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.stack import PlacedRaster

if TYPE_CHECKING:
    from tqdm import tqdm

_STRIP_HEIGHT = 1024  # Bundles follow strips of so many rows of cells, from west to east.


class Bundle(NamedTuple):
    """Neighbouring points, which one task cuts from one raster."""

    points: np.ndarray  # their positions in the store, in order
    rows: np.ndarray
    cols: np.ndarray
    moments: np.ndarray | None


class RasterPiece(NamedTuple):
    """The windows of one raster about one bundle, by their positions in the stack and the plan."""

    raster: int
    bundle: int

    def file_in(self, scratch: Location) -> Location:
        return scratch.child(f"{self.raster}-{self.bundle}")


# Where each piece's (point, band, row, col) windows go: to a function, or to a file in a folder.
Sink: TypeAlias = Callable[[RasterPiece, np.ndarray], None] | Location


@dataclass(frozen=True)
class CuttingPlan:
    """The side of the windows, and the points in their bundles."""

    window: int
    bundles: list[Bundle]

    @classmethod
    def of(
        cls, layers: Layers, xy: np.ndarray, moments: np.ndarray | None, window: int
    ) -> "CuttingPlan":
        """Plan for (point, 2) coordinates in the rasters' CRS, and their moments if any."""
        rows, cols = layers.stack.grid.locate(*xy.T)
        along_strips = np.lexsort((cols, rows // _STRIP_HEIGHT))
        most_bands = max(len(raster.layers) for raster in layers.stack.rasters)
        points_per_bundle = max(1, TASK_BYTES // (4 * most_bands * window**2))
        bundles = []
        for neighbours in np.array_split(along_strips, math.ceil(len(xy) / points_per_bundle)):
            points = np.sort(neighbours)
            bundle_moments = None if moments is None else moments[points]
            bundles.append(Bundle(points, rows[points], cols[points], bundle_moments))
        return cls(window, bundles)

    @property
    def point_count(self) -> int:
        return sum(len(bundle.points) for bundle in self.bundles)

    def patches_shape(self, layers: Layers) -> tuple[int, int, int, int]:
        return self.point_count, len(layers.channels), self.window, self.window

    def progress_bar(self, layers: Layers, progress: bool | None, description: str) -> "tqdm":
        window_count = self.point_count * len(layers.stack.layers)
        return progress_bar(window_count, "windows", progress, description)


def cut_into_memory(
    layers: Layers, plan: CuttingPlan, progress: bool | None
) -> tuple[Layers, np.ndarray]:
    """Return the layers with their classes and codes settled, and all the patches."""
    # Categorical layers come first and wait, as their classes decide the size of the array.
    waiting: dict[RasterPiece, np.ndarray] = {}
    _check_fits(plan.patches_shape(layers))
    with plan.progress_bar(layers, progress, "Extracting") as bar:
        layers = _cut_categorical(layers, plan, waiting.__setitem__, bar)
        _check_fits(plan.patches_shape(layers))
        patches = np.empty(plan.patches_shape(layers), np.float32)
        raster_channels = layers.raster_channels

        def write(piece: RasterPiece, windows: np.ndarray) -> None:
            raster_channels[piece.raster].write(patches, plan.bundles[piece.bundle].points, windows)

        while waiting:
            write(*waiting.popitem())
        layers = _cut_continuous(layers, plan, write, bar)
    return layers, patches


def cut_into_files(
    layers: Layers, plan: CuttingPlan, scratch: Location, progress: bool | None
) -> Layers:
    """Write each piece to a scratch file, and return the layers with classes and codes settled."""
    with plan.progress_bar(layers, progress, "Extracting") as bar:
        layers = _cut_categorical(layers, plan, scratch, bar)
        return _cut_continuous(layers, plan, scratch, bar)


def _check_fits(shape: tuple[int, ...]) -> None:
    remedy = "Use extract(..., out='store.zarr') to write them to disk, or a smaller window."
    check_fits(f"Patches shaped {shape}", 4 * math.prod(shape), 2, remedy)


def _rasters_holding(layers: Layers, names: set[str]) -> list[int]:
    """Return the positions in the stack of the rasters that hold any of the named layers."""
    rasters = layers.stack.rasters
    return [position for position, raster in enumerate(rasters) if names & set(raster.layers)]


def _cut_categorical(layers: Layers, plan: CuttingPlan, sink: Sink, bar: "tqdm") -> Layers:
    """Cut the rasters that have a categorical layer, and settle their codes and classes."""
    positions = _rasters_holding(layers, set(layers.classes))
    layers, class_values = _cut_and_settle_codes(layers, positions, plan, sink, bar)
    classes = {
        layer: _settled_classes(layer, listed, class_values[layer])
        for layer, listed in layers.classes.items()
    }
    return layers._replace(classes=classes)


def _cut_continuous(layers: Layers, plan: CuttingPlan, sink: Sink, bar: "tqdm") -> Layers:
    """Cut the rasters that have no categorical layer, and settle their codes."""
    categorical = _rasters_holding(layers, set(layers.classes))
    positions = sorted(set(range(len(layers.stack.rasters))).difference(categorical))
    layers, _ = _cut_and_settle_codes(layers, positions, plan, sink, bar)
    return layers


def _cut_and_settle_codes(
    layers: Layers, positions: list[int], plan: CuttingPlan, sink: Sink, bar: "tqdm"
) -> tuple[Layers, dict[str, set[float]]]:
    """Cut the rasters at some positions in the stack, with their stray codes masked.

    Return the layers with those codes, and the values met in each categorical layer.
    """
    findings = _cut_rasters(layers, positions, plan, sink, bar)
    listed_classes = {layer: codes for layer, codes in layers.classes.items() if codes}
    strays = findings.stray_codes(layers.stack, trusted=listed_classes)
    layers = layers.with_stray_codes({layer: strays.get(layer, []) for layer in findings.numbers})
    # Only now is it known which codes are stray, and warping will have blended them.
    second_findings = _cut_rasters(layers, _rasters_holding(layers, set(strays)), plan, sink, None)
    warn_of_stray_codes(strays, "about the points")
    return layers, findings.class_values | second_findings.class_values


def _cut_rasters(
    layers: Layers, positions: list[int], plan: CuttingPlan, sink: Sink, bar: "tqdm | None"
) -> Findings:
    """Cut every bundle from the rasters at some positions in the stack, and sum up what is met."""
    placed_rasters = layers.stack.placed_rasters
    pieces = [
        RasterPiece(raster, bundle) for raster in positions for bundle in range(len(plan.bundles))
    ]
    tasks = []
    for piece in pieces:
        placed = placed_rasters[piece.raster]
        searched = [layer for layer in placed.raster.layers if layer not in layers.nodata]
        file = piece.file_in(sink) if isinstance(sink, Location) else None
        bundle, categorical = plan.bundles[piece.bundle], list(layers.classes)
        tasks.append(partial(_cut_piece, placed, bundle, plan.window, searched, categorical, file))
    findings = Findings()

    def receive(task: int, outcome: tuple[np.ndarray, Findings]) -> None:
        piece, (windows, piece_findings) = pieces[task], outcome
        findings.add(piece_findings)
        for layer in piece_findings.class_values:
            # A continuous layer is refused at once. A usual code may yet turn out to be missing.
            values = np.array(list(findings.class_values[layer]))
            _checked_codes(layer, layers.classes[layer], set(values[~is_usual_code(values)]))
        if not isinstance(sink, Location):
            sink(piece, windows)
        if bar is not None:
            layer_count = len(placed_rasters[piece.raster].raster.layers)
            bar.update(len(plan.bundles[piece.bundle].points) * layer_count)

    run_tasks(tasks, receive, "cut")
    return findings


def _cut_piece(
    placed: PlacedRaster,
    bundle: Bundle,
    window: int,
    searched: list[str],
    categorical: list[str],
    file: Location | None,
) -> tuple[np.ndarray | None, Findings]:
    """Return a piece's windows, or None if they go to a ``file``, and what was met in them."""
    search = CodeSearch(searched)
    windows = placed.cut_windows(bundle.rows, bundle.cols, window, bundle.moments, search)
    findings = Findings.of(search, placed.raster.layers, windows.swapaxes(0, 1), categorical)
    if file is None:
        return windows, findings
    file.write(np.ascontiguousarray(windows).data, durable=False)
    return None, findings


def _checked_codes(layer: str, listed: list[int] | None, values: set[float]) -> list[int]:
    """Return a layer's values as class codes. They may be many only if its classes are listed."""
    codes = class_codes(layer, values)
    if listed is None:
        check_class_count(layer, len(codes))
    return codes


def _settled_classes(layer: str, listed: list[int] | None, values: set[float]) -> list[int]:
    """Return the classes that the user listed for a layer, or else those among its values."""
    codes_met = _checked_codes(layer, listed, values)
    if listed is None:
        if not codes_met:
            raise PatchimpError(
                f"Categorical layer {layer!r} is missing in every window. Leave it out, or "
                f"give its classes: categorical={{{layer!r}: [1, 2, 3]}}."
            )
        return codes_met
    if unlisted := sorted(set(codes_met) - set(listed)):
        warn(
            f"Layer {layer!r} also holds the classes {listing(unlisted)}, which `categorical` "
            "does not list. Their cells are 0 in all of its channels."
        )
    return listed
