"""A run that writes as it goes, in bounded memory, and resumes after being killed.

Each block of each model is one file that appears whole or not at all, so it is its own marker and
a task can run twice. The manifest fixes the blocks' edges at the first attempt.
"""

import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._engine import sizing
from patchimp._engine.checkpoint.fingerprint import changes, column_digest, fingerprint
from patchimp._engine.checkpoint.result_folder import ResultFolder, RunFiles, open_result
from patchimp._engine.graph import Graph
from patchimp._engine.job import Job, Outcome, split_outcomes
from patchimp._engine.parcel import Parcel, Work
from patchimp._engine.scheduler import Scheduler
from patchimp._engine.shuffle import Shuffle, Tile
from patchimp._engine.source import Source, needs_shuffle, row_bytes, wanted_order
from patchimp._models.route import Tick


@dataclass(frozen=True)
class _Attempt:
    """What the tasks of one attempt share."""

    files: RunFiles
    edges: list[list[int]]  # of each cohort's blocks
    checksums: Mapping[str, Shuffle]  # the tiling of each array
    row_keys: np.ndarray  # each row's weight in a checksum; 0 if the run does not use it


class Checkpoint:
    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        """Check the place, before any work."""
        self.folder = ResultFolder(out, overwrite)

    def run(
        self,
        job: Job,
        arrays: Mapping[str, Any],
        scheduler: Scheduler,
        settings: Mapping[str, Any],
        cube_sizes: dict[str, int],
        label: Callable[[Outcome, Outcome], xr.Dataset],
    ) -> xr.Dataset:
        """Do what is left of the run. ``label`` makes the result from its two outcomes."""
        with self.folder.held():
            self._run(job, arrays, scheduler, fingerprint(job, settings), cube_sizes, label)
        return open_result(self.folder.location.url)

    def _run(
        self,
        job: Job,
        arrays: Mapping[str, Any],
        scheduler: Scheduler,
        prints: dict[str, Any],
        cube_sizes: dict[str, int],
        label: Callable[[Outcome, Outcome], xr.Dataset],
    ) -> None:
        workers = scheduler.workers()
        finished, manifest = self.folder.earlier()
        earlier = finished if finished is not None else manifest and manifest["fingerprint"]
        self._check_same(earlier, prints, final=False)
        manifest = manifest or {
            "id": uuid.uuid4().hex,
            "edges": sizing.block_edges(job, row_bytes(arrays), workers, checkpoints=True),
        }

        used = wanted_order([job.pool(n, slice(None))[0] for n in range(len(job.cohorts))])
        row_keys = np.zeros(len(job.labels), np.uint64)
        row_keys[used] = pd.util.hash_array(job.labels[used].astype(np.int64)) | np.uint64(1)
        tilings = {name: Shuffle(a, used[:0]) for name, a in arrays.items() if a.ndim > 1}
        attempt = _Attempt(
            self.folder.run_files(manifest["id"]), manifest["edges"], tilings, row_keys
        )
        pending = [] if finished is not None else _pending(job, attempt)
        rows = wanted_order([job.pool(cohort, block)[0] for cohort, block in pending])
        source = Source(
            arrays,
            rows,
            needs_shuffle(arrays, len(rows), scheduler.remote),
            self.folder.scratch(),
            scheduler.remote,
            witness=int(used.min()),
        )
        source.open_folder()

        parcel = Parcel(Work(job, source, workers > 1, attempt))
        with scheduler.delivered(parcel):
            prints |= _read_store(parcel, arrays, used, scheduler)
            self._check_same(earlier, prints, final=True)
            if finished is not None:
                return
            self.folder.start({**manifest, "fingerprint": prints})
            _predict_blocks(parcel, pending, scheduler)
            chunks = (1, sizing.slab_features(job, workers), *list(cube_sizes.values())[2:])
            self.folder.create_array("prediction", cube_sizes, chunks, job.dtype)
            result = label(*_score_slabs(parcel, sizing.slabs(job, workers), scheduler))
            self.folder.finish(result, prints)

    def _check_same(self, earlier: Any, prints: Mapping[str, Any], final: bool) -> None:
        if earlier is None:
            return
        changed = changes(earlier, prints)
        # The store's values, which are read later, may be why a model predicts otherwise.
        if changed and (final or not all(name.startswith("the predictions") for name in changed)):
            if any(name.startswith("the store's") for name in changed):
                changed = [name for name in changed if not name.startswith("the predictions")]
            raise PatchimpError(
                f"{self.folder.location} holds a different run. What changed: "
                f"{'; '.join(changed)}. Pass overwrite=True (--overwrite) to replace it, or "
                "choose another `out`."
            )


def _block_name(model: int, rows: slice) -> str:
    return f"{model}-{rows.start}"


def _block_bytes(job: Job, model: int, rows: slice, cases: int) -> int:
    itemsize = job.entries[model].runner.reference.itemsize
    return cases * (rows.stop - rows.start) * job.outputs * itemsize


def _pending(job: Job, attempt: _Attempt) -> list[tuple[int, slice]]:
    """The blocks that some model has yet to predict."""
    whole = attempt.files.whole_blocks()
    return [
        (number, rows)
        for number, cohort in enumerate(job.cohorts)
        for rows in sizing.stretches(attempt.edges[number])
        if any(_block_name(model, rows) not in whole for model in cohort.models)
    ]


def _read_store(
    parcel: Parcel, arrays: Mapping[str, Any], used: np.ndarray, scheduler: Scheduler
) -> dict[str, Any]:
    """The one pass over the store: sum up its values, and shuffle the rows still wanted."""
    prints = {}
    for name, array in arrays.items():
        if array.ndim == 1:
            prints[f"the store's values ({name})"] = column_digest(array, np.sort(used))
            continue
        graph = Graph(parcel)
        tiles = graph.tiles(array, parcel.open().extra.checksums[name], used)
        sums = [graph.add(_shuffle, name, tile, values, weight=1) for tile, values in tiles]
        where = scheduler if is_lazy(array) else scheduler.here()
        total = sum(where.compute(graph, sums, f"Reading {name}", "tiles"))
        prints[f"the store's values ({name})"] = f"{total % 2**64:x}"
    return prints


def _predict_blocks(parcel: Parcel, pending: list[tuple[int, slice]], on: Scheduler) -> None:
    job, graph = parcel.open().job, Graph(parcel)
    blocks = [graph.add(_predict, *block, weight=job.predictions_in(*block)) for block in pending]
    total = sum(job.predictions_in(n, slice(0, len(c.rows))) for n, c in enumerate(job.cohorts))
    on.compute(graph, blocks, "Predicting", "predictions", total - sum(graph.weights.values()))


def _score_slabs(parcel: Parcel, slabs: list[slice], on: Scheduler) -> tuple[Outcome, Outcome]:
    graph, models = Graph(parcel), range(len(parcel.open().job.entries))
    scored = [graph.add(_score, m, slab, weight=1) for m in models for slab in (None, *slabs)]
    return split_outcomes(on.compute(graph, scored, "Scoring", "slabs"), len(models))


def _shuffle(work: Work, tick: Tick, name: str, tile: Tile, values: np.ndarray) -> int:
    if name in work.source.shuffles:
        work.source.keep(name, tile, values)
    return work.extra.checksums[name].checksum(tile, values, work.extra.row_keys)


def _predict(work: Work, tick: Tick, cohort: int, rows: slice) -> None:
    job, attempt = work.job, work.extra
    names = {model: _block_name(model, rows) for model in job.cohorts[cohort].models}
    whole = attempt.files.whole_blocks(names.values())
    models = [model for model, name in names.items() if name not in whole]
    cubes = job.predict(models, rows, partial(work.source.take, {}), tick)
    for model, cube in zip(models, cubes, strict=False):
        attempt.files.write_block(names[model], cube.data)


def _score(work: Work, tick: Tick, model: int, features: slice | None) -> Outcome:
    job, attempt = work.job, work.extra
    entry, cases = job.entries[model], job.case_range(features)
    ranges = []
    for rows in sizing.stretches(attempt.edges[entry.cohort]):
        size = _block_bytes(job, model, rows, cases=1)
        ranges.append((_block_name(model, rows), cases.start * size, cases.stop * size))
    shape = (cases.stop - cases.start, -1, job.outputs)
    dtype = entry.runner.reference.dtype
    blocks = [
        np.frombuffer(content, dtype).reshape(shape)
        for content in attempt.files.read_blocks(ranges)
    ]
    outcome = job.score(model, features, blocks)
    if features is None:
        return outcome
    attempt.files.write_chunk("prediction", (model, features), outcome.prediction)
    return outcome._replace(prediction=None)
