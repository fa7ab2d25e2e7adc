"""A map as a job of the engine: each tile is one task, and one region of the result."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.errors import warn
from patchimp._core.lazy import read_here
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.fingerprint import (
    Fingerprint,
    column_digest,
    models_fingerprint,
    predictions_fingerprint,
)
from patchimp._engine.checkpoint.run_files import RunFiles
from patchimp._engine.graph import Progress, TaskGraph
from patchimp._engine.job import (
    Attempt,
    Job,
    Piece,
    Plan,
    RegionTasks,
    RegionWriter,
    Values,
    Workplace,
)
from patchimp._engine.schema import Region, Schema
from patchimp._engine.shipment import Shipment
from patchimp._inputs.pool import Pool, Tick
from patchimp._maps.area import Area
from patchimp._maps.covariates import Covariates
from patchimp._maps.explainer import FIRST_UNIT, Explainer
from patchimp._maps.patches import ONE_READ_BYTES
from patchimp._methods.question import Variables
from patchimp._methods.result import run_attributes, shared_coordinates
from patchimp._methods.shapley.attribution import Attribution

_TILE_BYTES = 16 << 20  # of a tile's results
_WORK_IN_A_TILE = 32 << 30  # bytes of input that pass through the models, a stand-in for time
_FEWEST_TILES, _MOST_TILES = 16, 20_000
_SMALLEST_TILE = 256  # cells


@dataclass(frozen=True)
class _TileWork:
    covariates: Covariates
    explainer: Explainer
    area: Area
    schema: Schema
    writer: RegionWriter
    files: RunFiles | None

    def check_here(self) -> None:
        self.explainer.check_here()
        if self.files is not None:
            self.files.check_visible()

    def map_tile(self, tick: Tick, region: Region) -> Piece:
        """Explain one tile's cells, and write them as one region."""
        tile = self.area.part(region["y"], region["x"])
        case_count = FIRST_UNIT + self.schema.sizes["feature"]
        cases = np.full((case_count, tile.size, self.explainer.width), np.nan, np.float32)
        has_all_inputs = np.zeros(tile.size, bool)
        for covered, cells, values, is_whole in self.covariates.batches(
            tile, self.explainer.batch_rows
        ):
            if len(cells):
                pool = Pool.alone(values, cells, cells).metered(lambda _: tick(0))
                cases[:, cells] = self.explainer.explain(pool)[:case_count]
                has_all_inputs[cells] = is_whole
            tick(covered)
        by_output = np.moveaxis(cases, 2, 0)
        prediction, attribution = by_output[:, 0], by_output[:, FIRST_UNIT:]
        layers = {
            "prediction": prediction,
            "attribution": attribution,
            "dominant": np.where(np.isnan(prediction), np.nan, np.abs(attribution).argmax(axis=1)),
            "attribution_gap": by_output[:, 1],
            "unpredicted": np.isnan(prediction[0]) & has_all_inputs,
        }
        not_kept = self.writer.put(region, self.schema.shaped(region, layers))
        if self.files is not None:
            self.files.write_checkpoint(_tile_name(region), b"")
        return Piece(not_kept)


def _tile_name(region: Region) -> str:
    return f"{region['y'].start}-{region['x'].start}"


class _MapAttempt(Attempt):
    def __init__(self, job: "MapJob", workplace: Workplace) -> None:
        self._job, self._workplace = job, workplace
        work = _TileWork(
            job.covariates, job.explainer, job.area, job.schema, workplace.writer, workplace.files
        )
        self.shipment = Shipment(work)

    def data_fingerprint(self) -> Fingerprint:
        return {f"layer/{name}": checksum for name, checksum in self._job.checksums.items()}

    def changes_to_kept_work(self, finished: xr.Dataset | None) -> list[str]:
        return []

    def region_tasks(self) -> RegionTasks:
        job, workplace = self._job, self._workplace
        kept = set() if workplace.files is None else workplace.files.whole_checkpoints()
        regions = [
            r for r in job.schema.regions(workplace.plan.chunks) if _tile_name(r) not in kept
        ]
        sizes = [job.area.part(region["y"], region["x"]).size for region in regions]
        scheduler, takes_turns = workplace.scheduler, job.question.takes_turns
        if not workplace.is_lazy:
            scheduler = scheduler.for_models(takes_turns)
        progress = Progress("Predicting", "cells", job.area.size - sum(sizes))
        graph = TaskGraph(self.shipment, scheduler, progress, takes_turns or len(regions) == 1)
        pieces = [
            graph.add(_TileWork.map_tile, r, work=n) for r, n in zip(regions, sizes, strict=True)
        ]
        return RegionTasks(graph, regions, pieces)


class MapJob(Job):
    scheme = 5

    def __init__(
        self, question: Attribution, covariates: Covariates, explainer: Explainer, area: Area
    ) -> None:
        self.question, self.covariates, self.explainer = question, covariates, explainer
        self.runners, self.width, self.area = question.runners, explainer.width, area
        self.sizes = {"feature": len(question.names), "y": len(area.rows), "x": len(area.cols)}
        self.sizes |= dict.fromkeys(question.by_output, self.width)
        self.schema = Schema(self.variables, self.sizes, list(self.variables))
        self.checksums: dict[str, str] = {}  # of each layer, once they have been scanned
        rasters = covariates.from_rasters[0].layers.stack.rasters
        in_strips = any(
            own.grid.width == own.chunk_shape[1] > 16 * own.chunk_shape[0] for own in rasters
        )
        self.tile = area.tile_shape(self._tile_cells(), in_strips)

    def _tile_cells(self) -> int:
        """Never from the number of workers, as a run may resume with others."""
        area, question = self.area, self.question
        work = question.predictions * sum(runner.bound.inputs.row_bytes for runner in self.runners)
        for_time = min(_WORK_IN_A_TILE // work, area.size // _FEWEST_TILES)
        cell_bytes = self.covariates.from_rasters[0].cell_bytes
        for_reading = ONE_READ_BYTES // (2 * cell_bytes * area.rows.step**2)
        cells = max(min(for_time, for_reading), area.size // _MOST_TILES, _SMALLEST_TILE)
        for_results = _TILE_BYTES // (4 * (FIRST_UNIT + len(question.names)) * self.width)
        return max(min(cells, for_results), 1)

    @property
    def variables(self) -> Variables:
        of_cells = (*self.question.by_output, "y", "x"), np.float32
        of_features = (*self.question.by_output, "feature", "y", "x"), np.float32
        has_gap = "attribution_gap" in self.question.variables()
        return {
            "prediction": of_cells,
            "attribution": of_features,
            "dominant": of_cells,
            "unpredicted": (("y", "x"), bool),
        } | ({"attribution_gap": of_cells} if has_gap else {})

    def plan(self, scheduler: Scheduler, checkpoints: bool) -> Plan:
        return Plan(dict(zip("yx", self.tile, strict=True)))

    def attempt(self, workplace: Workplace) -> Attempt:
        return _MapAttempt(self, workplace)

    def _settings(self) -> dict[str, Any]:
        constants = {name: str(own[0]) for name, own in self.covariates.constants.items()}
        time = self.covariates.time
        return self.question.settings() | {"constants": constants, "time": time and str(time)}

    def fingerprint(self) -> Fingerprint:
        explainer, area = self.explainer, self.area
        parts = {f"setting/{name}": value for name, value in self._settings().items()}
        parts |= models_fingerprint(self.runners)
        for runner, baseline in zip(self.runners, explainer.baselines, strict=True):
            parts |= predictions_fingerprint(runner, baseline)
        for name, values in explainer.background.values.items():
            own = digest([values]) if values.ndim > 1 else column_digest(values)
            parts[f"values/{name}"] = own
        return parts | {
            "setting/step": area.rows.step,
            "area": [area.affine, len(area.rows), len(area.cols), area.grid.crs],
            "background": digest([explainer.labels]),
            "map_donors": [explainer.donors.labels.tolist(), self.tile],
        }

    def result(self, values: Values, notes: Sequence[object] | None) -> xr.Dataset:
        import rioxarray  # noqa: F401  (it registers the `rio` accessor)
        from rasterio import Affine

        question, explainer = self.question, self.explainer
        mean = explainer.mean_prediction
        coords = shared_coordinates(question) | self.area.coordinates()
        coords["mean_prediction"] = (question.by_output, mean if question.by_output else mean[0])
        attrs = run_attributes(question) | {
            "settings": json.dumps(self._settings()),
            "model_space": self.runners[0].bound.scale.name or "none",
            "routes": json.dumps(
                {
                    bound.name: question.route_name(model)
                    for model, bound in enumerate(question.models)
                }
            ),
            "background_points": len(explainer.labels),
            "donors": json.dumps(explainer.donors.labels.tolist()),
        }
        maps = xr.Dataset(coords=coords).rio.write_transform(Affine(*self.area.affine))
        if (crs := self.area.grid.crs) is not None:
            maps = maps.rio.write_crs(crs).rio.write_coordinate_system()
        variables = {name: (self.variables[name][0], own) for name, own in values.items()}
        return xr.Dataset(variables, maps.coords, attrs)


def warn_of_unpredicted(maps: xr.Dataset) -> None:
    """A blank cell passes for a hole in the rasters, so say when it is none."""
    flags = maps["unpredicted"].data
    if count := int(read_here(flags.sum())[0]):
        warn(
            f"{count:,} of the map's {flags.size:,} cells are blank although the rasters give all "
            "their inputs, as a model has no finite prediction there. The variable `unpredicted` "
            "marks them. Look for values that the store's points lack, such as a new class or a "
            "negative number under a logarithm."
        )
