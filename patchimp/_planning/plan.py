"""Check a call and turn it into a job, predicting no more than a few rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.rows import Rows
from patchimp._engine import Cohort, Entry, Job, Scheduler, check_fits_in_memory
from patchimp._engine.threads import one_thread
from patchimp._metrics import Scorer
from patchimp._models.parts import stored_values
from patchimp._models.runner import Runner, Sample
from patchimp._planning import survey
from patchimp._planning.in_sample import count_in_sample
from patchimp._planning.members import Member, families, load
from patchimp._planning.scored_rows import DonorDraw, checked_weights
from patchimp._planning.targets import Targets
from patchimp._swaps import Method, Replacement, arrange_features


@dataclass(frozen=True)
class Plan:
    store: xr.Dataset
    method: Method
    targets: Targets
    replacements: Sequence[Replacement]
    job: Job
    arrays: Mapping[str, Any]  # the store's variables that the models read
    n_in_sample: Sequence[int]  # for each model
    families: Sequence[str]  # for each model; empty if none was named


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
    store, columns, members = load(models, data, target, rows)
    scored = np.flatnonzero(np.bincount(np.concatenate([member.rows for member in members])))
    targets = Targets.of(
        columns,
        scored,
        checked_weights(store, weights, scored),
        method.metric,
        model_classes=[member.classes for member in members],
        scales=[member.scale for member in members],
    )
    for member in members:
        targets.check_scorable(member.name, member.rows, member.scale)
    draw = DonorDraw(store, method, scored)

    sources = dict.fromkeys(part.source for member in members for part in member.feed.parts)
    arrays = {source: stored_values(store, source) for source in sources}
    samples = survey.samples(store, arrays, [member.rows for member in members])
    for member, sample in zip(members, samples, strict=True):
        survey.check_not_empty(store, member.feed, sample, member.rows)
    replacements = _replacements(store, members, method, features, groups, samples[0], scored)
    if in_memory:
        itemsize = 8 if any(member.feed.layout == "table" for member in members) else 4
        cases = len(members) * len(replacements) * method.draws
        check_fits_in_memory(cases * len(scored) * members[0].outputs(targets).width * itemsize)
    cohorts = _cohorts(members, draw)
    n_in_sample = [count_in_sample(store, member, columns) for member in members]
    threads = Scheduler.current(False).workers() > 1

    with one_thread():  # as the run will call them
        entries = [
            _entry(member, cohorts, number, targets, replacements, batch_size, sample, threads)
            for number, (member, sample) in enumerate(zip(members, samples, strict=True))
        ]
        for entry, member in zip(entries, members, strict=True) if accelerate else ():
            entry.runner.look_for_shortcut(len(member.rows), method.draws, accelerate == "always")
    job = Job(entries, cohorts, draw.labels, scored, len(replacements), method.draws)
    return Plan(store, method, targets, replacements, job, arrays, n_in_sample, families(members))


def _check_options(method: Any, batch_size: Any, accelerate: Any) -> None:
    if not isinstance(method, Method):
        raise PatchimpError(
            f"`method` must be a Permutation(...) or a Context(...), not {method!r:.80}."
        )
    if batch_size is not None:
        whole_number("batch_size", batch_size)
    if accelerate not in (True, False, "always"):
        raise PatchimpError(f"`accelerate` must be True, False or 'always', not {accelerate!r}.")


def _replacements(
    store: xr.Dataset,
    members: Sequence[Member],
    method: Method,
    features: Any,
    groups: Any,
    sample: Sample,
    scored: np.ndarray,
) -> list[Replacement]:
    """The rows of the result. Each member's feed is made ready for them."""
    feeds = [member.feed for member in members]
    feature_of = survey.joined_features(store, feeds, sample, scored)
    chosen = arrange_features(feature_of, groups, features)
    replacements = method.replacements(chosen, [own for feed in feeds for own in feed.footprints])
    swapped = {channel for own in chosen.values() for channel in own}
    for member in members:
        if method.fills_with_mean:
            member.feed = survey.with_means(store, member.name, member.model, member.feed, swapped)
        if member.feed.layout == "table" and replacements[0].rings is not None:
            member.feed = replace(member.feed, tabulates_late=True)
    return replacements


def _cohorts(members: Sequence[Member], draw: DonorDraw) -> list[Cohort]:
    """Models that are scored on the same rows share their donors, and each block that is read."""
    by_rows: dict[bytes, list[int]] = {}
    for number, member in enumerate(members):
        by_rows.setdefault(member.rows.tobytes(), []).append(number)
    return [Cohort(*draw(members[numbers[0]].rows), numbers) for numbers in by_rows.values()]


def _entry(
    member: Member,
    cohorts: Sequence[Cohort],
    number: int,
    targets: Targets,
    replacements: Sequence[Replacement],
    batch_size: int | None,
    sample: Sample,
    threads: bool,
) -> Entry:
    cohort = next(index for index, own in enumerate(cohorts) if number in own.models)
    ring, scale = cohorts[cohort].rows, member.scale
    outputs = member.outputs(targets)
    runner = Runner(member.adapter, member.feed, outputs, scale, replacements, batch_size)
    runner.probe(sample, threads)
    observed, weights = targets.observed[ring], targets.weights[ring]
    scorer = Scorer(targets.kind, targets.metrics, observed, weights, scale)
    return Entry(runner, scorer, cohort, member.expected(runner, ring), targets.plausible)
