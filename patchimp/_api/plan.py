"""Check a call and turn it into a job, predicting no more than a few rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._api import survey
from patchimp._api.selection import DonorDraw, checked_weights, chosen_rows, count_in_sample
from patchimp._api.targets import Targets, has_target, target_columns
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.rows import Rows
from patchimp._engine import Cohort, Entry, Job, check_fits_in_memory
from patchimp._metrics import Metric, Scale, Scorer
from patchimp._models import Model
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Adapter
from patchimp._models.data import as_store
from patchimp._models.feed import Feed
from patchimp._models.model import find_feed
from patchimp._models.outputs import Outputs
from patchimp._models.parts import stored_values
from patchimp._models.runner import Runner, Sample
from patchimp._swaps import Method, Replacement, arrange_features

_FEWEST_ROWS_FOR_AN_OUTLIER = 20


@dataclass(frozen=True)
class Plan:
    store: xr.Dataset
    method: Method
    targets: Targets
    weights: np.ndarray
    metrics: Sequence[Metric]
    ranked_by: str
    replacements: Sequence[Replacement]
    job: Job
    arrays: Mapping[str, Any]  # the store's variables that the models read
    n_alone: Sequence[int]  # for each model
    n_in_sample: Sequence[int]


@dataclass
class _Member:
    """A model on its way into the job."""

    name: str
    model: Model
    adapter: Adapter
    chosen: np.ndarray  # positions in the store
    rows: np.ndarray  # those of them that have a target
    feed: Feed

    @property
    def scale(self) -> Scale:
        return Scale(self.model.transform, self.model.clip)

    @property
    def classes(self) -> list[Any] | None:
        classes = self.adapter.classes() if self.model.classes is None else self.model.classes
        return None if classes is None else list(classes)


def make_plan(
    models: Any,
    data: Any,
    method: Method,
    *,
    target: Any = None,
    rows: Rows | None = None,
    features: Any = None,
    groups: Any = None,
    weights: Any = None,
    batch_size: int | None = None,
    accelerate: bool | str = True,
    in_memory: bool = False,
) -> Plan:
    _check_options(method, batch_size, accelerate)
    named = _named(models)
    adapters = [adapt(m.predictor, m.device, m.predict_kwargs or {}) for m in named.values()]
    store = as_store(data, _layout_of(data, list(named.values()), adapters))
    columns = target_columns(store, target)
    if not columns:
        raise PatchimpError("There is no target. Pass target=..., a column's name or the values.")
    is_bare_table = not isinstance(data, xr.Dataset | pd.DataFrame) and np.ndim(data) == 2
    members = [
        _member(store, name, model, adapter, columns, rows, is_bare_table)
        for (name, model), adapter in zip(named.items(), adapters, strict=True)
    ]

    # Models that are scored on the same rows share their donors, and each block that is read.
    by_rows: dict[bytes, list[int]] = {}
    for number, member in enumerate(members):
        by_rows.setdefault(member.rows.tobytes(), []).append(number)
    cohort_rows = [members[numbers[0]].rows for numbers in by_rows.values()]
    scored = np.flatnonzero(np.bincount(np.concatenate(cohort_rows)))

    logits = any(member.scale.name == "logits" for member in members)
    is_scored = np.zeros(store.sizes["point"], bool)
    is_scored[scored] = True
    targets = Targets.of(columns, is_scored, [member.classes for member in members], logits)
    metrics, ranked_by = targets.metrics(method.metric)
    weight = checked_weights(store, weights, scored)
    for member in members:
        targets.check_scorable(member.name, member.rows, weight, member.scale)
    draw = DonorDraw(store, method, scored)

    sources = dict.fromkeys(part.source for member in members for part in member.feed.parts)
    arrays = {source: stored_values(store, source) for source in sources}
    samples = survey.samples(store, arrays, cohort_rows)
    replacements = _replacements(store, members, method, features, groups, samples[0], scored)
    outputs = [_outputs(member, targets) for member in members]
    if in_memory:
        itemsize = 8 if any(member.feed.layout == "table" for member in members) else 4
        cases = len(members) * len(replacements) * method.draws
        check_fits_in_memory(cases * len(scored) * outputs[0].width * itemsize)

    donors = [draw(own) for own in cohort_rows]
    cohorts = [Cohort(*own, numbers) for own, numbers in zip(donors, by_rows.values(), strict=True)]
    cohort_of = {number: n for n, cohort in enumerate(cohorts) for number in cohort.models}
    entries, n_in_sample = [], []
    for number, member in enumerate(members):
        cohort = cohort_of[number]
        ring = cohorts[cohort].rows
        survey.check_not_empty(store, member.feed, samples[cohort], member.rows)
        n_in_sample.append(
            count_in_sample(
                store, member.name, member.model, member.adapter, member.feed, member.rows, columns
            )
        )
        runner = Runner(
            member.adapter, member.feed, outputs[number], member.scale, replacements, batch_size
        )
        runner.probe(samples[cohort])
        expected = _expected(member, runner, ring)
        scorer = Scorer(targets.kind, metrics, targets.observed[ring], weight[ring], member.scale)
        plausible = targets.plausible() if len(ring) >= _FEWEST_ROWS_FOR_AN_OUTLIER else None
        entries.append(Entry(runner, scorer, cohort, expected, plausible))
    for entry, member in zip(entries, members, strict=True):
        if accelerate:
            entry.runner.look_for_shortcut(len(member.rows), method.draws, accelerate == "always")

    job = Job(entries, cohorts, draw.labels, scored, len(replacements), method.draws)
    n_alone = [0 if method.fills_with_mean else donors[entry.cohort].n_alone for entry in entries]
    return Plan(
        store,
        method,
        targets,
        weight,
        metrics,
        ranked_by,
        replacements,
        job,
        arrays,
        n_alone,
        n_in_sample,
    )


def _check_options(method: Any, batch_size: Any, accelerate: Any) -> None:
    if not isinstance(method, Method):
        raise PatchimpError(
            f"`method` must be a method such as Permutation(draws=5) or Context(), not {method!r:.80}."
        )
    if batch_size is not None:
        whole_number("batch_size", batch_size)
    if accelerate not in (True, False, "always"):
        raise PatchimpError(f"`accelerate` must be True, False or 'always', not {accelerate!r}.")


def _named(models: Any) -> dict[str, Model]:
    if isinstance(models, Mapping):
        named = {str(name): model for name, model in models.items()}
    elif isinstance(models, list | tuple):
        named = {f"model_{number}": model for number, model in enumerate(models)}
    else:
        named = {"model": models}
    if not named:
        raise PatchimpError("`models` is empty. Pass one model, a list, or a mapping by name.")
    return {name: own if isinstance(own, Model) else Model(own) for name, own in named.items()}


def _layout_of(data: Any, models: Sequence[Model], adapters: Sequence[Adapter]) -> str:
    """A bare 4-D array is laid out as the models take it, unless its shape says otherwise."""
    shape = getattr(data, "shape", ())
    if len(shape) != 4 or shape[1] != shape[2] == shape[3]:
        return "channels_first"
    layouts = {(m.inputs or own).layout for m, own in zip(models, adapters, strict=True)}
    return "channels_last" if layouts == {"channels_last"} else "channels_first"


def _member(
    store: xr.Dataset,
    name: str,
    model: Model,
    adapter: Adapter,
    targets: Mapping[str, pd.Series],
    rows: Rows | None,
    is_bare_table: bool,
) -> _Member:
    chosen = np.flatnonzero(chosen_rows(store, name, model, rows))
    scored = chosen[has_target(targets, store.sizes["point"])[chosen]]
    if len(scored) < 2:
        raise PatchimpError(
            f"Model {name!r} has {len(scored)} row(s) with a target to be scored on, and needs at "
            "least 2. Widen `rows`, or check the target."
        )
    feed = find_feed(model, adapter, store, targets, is_bare_table)
    return _Member(name, model, adapter, chosen, scored, feed)


def _replacements(
    store: xr.Dataset,
    members: Sequence[_Member],
    method: Method,
    features: Any,
    groups: Any,
    sample: Sample,
    scored: np.ndarray,
) -> list[Replacement]:
    """The rows of the result. Each member's feed is made ready for them."""
    feeds = [member.feed for member in members]
    chosen = arrange_features(
        survey.joined_features(store, feeds, sample, scored), groups, features
    )
    replacements = method.replacements(chosen, [own for feed in feeds for own in feed.footprints])
    swapped = {channel for own in chosen.values() for channel in own}
    for member in members:
        if method.fills_with_mean:
            member.feed = survey.with_means(store, member.name, member.model, member.feed, swapped)
        if member.feed.layout == "table" and replacements[0].rings is not None:
            member.feed = replace(member.feed, tabulates_late=True)
    return replacements


def _outputs(member: _Member, targets: Targets) -> Outputs:
    logits = member.scale.name == "logits"
    return Outputs(
        member.name, targets.kind, targets.names, targets.classes, member.classes, logits
    )


def _expected(member: _Member, runner: Runner, ring: np.ndarray) -> np.ndarray | None:
    """The outputs that the model must give, in ring order. The first few are checked at once."""
    given = member.model.expected
    if given is None:
        return None
    heads = list(given.values()) if isinstance(given, Mapping) else given
    lengths = {np.shape(heads)[:1], np.shape(heads[0])[:1]} if np.ndim(heads) else set()
    rows = next((own for own in (member.rows, member.chosen) if (len(own),) in lengths), None)
    if rows is None:
        raise PatchimpError(
            f"`expected` of model {member.name!r} is shaped {np.shape(heads)}, but "
            f"{len(member.rows):,} rows are scored. Give one output for each, in the data's order."
        )
    expected = runner.outputs(given, len(rows))
    sample = runner.sample
    first = expected[np.searchsorted(rows, member.rows[: len(sample.labels)])]
    runner.check_expected(sample.sources, sample.labels, first, float(expected.std()))
    return expected[np.searchsorted(rows, ring)]
