"""Check a call and turn it into a job, predicting no more than a few rows."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import SerializableLock

from patchimp._core.columns import as_pandas
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.rows import Rows
from patchimp._engine.point_job import PointJob
from patchimp._engine.threads import one_thread
from patchimp._inputs.parts import stored_values
from patchimp._methods.method import Method
from patchimp._methods.question import Question, Study
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model, bind_inputs
from patchimp._models.observed import Targets, has_target, target_columns
from patchimp._planning import first_rows
from patchimp._planning.expected import set_expected
from patchimp._planning.features import arrange_features
from patchimp._planning.given_models import layout_of, named_models
from patchimp._planning.in_sample import UNKNOWN, count_in_sample
from patchimp._planning.one_hot import joined_features
from patchimp._planning.reading import own_outputs, stand_in_targets
from patchimp._planning.scored_rows import checked_weights, scored_rows
from patchimp._routes.runner import Runner
from patchimp._store.data import as_store


def make_job(
    models: Any,
    data: Any,
    method: Method,
    *,
    accelerate: bool | str = True,
    in_memory: bool = False,
    **options: Any,
) -> PointJob:
    if not isinstance(method, Method):
        raise PatchimpError(f"`method` must be one such as Permutation(), not {method!r:.80}.")
    check_accelerate(accelerate)
    study = make_study(models, data, method.needs_target, **options)
    job = PointJob(method.question(study), in_memory)
    try_models(job.question, accelerate, options.get("rows"))
    return job


def check_accelerate(accelerate: Any) -> None:
    if accelerate not in (True, False, "always"):
        raise PatchimpError(f"`accelerate` must be True, False or 'always', not {accelerate!r}.")


def try_models(question: Question, accelerate: bool | str, rows: Rows | None = None) -> None:
    """Once all else has been checked: call each model on a few rows, and choose its route."""
    with one_thread():  # as the run will call the models
        for model, runner in zip(question.study.models, question.runners, strict=True):
            runner.probe()
            if model.expected is not None:
                set_expected(question.study.store, model, runner, rows)
        question.prepare(accelerate)


def make_study(
    models: Any,
    data: Any,
    needs_target: bool,
    *,
    target: Any = None,
    rows: Rows | None = None,
    features: Any = None,
    groups: Any = None,
    weights: Any = None,
    batch_size: int | None = None,
    scores: bool = True,
) -> Study:
    """Without ``scores``, the rows are only a background, and may be training rows."""
    if batch_size is not None:
        whole_number("batch_size", batch_size)
    named, data = named_models(models), as_pandas(data)
    adapters = _adapters(named)
    store = as_store(data, layout_of(data, list(named.values()), list(adapters.values())))
    for model in named.values():
        store = model.inputs.arranged(store) if model.inputs else store
    columns = target_columns(store, target)
    if needs_target and not columns:
        raise PatchimpError("There is no target. Pass target=..., a column's name or the values.")

    known = has_target(columns if needs_target else {}, store.sizes["point"])
    scored = [scored_rows(store, name, model, rows, known) for name, model in named.items()]
    points = np.flatnonzero(np.bincount(np.concatenate(scored)))

    is_bare = not isinstance(data, xr.Dataset | pd.DataFrame) and np.ndim(data) == 2
    inputs = [bind_inputs(m, adapters[n], store, columns, is_bare) for n, m in named.items()]
    arrays = {p.source: stored_values(store, p.source) for own in inputs for p in own.parts}
    samples = first_rows.samples(store, arrays, scored)

    runners = []
    for name, bound, own_rows, sample in zip(named, inputs, scored, samples, strict=True):
        outputs = own_outputs(name, named[name], adapters[name], bound, bool(columns))
        runners.append(Runner(name, adapters[name], bound, outputs, own_rows, sample, batch_size))
    observed, classes = columns, [runner.outputs.own_classes for runner in runners]
    if not columns:
        observed, classes = stand_in_targets(runners, store.sizes["point"])
    weights = checked_weights(store, weights, points)
    targets = Targets.of(observed, points, weights, classes, [own.scale for own in runners])
    for runner in runners:
        targets.check_scorable(runner.name, runner.rows, runner.scale, varied=needs_target)
        first_rows.check_not_empty(store, runner.inputs, runner.sample, runner.rows)
        runner.outputs = replace(
            runner.outputs, kind=targets.kind, targets=targets.names, classes=targets.classes
        )

    feature_of = joined_features(store, inputs, samples[0], points)
    features, others = arrange_features(feature_of, groups, features)
    n_in_sample = [
        count_in_sample(store, named[runner.name], runner, columns) if scores else UNKNOWN
        for runner in runners
    ]
    given = list(named.values())
    return Study(store, arrays, targets, features, given, runners, points, n_in_sample, others)


def _adapters(models: Mapping[str, Model]) -> dict[str, Adapter]:
    adapters = {n: adapt(m.predictor, m.device, m.predict_kwargs or {}) for n, m in models.items()}
    turns = SerializableLock(uuid.uuid4().hex)  # one for all, as two models may wrap the same
    for adapter in adapters.values():
        if not adapter.thread_safe:
            adapter.turns = turns
    return adapters
