"""Check a call and turn it into a job, predicting no more than a few rows."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import SerializableLock
from numpy.typing import ArrayLike

from patchimp._core.columns import as_pandas
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.rows import Rows
from patchimp._engine.points.job import PointJob, check_result_fits
from patchimp._inputs.parts import stored_values
from patchimp._inputs.pool import StoreArrays
from patchimp._methods.method import Method
from patchimp._methods.study import Accelerate, Study
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model, bind_inputs
from patchimp._models.observed import has_target, target_columns
from patchimp._planning.expected import lined_up
from patchimp._planning.features import Groups, Patterns, arrange_features
from patchimp._planning.given_models import Models, layout_of, named_models
from patchimp._planning.in_sample import UNKNOWN, count_in_sample
from patchimp._planning.model_outputs import declared_outputs, find_targets, reading_for
from patchimp._planning.one_hot import joined_features
from patchimp._planning.samples import check_no_empty_channel, read_samples
from patchimp._planning.scored_rows import checked_weights, scored_rows
from patchimp._points.points import Target
from patchimp._routes.bound_model import BoundModel
from patchimp._store.data import Data, as_store


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    """The arguments of `importance` that say what to measure, and how to call the models."""

    target: Target | None = None
    rows: Rows | None = None
    features: Patterns | None = None
    groups: Groups | None = None
    weights: str | ArrayLike | None = None
    batch_size: int | None = None
    accelerate: Accelerate = True

    def __post_init__(self) -> None:
        if self.accelerate not in (True, False, "always"):
            raise PatchimpError(
                f"`accelerate` must be True, False or 'always', not {self.accelerate!r}."
            )
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size))


def make_job(
    models: Models, data: Data, method: Method, options: CallOptions, in_memory: bool = False
) -> PointJob:
    """Check a call, try its models, and return its job. ``in_memory`` checks its size."""
    if not isinstance(method, Method):
        raise PatchimpError(f"`method` must be one such as Permutation(), not {method!r:.80}.")
    study = make_study(models, data, options, method.needs_target)
    question = method.question(study)
    if in_memory:
        check_result_fits(question)
    return PointJob(question)


def make_study(
    models: Models, data: Data, options: CallOptions, needs_target: bool, is_scored: bool = True
) -> Study:
    """Check a call's models against its data.

    Unless ``is_scored``, the rows are only a background, and may well be training rows.
    """
    model_by_name = named_models(models)
    data = as_pandas(data)
    adapters = {
        name: adapt(model.predictor, model.device, model.predict_kwargs or {})
        for name, model in model_by_name.items()
    }
    store = as_store(data, layout_of(data, list(model_by_name.values()), list(adapters.values())))
    for model in model_by_name.values():
        if model.inputs is not None:
            store = model.inputs.arranged(store)
    columns_of_target = target_columns(store, options.target)
    if needs_target and not columns_of_target:
        raise PatchimpError("There is no target. Pass target=..., a column's name or the values.")

    is_scorable = has_target(columns_of_target if needs_target else {}, store.sizes["point"])
    rows_by_model = [
        scored_rows(store, name, model, options.rows, is_scorable)
        for name, model in model_by_name.items()
    ]
    points = np.flatnonzero(np.bincount(np.concatenate(rows_by_model)))  # rows of the store
    is_bare_table = not isinstance(data, xr.Dataset | pd.DataFrame) and np.ndim(data) == 2
    arrays, bound_models = _bind(
        store, model_by_name, adapters, rows_by_model, columns_of_target, is_bare_table, options
    )

    weights = checked_weights(store, options.weights, points)
    targets = find_targets(bound_models, columns_of_target, points, weights)
    bound_models = [reading_for(bound, targets) for bound in bound_models]
    for bound in bound_models:
        targets.check_scorable(bound.name, bound.rows, bound.scale)
        check_no_empty_channel(store, bound)

    inputs = [bound.inputs for bound in bound_models]
    feature_of = joined_features(store, inputs, bound_models[0].sample, points)
    features, other_features = arrange_features(store, feature_of, options.groups, options.features)
    n_in_sample = [
        count_in_sample(store, bound, model_by_name[bound.name].train, columns_of_target)
        if is_scored
        else UNKNOWN
        for bound in bound_models
    ]
    study = Study(
        store=store,
        arrays=arrays,
        targets=targets,
        features=features,
        other_features=other_features,
        declared=list(model_by_name.values()),
        models=bound_models,
        points=points,
        n_in_sample=n_in_sample,
        accelerate=options.accelerate,
    )
    if needs_target:
        # Folds are scored together, so one of them may well hold a single class.
        for bound, family_rows in zip(bound_models, study.rows_of_families(), strict=True):
            targets.check_varied(bound.name, family_rows)
    return study


def _bind(
    store: xr.Dataset,
    declared: Mapping[str, Model],
    adapters: Mapping[str, Adapter],
    rows_by_model: Sequence[np.ndarray],
    columns_of_target: Mapping[str, pd.Series],
    is_bare_table: bool,
    options: CallOptions,
) -> tuple[StoreArrays, list[BoundModel]]:
    """Tie each model to the store, and return the arrays that any of them reads with the models.

    ``rows_by_model`` holds each model's scored rows. ``is_bare_table`` says that the data was a 2-D
    array, with no names.
    """
    inputs = [
        bind_inputs(model, adapters[name], store, columns_of_target, is_bare_table)
        for name, model in declared.items()
    ]
    array_names = [part.source for model_inputs in inputs for part in model_inputs.parts]
    arrays = {name: stored_values(store, name) for name in array_names}
    samples = read_samples(store, arrays, rows_by_model)
    lock = SerializableLock(uuid.uuid4().hex)  # one for all, as two models may wrap one function

    bound_models = []
    for number, (name, model) in enumerate(declared.items()):
        adapter = adapters[name]
        bound = BoundModel(
            name=name,
            adapter=adapter,
            inputs=inputs[number],
            outputs=declared_outputs(name, model, adapter, inputs[number], columns_of_target),
            rows=rows_by_model[number],
            sample=samples[number],
            batch_size=options.batch_size,
            model_lock=nullcontext() if adapter.thread_safe else lock,
            expected=lined_up(store, name, model, rows_by_model[number], options.rows),
        )
        bound_models.append(bound)
    return arrays, bound_models
