"""A map as a job of the engine: each tile is one task, and one region of the result."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import listing, warn
from patchimp._core.lazy import read_here
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.fingerprint import (
    Fingerprint,
    models_fingerprint,
)
from patchimp._engine.graph import Progress, TaskGraph
from patchimp._engine.job import Attempt, Job, Plan, RegionTasks, Values, Workplace
from patchimp._engine.schema import Region
from patchimp._engine.shipment import Shipment
from patchimp._maps.applicability import Assessor
from patchimp._maps.error import MapError
from patchimp._maps.explainer import Attributor, Explainer
from patchimp._maps.patches import ONE_READ_BYTES
from patchimp._maps.plan import MapCall
from patchimp._maps.tiles import CellMapper, TileWork, checkpoint_name
from patchimp._methods.result import run_attributes, shared_coordinates

_TILE_BYTES = BATCH_BYTES  # of a tile's results
_WORK_IN_A_TILE = 32 << 30  # bytes of input that pass through the models, a stand-in for time
_FEWEST_TILES = 16
_MOST_TILES = 20_000
_FEWEST_CELLS_IN_A_TILE = 256
_STRIP_RATIO = 16  # of a chunk's width to its height, from which a file is read in strips


@dataclass(frozen=True)
class Approach:
    """How a map attributes its cells: against a background, or against their own past."""

    attributor: Attributor
    is_exact: bool
    error: MapError
    mean_prediction: np.ndarray | None  # (output,), of the background
    attributes: dict[str, object]  # for the map
    fingerprint: Fingerprint
    fitted_to: str | None = None  # such as "2 gradients", if the values are fitted
    is_cut: bool = False  # whether the deepest splits of some trees are left out


class MapJob(Job):
    scheme = 7

    def __init__(
        self,
        call: MapCall,
        checksums: dict[str, str],
        approach: Approach,
        assessor: Assessor | None,
    ) -> None:
        """Make the job from what `prepare_map` found.

        ``approach`` is the chosen attributor with its error, and ``assessor`` judges applicability.
        ``checksums`` are those of the layers. The ``schema`` declares the result's variables.
        """
        self.call = call
        self.checksums = checksums
        self.approach = approach
        self.schema = call.schema
        explainer = Explainer(call.models, call.witness)
        self.mapper = CellMapper(
            explainer, approach.attributor, approach.error, approach.mean_prediction, assessor
        )

    def plan(self, scheduler: Scheduler, checkpoints: bool) -> Plan:
        """Choose the shape of the tiles, which depends on neither argument."""
        height, width = tile_shape(self.call, self.mapper.attributor.draws)
        return Plan({"y": height, "x": width})

    def attempt(self, workplace: Workplace) -> Attempt:
        """Start one try at the map, with the scheduler and the files of ``workplace``."""
        return _MapAttempt(self, workplace)

    def fingerprint(self) -> Fingerprint:
        """Describe the settings, models and cells, so that only the same map resumes.

        ``approach`` is the chosen attributor, and the ``assessor`` judges applicability.
        """
        area = self.call.area
        fingerprint = {f"setting/{name}": value for name, value in self.call.settings().items()}
        fingerprint |= models_fingerprint(self.call.models.runners)
        fingerprint |= self.approach.fingerprint
        if self.mapper.assessor is not None:
            fingerprint |= self.mapper.assessor.fingerprint
        return fingerprint | {
            "setting/step": area.rows.step,
            "setting/mask": None if area.mask is None else area.mask.checksum,
            "area": [area.affine, len(area.rows), len(area.cols), area.grid.crs],
        }

    def result(self, values: Values, notes: Sequence[object] | None) -> xr.Dataset:
        """Make the map's Dataset of its variables' ``values``, with its grid and its errors.

        ``approach`` is the chosen attributor, with its error and the background's mean prediction.
        A map's tasks leave no ``notes``.
        """
        import rioxarray  # noqa: F401  (it registers the `rio` accessor)
        from rasterio import Affine

        question, area = self.call.models.question, self.call.area
        coords = shared_coordinates(question) | area.coordinates()
        if self.approach.mean_prediction is not None:
            coords["mean_prediction"] = self._by_output(self.approach.mean_prediction)
        grid = xr.Dataset(coords=coords).rio.write_transform(Affine(*area.affine))
        if area.grid.crs is not None:
            grid = grid.rio.write_crs(area.grid.crs).rio.write_coordinate_system()
        variables = {name: (self.schema.dims(name), array) for name, array in values.items()}
        errors = self.approach.error.by_feature.T.astype(np.float32)
        variables["attribution_error"] = self._by_output(errors, "feature")
        return xr.Dataset(variables, grid.coords, self._attributes())

    def _by_output(self, values: np.ndarray, *dims: str) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the (dimensions, values) of an (output, *dims) variable, for xarray.

        A single output has no dimension.
        """
        output_dims = self.call.models.question.by_output
        return (*output_dims, *dims), values if output_dims else values[0]

    def _attributes(self) -> dict[str, object]:
        """Return the attributes that say how the map was made.

        ``approach`` is the chosen attributor. It ``is_cut`` if deep splits of trees are left out,
        and ``fitted_to`` says in words what a formula was fitted to, if one was.
        """
        question, approach = self.call.models.question, self.approach
        has_draws = not (approach.is_exact or approach.is_cut or approach.fitted_to)
        draws = approach.attributor.draws if has_draws else 0
        title = replace(self.call.method, draws=None).describe(ranked_by=None)
        effort = f"{draws} draws" if draws else "exact"
        if approach.fitted_to:
            effort = f"fitted to {approach.fitted_to}"
        if approach.is_cut:
            effort = "from cut trees"
        routes = {bound.name: question.route_name(n) for n, bound in enumerate(question.models)}
        attributes = run_attributes(question) | {
            "method": f"{title}, {effort}, ranked by {question.ranked_by}",
            "settings": json.dumps(self.call.settings() | {"draws": draws}),
            "error": approach.error.relative,
            "model_space": question.models[0].scale.name or "none",
            "layers": json.dumps(self.call.covariates.layers),
            "routes": json.dumps(routes),
        }
        if approach.fitted_to:
            attributes["fitted_to"] = approach.fitted_to
        if self.mapper.assessor is not None:
            attributes |= self.mapper.assessor.attributes()
        return attributes | approach.attributes


def tile_shape(call: MapCall, draws: int) -> tuple[int, int]:
    """Choose the tiles' height and width, whatever the workers, as a run may resume with others."""
    rasters = call.covariates.patch_cutters[0].layers.stack.rasters
    in_strips = False
    for raster in rasters:
        chunk_height, chunk_width = raster.chunk_shape
        is_whole_rows = chunk_width == raster.grid.width
        in_strips |= is_whole_rows and chunk_width > _STRIP_RATIO * chunk_height
    return call.area.tile_shape(_cells_in_a_tile(call, draws), in_strips)


def _cells_in_a_tile(call: MapCall, draws: int) -> int:
    """Choose how many cells a tile has, within limits on a task's time, reading and results."""
    area, models = call.area, call.models
    input_bytes = sum(bound.inputs.row_bytes for bound in models.question.models)
    input_bytes_predicted_per_cell = models.predictions_for_a_row(draws) * input_bytes
    most_for_time = min(
        _WORK_IN_A_TILE // input_bytes_predicted_per_cell, area.size // _FEWEST_TILES
    )
    cell_bytes = call.covariates.patch_cutters[0].cell_bytes
    most_for_reading = ONE_READ_BYTES // (2 * cell_bytes * area.rows.step**2)
    most_for_results = _TILE_BYTES * area.size // call.schema.large_bytes
    fewest = max(area.size // _MOST_TILES, _FEWEST_CELLS_IN_A_TILE)
    cells = max(min(most_for_time, most_for_reading), fewest)
    return max(min(cells, most_for_results), 1)


class _MapAttempt(Attempt):
    def __init__(self, job: MapJob, workplace: Workplace) -> None:
        """Pack what the tiles' tasks share, and list the regions and those already written.

        ``workplace`` has the scheduler, the tiles' shape, the writer of regions and any run's
        files.
        """
        self._job = job
        self._workplace = workplace
        call, files = job.call, workplace.files
        work = TileWork(call.covariates, job.mapper, call.area, job.schema, workplace.writer, files)
        self.shipment = Shipment(work)
        self._regions = job.schema.regions(workplace.plan.chunks)
        self._checkpoints = set() if files is None else files.whole_checkpoints()

    def data_fingerprint(self) -> Fingerprint:
        """Return each layer's checksum, so that a run does not resume on other rasters."""
        return {f"layer/{name}": checksum for name, checksum in self._job.checksums.items()}

    def changes_to_kept_work(self, finished: xr.Dataset | None) -> list[str]:
        """Predict every kept cell again, and name the models if their predictions have changed.

        A model may have changed only far from the points. ``finished`` is the whole earlier map, if
        there is one.
        """
        kept = [region for region in self._regions if finished is not None or self._is_kept(region)]
        graph = self._graph(Progress("Checking", "cells"), len(kept))
        tasks = [
            graph.add(TileWork.repeats_kept_tile, region, work=self._size(region))
            for region in kept
        ]
        if all(graph.compute(tasks)):
            return []
        names = [bound.name for bound in self._job.call.models.question.models]
        whose = "model" if len(names) == 1 else "one of the models"
        return [f"the predictions of {whose} {listing(names)}"]

    def region_tasks(self) -> RegionTasks:
        """Make a task for each tile that an earlier attempt has not written."""
        pending = [region for region in self._regions if not self._is_kept(region)]
        cells_done = self._job.call.area.size - sum(map(self._size, pending))
        graph = self._graph(Progress("Predicting", "cells", cells_done), len(pending))
        tasks = [
            graph.add(TileWork.map_tile, region, work=self._size(region)) for region in pending
        ]
        return RegionTasks(graph, pending, tasks)

    def _is_kept(self, region: Region) -> bool:
        """Tell whether an earlier attempt has written this region's tile."""
        return checkpoint_name(region) in self._checkpoints

    def _size(self, region: Region) -> int:
        """Count the cells of a region."""
        return self._job.call.area.part(region["y"], region["x"]).size

    def _graph(self, progress: Progress, task_count: int) -> TaskGraph:
        """Start a graph for so many tiles' tasks.

        Models take turns if they cannot predict on several threads at once. A lazy map is computed
        later by the user, who chooses its scheduler.
        """
        scheduler = self._workplace.scheduler
        takes_turns = self._job.call.models.question.takes_turns
        if not self._workplace.is_lazy:
            scheduler = scheduler.for_models(takes_turns)
        may_run_alone = takes_turns or task_count == 1
        return TaskGraph(self.shipment, scheduler, progress, may_run_alone)


def warn_of_blanks(maps: xr.Dataset) -> None:
    """Count the blank cells at which the rasters have values, as they would pass for holes."""
    layers = json.loads(maps.attrs["layers"])
    missing_layer = maps["missing_layer"].data
    gap_counts, _ = np.histogram(missing_layer, np.arange(len(layers) + 1))
    gap_counts, refused_count = read_here(gap_counts, maps["unpredicted"].data.sum())
    sentences = []
    if refused_count:
        sentences.append(
            f"{refused_count:,} of the map's {missing_layer.size:,} cells are blank although the "
            "rasters give all their inputs, as a model refuses them or has no finite prediction "
            "there. The variable `unpredicted` marks them. Look for values that the store's points "
            "lack, such as a new class or a negative number under a logarithm."
        )
    if gap_counts.any():
        most_first = np.argsort(-gap_counts, kind="stable")[: np.count_nonzero(gap_counts)]
        sentences.append(
            f"{gap_counts.sum():,} of the map's {missing_layer.size:,} cells are blank for a gap "
            f"in {listing(np.take(layers, most_first))}, which no training point had or which a "
            "model refuses. The variable `missing_layer` marks them."
        )
    if sentences:
        warn(" ".join(sentences))
