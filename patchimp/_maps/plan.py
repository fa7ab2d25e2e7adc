"""Check a call for a map, before any tile is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import xarray as xr
from dask.utils import format_bytes

from patchimp._core.budgets import PROCESS_BYTES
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
    TrainingSplits,
    plan_applicability,
)
from patchimp._maps.area import Area
from patchimp._maps.change import is_date
from patchimp._maps.covariates import PAST, Covariates
from patchimp._maps.models import MappedModels
from patchimp._maps.tasks import rows_of
from patchimp._maps.tiles import cell_variables
from patchimp._methods import Method, Shapley
from patchimp._methods.scales import study_on_scale
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.study import Accelerate, Study
from patchimp._models.model import Model
from patchimp._planning.features import Groups, Patterns
from patchimp._planning.given_models import Models, named_models
from patchimp._planning.plan import CallOptions, make_study
from patchimp._points.points import Target
from patchimp._rasters.dates import Date
from patchimp._rasters.sources import Rasters
from patchimp._rasters.zones import ZoneSource
from patchimp._routes.exact_linear import exact_linear
from patchimp._routes.exact_trees import exact_trees
from patchimp._store.data import Data, as_store
from patchimp._store.layout import MAIN_ARRAY

BACKGROUND_POINTS = 4096  # by default; their mean is then within about 2% of a standard deviation
_FEWEST_BACKGROUND_POINTS = 256  # by default, however large their patches
_MOST_BACKGROUND_BYTES = 2 << 30


@dataclass(frozen=True, eq=False)
class MapCall:
    """A call for a map that has been checked. `prepare_map` turns it into a job."""

    method: Shapley  # as the user gave it
    models: MappedModels
    covariates: Covariates
    area: Area
    background_points: Pool
    applicability: ApplicabilityPlan | None

    @property
    def witness(self) -> Pool:
        """One row that the models are known to accept."""
        return self.stand_ins(1)

    def stand_ins(self, count: int) -> Pool:
        """Return so many background points to stand in for cells.

        In a map of change, each is the next one's past.
        """
        # In the order of their labels, so that the store's order does not matter.
        rows_by_label = np.argsort(self.background_points.labels)
        points = rows_of(self.background_points, np.resize(rows_by_label, count))
        if self.covariates.past is None:
            return points
        previous = rows_of(points, np.roll(np.arange(count), 1))
        past = {PAST + array_name: array for array_name, array in previous.values.items()}
        return replace(points, values={**points.values, **past})

    @property
    def schema(self) -> Schema:
        """The dimensions and types of the map's variables that have a value in each cell."""
        question = self.models.question
        sizes = {"feature": len(question.names), "y": len(self.area.rows), "x": len(self.area.cols)}
        sizes |= dict.fromkeys(question.by_output, question.width)
        is_change = self.covariates.past is not None
        variables = cell_variables(question, is_change, self.applicability is not None)
        return Schema(variables, sizes, large=list(variables))

    def settings(self) -> dict[str, object]:
        """Return what was asked for, as plain values."""
        constants = self.covariates.constants
        time, past = self.covariates.time, self.covariates.past
        before = None
        if past is not None:
            # At the same date, the past can only be other rasters.
            before = "rasters" if past.time is time else str(past.time)
        return self.models.question.settings() | {
            "draws": self.method.draws,
            "error": None if self.method.draws else self.method.error,
            "constants": {name: str(column[0]) for name, column in constants.items()},
            "applicability": self.applicability is not None and self.applicability.setting,
            "time": None if time is None else str(time),
            "before": before,
        }


def plan_map(
    models: Models,
    store: Data,
    rasters: Rasters,
    method: Method,
    *,
    before: Rasters | Date | None = None,
    applicability: Applicability = True,
    rows: Rows | None = None,
    groups: Groups | None = None,
    features: Patterns | None = None,
    constants: Mapping[str, Any] | None = None,
    time: Date | None = None,
    bounds: Sequence[float] | None = None,
    step: int = 1,
    mask: ZoneSource | None = None,
    target: Target | None = None,
    batch_size: int | None = None,
    accelerate: Accelerate = True,
) -> MapCall:
    """Check the arguments of `map_attribution`. The models are tried last, on a few points."""
    shapley = _checked_method(method)
    options = CallOptions(
        target=target,
        features=features,
        groups=groups,
        batch_size=batch_size,
        accelerate=accelerate,
    )
    if before is not None and rows is not None:
        raise PatchimpError(
            "A map of change compares each cell with its own past, so it has no background for "
            "`rows` to choose. Leave out `rows`."
        )
    dataset, declared = as_store(store), named_models(models)
    background = (  # a mask of the points
        _default_background(dataset, shapley.seed) if rows is None else select_rows(dataset, rows)
    )
    study = _study(declared, dataset, replace(options, rows=background), shapley)
    study, covers = _narrowed(study)
    _check_fits(study)
    training = TrainingSplits.of(study, declared.values())
    applicability_plan = plan_applicability(
        applicability, study, covers, training, groups or (), shapley.seed
    )
    find_covariates = partial(Covariates.of, dataset, covers, training.rows, constants=constants)
    covariates = _covariates_now_and_before(find_covariates, rasters, time, before)
    area = Area.of(covariates.stack, bounds, step, mask)

    labels = study.labels[study.points]
    background_values = read_parts(dataset, list(covers.values()), study.points)
    points = Pool.alone(
        dict(zip(covers, background_values, strict=True)), rows=labels, labels=labels
    )
    mapped_models = _tried_models(study, shapley, points, is_change=before is not None)
    return MapCall(shapley, mapped_models, covariates, area, points, applicability_plan)


def _checked_method(method: Method) -> Shapley:
    """Refuse any method but `Shapley` with no metric, as only that can be mapped."""
    if not isinstance(method, Shapley):
        raise PatchimpError(
            f"A map shows Shapley values, so `method` must be Shapley(), not {method!r:.80}. To "
            "draw another method's result at its points, use plot_map(result)."
        )
    if method.metric is not None:
        raise PatchimpError("A map has no observations to score. Leave out Shapley's `metric`.")
    return method


def _default_background(store: xr.Dataset, seed: int) -> np.ndarray:
    """Return a mask of the store's points: all of them, or a random sample if they are many."""
    labels = store.variables["point"].values
    by_point = [array for array in store.data_vars.values() if array.dims[:1] == ("point",)]
    store_bytes = sum(array.nbytes for array in by_point)
    points_in_budget = PROCESS_BYTES * len(labels) // (store_bytes or 1)
    count = int(np.clip(points_in_budget, _FEWEST_BACKGROUND_POINTS, BACKGROUND_POINTS))
    shuffled = generator(seed, Stream.MAP_BACKGROUND).permutation(np.sort(labels))
    return np.isin(labels, shuffled[:count])


def _study(
    declared: Mapping[str, Model], store: xr.Dataset, options: CallOptions, method: Shapley
) -> Study:
    """Return the study of the models at the background, which is the options' ``rows``."""
    # Every model is explained against one background, whatever rows it is scored on elsewhere.
    unscored = {
        name: replace(model, train=None, rows=None, expected=None)
        for name, model in declared.items()
    }
    # Shortcuts are taken whatever the map's size, so that a part has the values of the whole.
    options = replace(options, accelerate="always" if options.accelerate else False)
    study = make_study(unscored, store, options, needs_target=False, is_scored=False)
    study = study_on_scale(study, method.scale)
    transforms = {bound.scale.name or "none" for bound in study.models}
    if len(transforms) > 1:
        raise PatchimpError(
            f"The models have the transforms {listing(sorted(transforms))}, so their attributions "
            "are in different units and cannot be averaged. Map them apart, or use "
            "Shapley(scale='target')."
        )
    return study


def _narrowed(study: Study) -> tuple[Study, dict[str, Part]]:
    """Return the study with its models reading from covers, and the cover of each array.

    So a map cuts no cell or channel that no model takes. ``sample`` is a model's trial rows.
    """
    covers = covering_parts(part for bound in study.models for part in bound.inputs.parts)
    models = []
    for bound in study.models:
        values = {name: covers[name].select(array) for name, array in bound.sample.values.items()}
        sample = replace(bound.sample, values=values)
        models.append(replace(bound, inputs=narrowed(bound.inputs, covers), sample=sample))
    main_array_first = sorted(covers, key=lambda array_name: array_name != MAIN_ARRAY)
    return replace(study, models=models), {name: covers[name] for name in main_array_first}


def _check_fits(study: Study) -> None:
    """Refuse a background whose inputs would take too much memory."""
    size = len(study.points) * max(bound.inputs.row_bytes for bound in study.models)
    if size > _MOST_BACKGROUND_BYTES:
        raise PatchimpError(
            f"The {len(study.points):,} background points would take {format_bytes(size)}, and the "
            f"limit is {format_bytes(_MOST_BACKGROUND_BYTES)}. A few thousand are enough: narrow "
            "`rows`, or leave it out for a sample of the store."
        )


def _covariates_now_and_before(
    find: Callable[..., Covariates],
    rasters: Rasters,
    time: Date | None,
    before: Rasters | Date | None,
) -> Covariates:
    """Find what the models read, now and in any past. ``find`` is a partial `Covariates.of`."""
    if before is None:
        covariates = find(rasters, time=time)
    elif is_date(before, time):
        if time is None:
            raise PatchimpError(
                f"before={before!r} is a date, so give the later one too, as in time=2050. For a "
                "store without dates, `before` takes the earlier rasters."
            )
        past = find(rasters, time=before, compare=False)
        covariates = replace(find(rasters, time=time, compare=False), past=past)
    else:
        past = find(before, time=time, compare=False)
        covariates = replace(
            find(rasters, time=time, earlier_rasters=before, compare=False), past=past
        )
    if time is not None and not covariates.is_dated:
        raise PatchimpError(
            f"time={time!r} was given, but the models read no layer that was extracted by date. "
            "Leave it out, or make the store with extract(time=...)."
        )
    return covariates


def _tried_models(study: Study, method: Shapley, points: Pool, is_change: bool) -> MappedModels:
    """Try the models, and prepare any exact values against the background's ``points``.

    A model has those if it is made of trees or is linear.
    """
    question = cast(Attribution, method.question(study))
    runners, cell_bytes = question.runners, row_bytes(points.values)
    if is_change:  # which has no background, and reads every cell twice
        none_exact = [None] * len(runners)
        return MappedModels(
            question, runners, study.ensemble_weights, 2 * cell_bytes, exact_forms=none_exact
        )
    # For each model, its tables, or None if it is not made of trees.
    trees = exact_trees(runners, background_of=lambda model: [points])
    exact_forms = [
        of_trees or exact_linear(runner, points)
        for runner, of_trees in zip(runners, trees, strict=True)
    ]
    return MappedModels(question, runners, study.ensemble_weights, cell_bytes, exact_forms)
