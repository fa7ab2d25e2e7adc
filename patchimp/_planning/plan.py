"""Check a call and turn it into a job, predicting no more than a few rows."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import SerializableLock

from patchimp._core.columns import as_pandas
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.rows import Rows
from patchimp._engine.job import Job
from patchimp._engine.threads import one_thread
from patchimp._inputs.block import Pool
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import stored_values
from patchimp._methods.method import Method
from patchimp._methods.question import Study
from patchimp._metrics import Scale
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model, bind_inputs
from patchimp._models.observed import Targets, has_target, target_columns
from patchimp._models.outputs import Outputs
from patchimp._models.picking import Picker
from patchimp._planning import first_rows
from patchimp._planning.expected import set_expected
from patchimp._planning.features import arrange_features
from patchimp._planning.given_models import layout_of, named_models
from patchimp._planning.in_sample import UNKNOWN, count_in_sample
from patchimp._planning.one_hot import joined_features
from patchimp._planning.scored_rows import checked_weights, chosen_rows
from patchimp._routes.probes import explained_failure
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
) -> Job:
    if not isinstance(method, Method):
        raise PatchimpError(f"`method` must be one such as Permutation(), not {method!r:.80}.")
    if accelerate not in (True, False, "always"):
        raise PatchimpError(f"`accelerate` must be True, False or 'always', not {accelerate!r}.")
    study = make_study(models, data, method.needs_target, **options)
    job = Job(method.question(study), in_memory)
    with one_thread():  # as the run will call the models
        for model, runner in zip(study.models, study.runners, strict=True):
            runner.probe()
            if model.expected is not None:
                set_expected(study.store, model, runner, options.get("rows"))
        job.question.prepare(accelerate)
    return job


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
    scored = {n: _enough(n, chosen_rows(store, n, m, rows) & known) for n, m in named.items()}
    points = np.flatnonzero(np.bincount(np.concatenate(list(scored.values()))))
    is_bare = not isinstance(data, xr.Dataset | pd.DataFrame) and np.ndim(data) == 2
    inputs = {n: bind_inputs(m, adapters[n], store, columns, is_bare) for n, m in named.items()}
    arrays = {p.source: stored_values(store, p.source) for i in inputs.values() for p in i.parts}
    samples = dict(
        zip(named, first_rows.samples(store, arrays, list(scored.values())), strict=True)
    )

    scales = {name: Scale(model.transform, model.clip) for name, model in named.items()}
    pickers = {n: _picker(n, m, adapters[n], inputs[n], bool(columns)) for n, m in named.items()}
    classes = {n: _classes(m, adapters[n], pickers[n]) for n, m in named.items()}
    first = next(iter(named))
    observed, labels = columns, list(classes.values())
    if not columns:
        outputs = _output_names(
            first, adapters[first], inputs[first], samples[first], pickers[first]
        )
        observed, labels = _no_target(outputs, labels, scales[first], store.sizes["point"])
    weights = checked_weights(store, weights, points)
    targets = Targets.of(observed, points, weights, labels, list(scales.values()))
    for name in named:
        targets.check_scorable(name, scored[name], scales[name], varied=needs_target)
        first_rows.check_not_empty(store, inputs[name], samples[name], scored[name])
    feature_of = joined_features(store, list(inputs.values()), samples[first], points)
    features, others = arrange_features(feature_of, groups, features)

    runners, n_in_sample = [], []
    for name, model in named.items():
        reading = scales[name].name == "logits", scales[name].name == "scores", pickers[name]
        read = Outputs(name, targets.kind, targets.names, targets.classes, classes[name], *reading)
        own = adapters[name], inputs[name], read, scales[name], scored[name], samples[name]
        runners.append(runner := Runner(name, *own, batch_size))
        n_in_sample.append(count_in_sample(store, model, runner, columns) if scores else UNKNOWN)
    given = list(named.values())
    return Study(store, arrays, targets, features, given, runners, points, n_in_sample, others)


def _adapters(models: Mapping[str, Model]) -> dict[str, Adapter]:
    adapters = {n: adapt(m.predictor, m.device, m.predict_kwargs or {}) for n, m in models.items()}
    turns = SerializableLock(uuid.uuid4().hex)  # one for all, as two models may wrap the same
    for adapter in adapters.values():
        if not adapter.thread_safe:
            adapter.turns = turns
    return adapters


def _enough(name: str, mask: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(mask)
    if len(rows) < 2:
        raise PatchimpError(
            f"Model {name!r} has {len(rows)} row(s) with a target to be scored on, and needs "
            "at least 2. Widen `rows`, or check the target."
        )
    return rows


def _picker(
    name: str, model: Model, adapter: Adapter, inputs: BoundInputs, has_target: bool
) -> Picker | None:
    if model.output is None:
        return None
    picker = Picker(name, model.output, adapter.classes(), inputs.layout == "channels_last")
    # Either class scores as both do, and alone the first would be taken for the last.
    is_needless = has_target and model.classes is None and picker.picks_one_of_two_classes()
    return None if is_needless else picker


def _classes(model: Model, adapter: Adapter, picker: Picker | None) -> list[Any] | None:
    classes = adapter.classes() if model.classes is None and picker is None else model.classes
    return None if classes is None else pd.Index(classes).tolist()


def _output_names(
    name: str, adapter: Adapter, inputs: BoundInputs, sample: Pool, picker: Picker | None
) -> list[str]:
    arguments = [argument.copy() for argument in inputs.block(sample).arguments]
    with explained_failure(name, arguments):
        raw = adapter(*arguments)
    outputs = Outputs(name, "continuous", [], [[]], None, False, picker=picker)
    return outputs.names_in(raw, len(sample.rows))


def _no_target(
    outputs: list[str], classes: Sequence[Any], scale: Scale, size: int
) -> tuple[dict[str, pd.Series], list[Any]]:
    """Empty targets and each model's classes, to stand for what the models return."""
    if scale.of_classes:
        classes = [own or list(range(max(len(outputs), 2))) for own in classes]
    names = ["prediction"] if any(classes) else outputs
    return {name: pd.Series(np.full(size, np.nan)) for name in names}, list(classes)
