"""A map as a job of the engine: each tile is one span to predict, and one region of the result."""

import json
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.errors import warn
from patchimp._core.lazy import read_here
from patchimp._engine.checkpoint import fingerprint
from patchimp._engine.checkpoint.code import code_digest
from patchimp._engine.job import Cube, Job, Region, Span, Take
from patchimp._inputs.pool import Pool, Tick
from patchimp._maps.area import Area
from patchimp._maps.covariates import Covariates
from patchimp._maps.explainer import FIRST_UNIT, Explainer
from patchimp._maps.patches import ONE_READ_BYTES
from patchimp._methods.question import Read, Total, Variables
from patchimp._methods.result import run_attributes, shared_coordinates
from patchimp._methods.shapley.attribution import Attribution
from patchimp._report.dominant import dominant_feature

_TILE_BYTES = 16 << 20  # of a tile's results
_WORK_IN_A_TILE = 32 << 30  # bytes of input that pass through the models, a stand-in for time
_FEWEST_TILES, _MOST_TILES = 16, 20_000
_SMALLEST_TILE = 256  # cells


class MapJob(Job):
    """The models' mean counts as model 0.

    Its cases are those of `Explainer.explain`, and last whether a cell's patches are whole.
    """

    unit, scheme = "cells", 3

    def __init__(
        self, question: Attribution, covariates: Covariates, explainer: Explainer, area: Area
    ) -> None:
        self.question, self.covariates, self.explainer = question, covariates, explainer
        self.runners, self.width, self.area = question.runners, explainer.width, area
        self.sizes = {"feature": len(question.names), "y": len(area.rows), "x": len(area.cols)}
        self.sizes |= dict.fromkeys(question.by_output, self.width)
        self.checksums: dict[str, str] = {}  # of each layer, once they have been scanned
        rasters = covariates.from_rasters[0].layers.stack.rasters
        in_strips = any(
            own.grid.width == own.chunk_shape[1] > 16 * own.chunk_shape[0] for own in rasters
        )
        self.tile = area.tile_shape(self._tile_cells(), in_strips)

    def _tile_cells(self) -> int:
        """Never from the number of workers, as a run may resume with others."""
        area, question = self.area, self.question
        work = question.predictions * sum(runner.inputs.row_bytes for runner in self.runners)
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

    def cube_dtype(self, model: int) -> np.dtype:
        return np.dtype(np.float32)

    def chunks(self, workers: int) -> dict[str, int]:
        return dict(zip("yx", self.tile, strict=True))

    def spans(self, workers: int, checkpoints: bool) -> list[Span]:
        corners = (range(0, self.sizes[dim], size) for dim, size in self.chunks(workers).items())
        return [self._span(top, left) for top, left in product(*corners)]

    def _span(self, top: int, left: int) -> Span:
        """Its rows start at the number of the tile's first cell in the map."""
        first = top * self.sizes["x"] + left
        cases = range(FIRST_UNIT + self.sizes["feature"] + 1)
        return Span((0,), range(first, first + self.tile_at(first).size), cases)

    def tile_at(self, first: int) -> Area:
        top, left = divmod(first, self.sizes["x"])
        return self.area.part(slice(top, top + self.tile[0]), slice(left, left + self.tile[1]))

    def predictions_in(self, span: Span) -> int:
        return len(span.rows)

    def predict(self, span: Span, take: Take, tick: Tick) -> Iterator[Cube]:
        cube = np.full((len(span.cases), len(span.rows), self.width), np.nan, np.float32)
        tile = self.tile_at(span.rows.start)
        batches = self.covariates.batches(tile, self.explainer.batch_rows)
        for covered, cells, values, is_whole in batches:
            if len(cells):
                down, across = np.divmod(cells, len(tile.cols))
                numbers = span.rows.start + down * self.sizes["x"] + across
                pool = Pool.alone(values, numbers, numbers)
                # Whether processes may help is judged by the one model that is named.
                helper = self.processes if len(self.runners) == 1 else None
                cube[:-1, cells] = (helper or self).answer(0, pool.metered(tick)).values
                cube[-1, cells] = is_whole[:, None]
            tick(covered - len(cells))
        yield Cube(cube, {})

    def answer(self, model: int, pool: Pool) -> Cube:
        cases = self.explainer.explain(pool.metered(lambda _: pool.tick(0)))
        pool.tick(len(pool.rows))
        return Cube(cases[: FIRST_UNIT + self.sizes["feature"]], {})

    def needs(self, region: Region, spans: Sequence[Span]) -> tuple[int, list[Span]]:
        return 0, [self._span(region["y"].start, region["x"].start)]

    def reduce(self, region: Region, cases_of: Read, total: Total) -> dict[str, np.ndarray]:
        cube = np.moveaxis(cases_of(slice(None)), 2, 0)
        prediction, attribution = cube[:, 0], cube[:, FIRST_UNIT:-1]
        dominant = dominant_feature(attribution, axis=1)
        found = {"prediction": prediction, "attribution": attribution, "dominant": dominant}
        unpredicted = np.isnan(prediction[0]) & (cube[0, -1] == 1)
        return found | {"attribution_gap": cube[:, 1], "unpredicted": unpredicted}

    def _settings(self) -> dict[str, Any]:
        constants = {name: str(own[0]) for name, own in self.covariates.constants.items()}
        time = self.covariates.time
        return self.question.settings() | {"constants": constants, "time": time and str(time)}

    def identity(self) -> dict[str, Any]:
        explainer, area = self.explainer, self.area
        parts = {f"setting/{name}": value for name, value in self._settings().items()}
        parts |= {f"layer/{name}": checksum for name, checksum in self.checksums.items()}
        for runner, baseline in zip(self.runners, explainer.baselines, strict=True):
            parts[f"sums/{runner.name}"] = fingerprint.sums(baseline, explainer.labels).tolist()
            # Any model's code has a part in every tile, so none can be predicted again alone.
            parts[f"source/{runner.name}"] = code_digest(runner)
        for name, values in explainer.background.values.items():
            own = digest([values]) if values.ndim > 1 else fingerprint.column_digest(values, ...)
            parts[f"values/{name}"] = own
        return parts | {
            "setting/step": area.rows.step,
            "area": [area.affine, len(area.rows), len(area.cols), area.grid.crs],
            "background": digest([explainer.labels]),
            "spanning": [explainer.donors.labels.tolist(), self.tile],
        }

    def result(self, values: dict[str, Any]) -> xr.Dataset:
        import rioxarray  # noqa: F401  (it registers the `rio` accessor)
        from rasterio import Affine

        question, explainer = self.question, self.explainer
        mean = explainer.mean_prediction
        coords = shared_coordinates(question) | self.area.coordinates()
        coords["mean_prediction"] = (question.by_output, mean if question.by_output else mean[0])
        attrs = run_attributes(question) | {
            "settings": json.dumps(self._settings()),
            "model_space": self.runners[0].scale.name or "none",
            "routes": json.dumps({runner.name: runner.route for runner in self.runners}),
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
