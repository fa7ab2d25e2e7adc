"""Cut the windows of a store in parallel, into memory or into scratch files.

Points are cut in bundles of neighbours, so that each chunk of a raster is read about once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from patchimp._core.budgets import CELL_BYTES, TASK_BYTES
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
from patchimp._rasters.stack import StackedRaster

if TYPE_CHECKING:
    from tqdm import tqdm

_STRIP_HEIGHT = 1024  # Bundles follow strips of so many rows of cells, from west to east.


class Bundle(NamedTuple):
    """Neighbouring points, which one task cuts from one raster."""

    store_rows: np.ndarray  # of its points, in order
    grid_rows: np.ndarray
    grid_cols: np.ndarray
    moments: np.ndarray | None


class RasterPiece(NamedTuple):
    """The windows of one raster about one bundle, by their positions in the stack and the plan."""

    raster_number: int
    bundle_number: int

    def file_in(self, scratch: Location) -> Location:
        """Return the scratch file of one raster's windows about one bundle, by their numbers."""
        return scratch.child(f"{self.raster_number}-{self.bundle_number}")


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
        """Group the points into bundles of neighbours, each small enough for one task.

        ``xy`` is (point, 2) in the rasters' CRS. ``moments`` is each point's date as a number, or
        None if no layer is dated.
        """
        rows, cols = layers.stack.grid.locate(*xy.T)  # of each point's cell
        points_along_strips = np.lexsort((cols, rows // _STRIP_HEIGHT))  # rows of the store
        most_bands = max(len(raster.layers) for raster in layers.stack.rasters)
        points_per_bundle = max(1, TASK_BYTES // (CELL_BYTES * most_bands * window**2))
        bundles = []
        for neighbours in np.array_split(
            points_along_strips, math.ceil(len(xy) / points_per_bundle)
        ):
            store_rows = np.sort(neighbours)
            bundle_moments = None if moments is None else moments[store_rows]
            bundles.append(Bundle(store_rows, rows[store_rows], cols[store_rows], bundle_moments))
        return cls(window, bundles)

    @property
    def point_count(self) -> int:
        return sum(len(bundle.store_rows) for bundle in self.bundles)

    def patches_shape(self, layers: Layers) -> tuple[int, int, int, int]:
        """Return the shape (point, channel, row, col) of all the patches."""
        return self.point_count, len(layers.channels), self.window, self.window

    def progress_bar(self, layers: Layers, progress: bool | None, description: str) -> "tqdm":
        """Return a bar that counts one window for each point and layer."""
        window_count = self.point_count * len(layers.stack.layer_names)
        return progress_bar(window_count, "windows", progress, description)


def cut_into_memory(
    layers: Layers, plan: CuttingPlan, progress: bool | None
) -> tuple[Layers, np.ndarray]:
    """Cut all the (point, channel, row, col) patches, and return the layers with them.

    The layers come back with the classes and the stray codes that cutting has shown.
    """
    # Categorical layers come first and wait, as their classes decide the size of the array.
    waiting_windows: dict[RasterPiece, np.ndarray] = {}
    _check_fits(plan.patches_shape(layers))
    with plan.progress_bar(layers, progress, description="Extracting") as bar:
        layers = _cut_categorical(layers, plan, waiting_windows.__setitem__, bar)
        _check_fits(plan.patches_shape(layers))
        patches = np.empty(plan.patches_shape(layers), np.float32)
        raster_channels = layers.raster_channels

        def write(piece: RasterPiece, windows: np.ndarray) -> None:
            """Put one raster's (point, band, row, col) windows about a bundle into the patches."""
            raster_channels[piece.raster_number].write(
                patches, plan.bundles[piece.bundle_number].store_rows, windows
            )

        while waiting_windows:
            write(*waiting_windows.popitem())
        layers = _cut_continuous(layers, plan, write, bar)
    return layers, patches


def cut_into_files(
    layers: Layers, plan: CuttingPlan, scratch: Location, progress: bool | None
) -> Layers:
    """Write each raster's windows about each bundle to a file in ``scratch``.

    Return the layers with the classes and the stray codes that cutting has shown.
    """
    with plan.progress_bar(layers, progress, description="Extracting") as bar:
        layers = _cut_categorical(layers, plan, scratch, bar)
        return _cut_continuous(layers, plan, scratch, bar)


def _check_fits(shape: tuple[int, ...]) -> None:
    """Refuse to hold float32 patches of this shape in memory if there is too little."""
    remedy = "Use extract(..., out='store.zarr') to write them to disk, or a smaller window."
    check_fits(f"Patches shaped {shape}", CELL_BYTES * math.prod(shape), copies=2, remedy=remedy)


def _rasters_holding(layers: Layers, names: set[str]) -> list[int]:
    """Return the positions in the stack of the rasters that hold any of the named layers."""
    rasters = layers.stack.rasters
    return [position for position, raster in enumerate(rasters) if names & set(raster.layers)]


def _cut_categorical(layers: Layers, plan: CuttingPlan, sink: Sink, bar: "tqdm") -> Layers:
    """Cut the rasters that have a categorical layer, and return the layers as now known.

    They gain their stray codes and their classes. The windows go to ``sink``, which is a function
    or a folder.
    """
    positions = _rasters_holding(layers, set(layers.classes))
    layers, class_values = _cut_and_settle_codes(layers, positions, plan, sink, bar)
    classes = {
        layer: _settled_classes(layer, listed, class_values[layer])
        for layer, listed in layers.classes.items()
    }
    return layers._replace(classes=classes)


def _cut_continuous(layers: Layers, plan: CuttingPlan, sink: Sink, bar: "tqdm") -> Layers:
    """Cut the rasters with no categorical layer, and return the layers with their stray codes.

    The windows go to ``sink``, which is a function or a folder.
    """
    categorical_positions = _rasters_holding(layers, set(layers.classes))
    positions = sorted(set(range(len(layers.stack.rasters))).difference(categorical_positions))
    layers, _ = _cut_and_settle_codes(layers, positions, plan, sink, bar)
    return layers


def _cut_and_settle_codes(
    layers: Layers, positions: list[int], plan: CuttingPlan, sink: Sink, bar: "tqdm"
) -> tuple[Layers, dict[str, set[float]]]:
    """Cut the rasters at some positions in the stack, with their stray codes masked.

    Return the layers with those codes, and the values met in each categorical layer. The windows go
    to ``sink``, which is a function or a folder.
    """
    findings = _cut_rasters(layers, positions, plan, sink, bar)
    listed_classes = {layer: codes for layer, codes in layers.classes.items() if codes}
    stray_codes_by_layer = findings.stray_codes(layers.stack, trusted=listed_classes)
    searched_layers = findings.codes_and_extremes.keys()
    layers = layers.with_stray_codes(
        {layer: stray_codes_by_layer.get(layer, []) for layer in searched_layers}
    )
    # Only now is it known which codes are stray, and warping will have blended them.
    second_findings = _cut_rasters(
        layers, _rasters_holding(layers, set(stray_codes_by_layer)), plan, sink, bar=None
    )
    warn_of_stray_codes(stray_codes_by_layer, place="about the points")
    return layers, findings.class_values | second_findings.class_values


def _cut_rasters(
    layers: Layers, positions: list[int], plan: CuttingPlan, sink: Sink, bar: "tqdm | None"
) -> Findings:
    """Cut every bundle from the rasters at some positions in the stack, and sum up what is met.

    A piece is one raster's windows about one bundle. Each goes to ``sink``, which is a function or
    a folder. The findings are the possible nodata codes and the class values among the cells.
    """
    stacked_rasters = layers.stack.stacked_rasters
    pieces = [
        RasterPiece(raster_number, bundle_number)
        for raster_number in positions
        for bundle_number in range(len(plan.bundles))
    ]
    tasks = []
    for piece in pieces:
        stacked = stacked_rasters[piece.raster_number]
        layers_to_search = [layer for layer in stacked.raster.layers if layer not in layers.nodata]
        file = piece.file_in(sink) if isinstance(sink, Location) else None
        bundle, categorical_layers = plan.bundles[piece.bundle_number], list(layers.classes)
        tasks.append(
            partial(
                _cut_piece, stacked, bundle, plan.window, layers_to_search, categorical_layers, file
            )
        )
    findings = Findings()

    def receive(task: int, outcome: tuple[np.ndarray, Findings]) -> None:
        """Take one task's windows and findings, and refuse values that cannot be classes."""
        piece, (windows, piece_findings) = pieces[task], outcome
        findings.add(piece_findings)
        for layer in piece_findings.class_values:
            # A continuous layer is refused at once. A usual code may yet turn out to be missing.
            values = np.array(list(findings.class_values[layer]))
            _checked_codes(layer, layers.classes[layer], set(values[~is_usual_code(values)]))
        if not isinstance(sink, Location):
            sink(piece, windows)
        if bar is not None:
            layer_count = len(stacked_rasters[piece.raster_number].raster.layers)
            bar.update(len(plan.bundles[piece.bundle_number].store_rows) * layer_count)

    run_tasks(tasks, receive, name="cut")
    return findings


def _cut_piece(
    stacked: StackedRaster,
    bundle: Bundle,
    window: int,
    layers_to_search: list[str],
    categorical_layers: list[str],
    file: Location | None,
) -> tuple[np.ndarray | None, Findings]:
    """Cut one raster's (point, band, row, col) windows about a bundle of points.

    Return them, or None if they go to a ``file``. Also return the possible nodata codes that were
    met in ``layers_to_search``, and the values met in ``categorical_layers``.
    """
    search = CodeSearch(layers_to_search)
    windows = stacked.cut_windows(
        bundle.grid_rows, bundle.grid_cols, window, bundle.moments, search
    )
    findings = Findings.of(
        search, stacked.raster.layers, windows.swapaxes(0, 1), categorical_layers
    )
    if file is None:
        return windows, findings
    file.write(np.ascontiguousarray(windows).data, durable=False)
    return None, findings


def _checked_codes(layer: str, listed_classes: list[int] | None, values: set[float]) -> list[int]:
    """Return a layer's values as class codes. They may be many only if its classes are listed."""
    codes = class_codes(layer, values)
    if listed_classes is None:
        check_class_count(layer, len(codes))
    return codes


def _settled_classes(layer: str, listed_classes: list[int] | None, values: set[float]) -> list[int]:
    """Return the classes that the user listed for a layer, or else those among its values."""
    codes_met = _checked_codes(layer, listed_classes, values)
    if listed_classes is None:
        if not codes_met:
            raise PatchimpError(
                f"Categorical layer {layer!r} is missing in every window. Leave it out, or "
                f"give its classes: categorical={{{layer!r}: [1, 2, 3]}}."
            )
        return codes_met
    if unlisted := sorted(set(codes_met) - set(listed_classes)):
        warn(
            f"Layer {layer!r} also holds the classes {listing(unlisted)}, which `categorical` "
            "does not list. Their cells are 0 in all of its channels."
        )
    return listed_classes
