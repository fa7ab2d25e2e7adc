"""Check a call for a map, before any tile is read."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import xarray as xr
from dask.utils import format_bytes

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import Rows, select_rows
from patchimp._core.streams import Stream, generator
from patchimp._engine.schema import Schema
from patchimp._inputs.covers import covering_parts, narrowed
from patchimp._inputs.parts import Part, read_parts
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._maps.applicability import (
    Applicability,
    ApplicabilityPlan,
    Training,
    plan_applicability,
)
from patchimp._maps.area import Area
from patchimp._maps.covariates import Covariates
from patchimp._maps.models import MappedModels
from patchimp._maps.tiles import cell_variables
from patchimp._methods import Shapley
from patchimp._methods.scales import study_on_scale
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.study import Study
from patchimp._planning.given_models import named_models
from patchimp._planning.plan import CallOptions, make_study
from patchimp._rasters.zones import ZoneSource
from patchimp._routes.exact_trees import exact_trees
from patchimp._store.data import as_store
from patchimp._store.layout import MAIN_ARRAY

BACKGROUND_POINTS = 4096  # by default; their mean is then within about 2% of a standard deviation
_BACKGROUND_BYTES = 256 << 20
_MOST_BACKGROUND_BYTES = 2 << 30


@dataclass(frozen=True, eq=False)
class MapCall:
    """A call for a map that has been checked. `job.prepare_map` turns it into a job."""

    method: Shapley  # as the user gave it
    models: MappedModels
    covariates: Covariates
    area: Area
    points: Pool  # of the background
    applicability: ApplicabilityPlan | None

    @property
    def schema(self) -> Schema:
        """The variables that have a value in each cell."""
        question = self.models.question
        sizes = {"feature": len(question.names), "y": len(self.area.rows), "x": len(self.area.cols)}
        sizes |= dict.fromkeys(question.by_output, question.width)
        variables = cell_variables(question, has_applicability=self.applicability is not None)
        return Schema(variables, sizes, large=list(variables))

    def settings(self) -> dict[str, object]:
        """Return what was asked for, as plain values."""
        constants, time = self.covariates.constants, self.covariates.time
        return self.models.question.settings() | {
            "draws": self.method.draws,
            "error": None if self.method.draws else self.method.error,
            "constants": {name: str(column[0]) for name, column in constants.items()},
            "applicability": self.applicability is not None and self.applicability.setting,
            "time": None if time is None else str(time),
        }


def plan_map(
    models: Any,
    store: Any,
    rasters: Any,
    method: Any,
    *,
    rows: Rows | None = None,
    constants: Any = None,
    time: Any = None,
    bounds: Any = None,
    step: int = 1,
    applicability: Applicability = True,
    mask: ZoneSource | None = None,
    accelerate: bool = True,
    **options: Any,
) -> MapCall:
    if not isinstance(method, Shapley):
        raise PatchimpError(
            f"A map shows Shapley values, so `method` must be Shapley(), not {method!r:.80}. To "
            "draw another method's result at its points, use plot_map(result)."
        )
    if method.metric is not None:
        raise PatchimpError("A map has no observations to score. Leave out Shapley's `metric`.")
    CallOptions(accelerate=accelerate)
    store = as_store(store)
    declared = named_models(models)
    # Every model is explained against one background, whatever rows it is scored on elsewhere.
    named = {
        name: replace(model, train=None, rows=None, expected=None)
        for name, model in declared.items()
    }
    background = _sample(store, method.seed) if rows is None else select_rows(store, rows)
    # Whatever its size, so that a small part of a map equals the same cells of the whole.
    call = CallOptions(rows=background, accelerate="always" if accelerate else False, **options)
    study = make_study(named, store, call, needs_target=False, is_scored=False)
    study = study_on_scale(study, method.scale)
    _check_one_space(study)
    study, covers = _narrowed(study)
    _check_fits(study)
    training = Training.of(study, declared.values())
    applicability_plan = plan_applicability(
        applicability, study, covers, training, options.get("groups") or (), method.seed
    )
    covariates = Covariates.of(
        store, covers, training.rows, rasters, constants=constants, time=time
    )
    if time is not None and not covariates.is_dated:
        raise PatchimpError(
            f"time={time!r} was given, but the models read no layer that was extracted by date. "
            "Leave it out, or make the store with extract(time=...)."
        )
    area = Area.of(covariates.stack, bounds, step, mask)

    question = cast(Attribution, method.question(study))
    labels = study.labels[study.points]
    background_values = read_parts(store, list(covers.values()), study.points)
    points = Pool.alone(dict(zip(covers, background_values, strict=True)), labels, labels)
    trees = exact_trees(question.runners, background_of=lambda model: [points])
    mapped_models = MappedModels(
        question, question.runners, study.ensemble_weights, row_bytes(points.values), trees
    )
    return MapCall(method, mapped_models, covariates, area, points, applicability_plan)


def _sample(store: xr.Dataset, seed: int) -> np.ndarray:
    labels = store.variables["point"].values
    arrays = [own for own in store.data_vars.values() if own.dims[:1] == ("point",)]
    fitting = _BACKGROUND_BYTES * len(labels) // (sum(own.nbytes for own in arrays) or 1)
    count = int(np.clip(fitting, BACKGROUND_POINTS // 16, BACKGROUND_POINTS))
    return np.isin(
        labels, generator(seed, Stream.MAP_BACKGROUND).permutation(np.sort(labels))[:count]
    )


def _narrowed(study: Study) -> tuple[Study, dict[str, Part]]:
    """Have the models read from the parts that cover them, so that no idle cell is ever cut."""
    covers = covering_parts(part for bound in study.models for part in bound.inputs.parts)
    models = []
    for bound in study.models:
        values = {name: covers[name].select(array) for name, array in bound.sample.values.items()}
        sample = replace(bound.sample, values=values)
        models.append(replace(bound, inputs=narrowed(bound.inputs, covers), sample=sample))
    main_array_first = dict(sorted(covers.items(), key=lambda item: item[0] != MAIN_ARRAY))
    return replace(study, models=models), main_array_first


def _check_one_space(study: Study) -> None:
    spaces = {runner.scale.name or "none" for runner in study.models}
    if len(spaces) > 1:
        raise PatchimpError(
            f"The models have the transforms {listing(sorted(spaces))}, so their attributions are "
            "in different units and cannot be averaged. Map them apart, or use "
            "Shapley(scale='target')."
        )


def _check_fits(study: Study) -> None:
    size = len(study.points) * max(runner.inputs.row_bytes for runner in study.models)
    if size > _MOST_BACKGROUND_BYTES:
        raise PatchimpError(
            f"The {len(study.points):,} background points would take {format_bytes(size)}, and the "
            f"limit is {format_bytes(_MOST_BACKGROUND_BYTES)}. A few thousand are enough: narrow "
            "`rows`, or leave it out for a sample of the store."
        )
