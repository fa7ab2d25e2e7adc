"""The tasks of a map: each explains one tile's cells, and writes them as one region."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from patchimp._engine.checkpoint.run_files import RunFiles
from patchimp._engine.job import RegionValues, RegionWriter
from patchimp._engine.schema import Region, Schema
from patchimp._inputs.pool import Pool, Tick
from patchimp._maps import applicability
from patchimp._maps.area import Area
from patchimp._maps.covariates import CellBatch, Covariates, present_of
from patchimp._maps.error import MapError
from patchimp._maps.explainer import Attributor, Explainer, Predicted
from patchimp._methods.question import Variables
from patchimp._methods.shapley.attribution import Attribution
from patchimp._report.dominant import dominant_feature
from patchimp._routes.rounding import agree, rounding


def cell_variables(question: Attribution, is_change: bool, has_applicability: bool) -> Variables:
    """Declare the variables that have a value in each cell. `CellMapper.values` gives them."""
    by_output = (*question.by_output, "y", "x"), np.float32
    by_feature = (*question.by_output, "feature", "y", "x"), np.float32
    variables: Variables = {
        "prediction": by_output,
        "attribution": by_feature,
        "dominant": by_output,
        "unpredicted": (("y", "x"), bool),
        "missing_layer": (("y", "x"), np.float32),
    }
    if is_change:
        variables["prediction_before"] = by_output
    if len(question.models) > 1:
        variables["prediction_sd"] = by_output
    if question.method.estimator == "gradients":
        variables["attribution_gap"] = by_output
    if has_applicability:
        for name, dtype in applicability.VARIABLES.items():
            variables[name] = ("y", "x"), dtype
    return variables


@dataclass(frozen=True, eq=False)
class CellMapper:
    """Gives all of a map's variables at any cells."""

    explainer: Explainer
    attributor: Attributor
    error: MapError
    mean_prediction: np.ndarray | None  # (output,); None in a map of change
    assessor: applicability.Assessor | None

    @property
    def batch_rows(self) -> int:
        return self.explainer.models.batch_rows(self.attributor.draws)

    def values(self, batch: CellBatch, pool: Pool) -> dict[str, np.ndarray]:
        """Return all the variables that a map may have at a batch of cells, as (..., cell).

        ``pool`` holds the same cells, and the ``assessor`` judges applicability.
        """
        predicted, attribution_of_units = self.explainer.explain(pool, self.attributor)
        starting_prediction = (
            self.mean_prediction
            if predicted.before is None
            else predicted.before.on_attribution_scale
        )
        unexplained = (
            predicted.now.on_attribution_scale
            - starting_prediction
            - attribution_of_units.sum(axis=0)
        )
        feature_count = len(self.explainer.models.question.names)
        attribution = np.moveaxis(attribution_of_units[:feature_count], 2, 0).astype(np.float32)
        is_blank = predicted.is_blank
        values = _prediction_variables(predicted) | {
            "prediction_sd": predicted.now.sd.T,
            "attribution": attribution,
            "attribution_gap": unexplained.T,
            "dominant": self._dominant(attribution),
            "unpredicted": is_blank & batch.has_no_gap,
            "missing_layer": np.where(is_blank & ~batch.has_no_gap, batch.gap_layers, np.nan),
        }
        if self.assessor is not None:
            values |= self.assessor.assess(present_of(batch.values), is_blank)
        return values

    def predictions(self, pool: Pool, was_blank: np.ndarray) -> dict[str, np.ndarray]:
        """Return just the predictions that `values` would, for cells that were mapped before.

        A cell that the models accept is still blank if it cannot be attributed. That is only tried
        where it was blank.
        """
        predicted = self.explainer.predict(pool)
        is_blank = predicted.is_blank
        is_in_doubt = was_blank & ~is_blank
        if is_in_doubt.any():
            attribution = self.explainer.attribute(pool, self.attributor, is_in_doubt)
            is_blank = is_blank | (is_in_doubt & np.isnan(attribution[0, :, 0]))
        return _prediction_variables(predicted.blanked(is_blank))

    def _dominant(self, attribution: np.ndarray) -> np.ndarray:
        """Return the (output, cell) dominant features of (output, feature, cell) attributions."""
        errors = self.error.by_feature.T.astype(np.float32)  # as the map holds them
        pairs = zip(attribution, errors, strict=True)
        return np.array([dominant_feature(values, axis=0, error=error) for values, error in pairs])


def _prediction_variables(predicted: Predicted) -> dict[str, np.ndarray]:
    """Return the (output, cell) predictions under the names that a map gives them."""
    variables = {"prediction": predicted.now.in_target_units.T}
    if predicted.before is not None:
        variables["prediction_before"] = predicted.before.in_target_units.T
    return variables


@dataclass(frozen=True)
class TileWork:
    """All that a tile's task needs."""

    covariates: Covariates
    mapper: CellMapper
    area: Area
    schema: Schema
    writer: RegionWriter
    files: RunFiles | None

    def check_here(self) -> None:
        """Refuse a worker that predicts other values than the client, or cannot see the files."""
        self.mapper.explainer.models.check_here()
        if self.files is not None:
            self.files.check_visible()

    def map_tile(self, tick: Tick, region: Region) -> RegionValues:
        """Explain one tile's cells, and write them as one region.

        Return the variables that the writer does not keep itself. An empty checkpoint marks the
        tile as done.
        """
        tile_values = {name: self._blank(name, region) for name in self.schema.variables}
        for batch, pool in self._batches(tick, region):
            tile_values["missing_layer"][batch.flat_cells_left_out] = batch.lacking_layers
            if not len(batch.flat_cells):
                continue
            batch_values = self.mapper.values(batch, pool)
            for name, of_tile in tile_values.items():
                of_tile[..., batch.flat_cells] = batch_values[name].reshape(*of_tile.shape[:-1], -1)
        unwritten_values = self.writer.put(region, self.schema.shaped(region, tile_values))
        if self.files is not None:
            self.files.write_checkpoint(checkpoint_name(region), b"")
        return RegionValues(unwritten_values)

    def repeats_kept_tile(self, tick: Tick, region: Region) -> bool:
        """Return whether the models still predict what an earlier attempt wrote for a tile."""
        names = [name for name in ("prediction", "prediction_before") if name in self.schema.large]
        written = {name: self._kept(name, region) for name in names}
        was_blank = np.isnan(written["prediction"][0])  # (cell,)
        repeated = {name: np.full_like(values, np.nan) for name, values in written.items()}
        for batch, pool in self._batches(tick, region):
            if len(batch.flat_cells):
                for name, values in self.mapper.predictions(
                    pool, was_blank[batch.flat_cells]
                ).items():
                    repeated[name][:, batch.flat_cells] = values
        return all(self._agree(repeated[name].T, written[name].T) for name in names)

    def _kept(self, name: str, region: Region) -> np.ndarray:
        """Read back the (output, cell) predictions that an earlier attempt wrote for a tile."""
        assert self.files is not None
        on_disk = self.files.read_chunk(name, self.schema.index(name, region))
        return on_disk.reshape(self.mapper.explainer.models.question.width, -1)

    def _agree(self, predicted: np.ndarray, written: np.ndarray) -> bool:
        """Return whether (cell, output) predictions have the same blanks, and else agree.

        They may differ by rounding, at the scale of those ``written`` earlier and of the runners'
        trial predictions.
        """
        if not np.array_equal(np.isnan(predicted), np.isnan(written)):
            return False
        has_value = np.isfinite(written).all(axis=1)
        runners = self.mapper.explainer.models.runners
        of_trials = [runner.bound.scale.to_units(runner.sample_predictions) for runner in runners]
        typical_predictions = np.concatenate([written[has_value], *of_trials])
        relative_rounding = max(runner.bound.rounding_share for runner in runners)
        tolerance = rounding(typical_predictions, relative_rounding)
        return agree(predicted[has_value], written[has_value], tolerance)

    def _batches(self, tick: Tick, region: Region) -> Iterator[tuple[CellBatch, Pool]]:
        """Read a tile, and yield each batch with the pool of its cells, which may be none."""
        tile = self.area.part(region["y"], region["x"])
        for batch in self.covariates.batches(tile, self.mapper.batch_rows):
            pool = Pool.alone(batch.values, rows=batch.flat_cells, labels=batch.flat_cells)
            yield batch, pool.metered(lambda _: tick(0))
            tick(batch.tile_cell_count)

    def _blank(self, name: str, region: Region) -> np.ndarray:
        """Return a variable's (..., cell) values for a tile in which no cell is mapped."""
        *leading, height, width = self.schema.shape(name, region)
        dtype = self.schema.dtype(name)
        return np.full((*leading, height * width), np.nan if dtype.kind == "f" else 0, dtype)


def checkpoint_name(region: Region) -> str:
    """Name the empty checkpoint that says that a tile has been written."""
    return f"{region['y'].start}-{region['x'].start}"
