"""A run whose predictions stay in dask's memory, computed at once or left lazy."""

import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.task_spec import TaskRef
from dask.utils import format_bytes

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._core.location import Location
from patchimp._core.resources import memory_short_of
from patchimp._engine import sizing
from patchimp._engine.graph import Graph
from patchimp._engine.job import Job, Outcome, split_outcomes
from patchimp._engine.parcel import Parcel, Work
from patchimp._engine.scheduler import Scheduler
from patchimp._engine.shuffle import Tile
from patchimp._engine.source import (
    MOST_BYTES_IN_MEMORY,
    Source,
    needs_shuffle,
    row_bytes,
    wanted_order,
)
from patchimp._models.route import Tick

_COPIES_AT_PEAK = 3  # blocks, slabs and the joined cube
_LARGE_FOR_A_GRAPH = 4 << 20


def check_fits_in_memory(cube_bytes: int) -> None:
    if memory := memory_short_of(_COPIES_AT_PEAK * cube_bytes):
        raise PatchimpError(
            f"The predictions would take {format_bytes(cube_bytes)}, and {_COPIES_AT_PEAK} times "
            f"that while they are put in order, but there is {format_bytes(memory)} of "
            "memory. Pass out='importance.zarr' to write them to disk as they come."
        )


def run_in_memory(
    job: Job, arrays: Mapping[str, Any], scheduler: Scheduler, compute: bool
) -> tuple[Outcome, Outcome]:
    """The outcomes of the baseline and of the swaps."""
    workers = scheduler.workers()
    edges = sizing.block_edges(job, row_bytes(arrays), workers, checkpoints=False)
    rows = wanted_order([job.pool(n, slice(None))[0] for n in range(len(job.cohorts))])
    shuffled = needs_shuffle(arrays, len(rows), scheduler.remote)
    with ExitStack() as cleanup:
        folder = None
        if shuffled and len(rows) * row_bytes(arrays) > MOST_BYTES_IN_MEMORY:
            parent = dask.config.get("temporary-directory", None)
            scratch = tempfile.TemporaryDirectory(
                "", "patchimp-", parent, ignore_cleanup_errors=True
            )
            folder = Location(cleanup.enter_context(scratch))
        source = Source(arrays, rows, shuffled, folder, scheduler.remote, int(rows.min()))
        source.open_folder()
        side_by_side = workers > 1 and sum(len(own) - 1 for own in edges) > 1
        graph = Graph(Parcel(Work(job, source, side_by_side)))
        if compute:
            cleanup.enter_context(scheduler.delivered(graph.parcel))

        tiles = _add_tiles(graph, arrays, rows, scheduler)
        cubes = [_add_blocks(graph, job, cohort, own, tiles) for cohort, own in enumerate(edges)]
        slabs = [None, *sizing.slabs(job, workers)]
        scored = [
            graph.add(_score, model, slab, cubes[entry.cohort])
            for model, entry in enumerate(job.entries)
            for slab in slabs
        ]
        if compute:
            outcomes = scheduler.compute(graph, scored, "Predicting", "predictions")
        else:
            outcomes = _lazy(graph, scored, job, slabs, scheduler)
            weakref.finalize(scheduler.client or graph.parcel, cleanup.pop_all().close)
    return split_outcomes(outcomes, len(job.entries))


def _add_tiles(graph: Graph, arrays: Mapping[str, Any], rows: np.ndarray, on: Scheduler) -> TaskRef:
    local = Graph(graph.parcel)
    kept: list[TaskRef] = []
    written: list[TaskRef] = []
    for name, shuffle in graph.parcel.open().source.shuffles.items():
        # An array in this process's memory is written out from here.
        own, results = (graph, kept) if is_lazy(arrays[name]) else (local, written)
        for tile, values in own.tiles(arrays[name], shuffle, rows):
            results.append(own.add(_shuffle, name, tile, values, weight=int(own is local)))
    on.here().compute(local, written, "Shuffling", "tiles")
    return graph.collect(kept)


def _add_blocks(graph: Graph, job: Job, cohort: int, edges: list[int], tiles: TaskRef) -> TaskRef:
    blocks = [
        graph.add(_predict, cohort, rows, tiles, weight=job.predictions_in(cohort, rows))
        for rows in sizing.stretches(edges)
    ]
    return graph.collect(blocks)


def _shuffle(work: Work, tick: Tick, name: str, tile: Tile, values: np.ndarray) -> Any:
    return (name, tile), work.source.keep(name, tile, values)


def _predict(work: Work, tick: Tick, cohort: int, rows: slice, tiles: Any) -> dict[int, Any]:
    models = work.job.cohorts[cohort].models
    cubes = work.job.predict(models, rows, partial(work.source.take, dict(tiles)), tick)
    return dict(zip(models, cubes, strict=True))


def _score(work: Work, tick: Tick, model: int, features: slice | None, blocks: Any) -> Outcome:
    cases = work.job.case_range(features)
    return work.job.score(model, features, [block[model][cases] for block in blocks])


def _lazy(
    graph: Graph, scored: list[TaskRef], job: Job, slabs: list[slice | None], on: Scheduler
) -> list[Outcome]:
    import dask.array
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    if on.client is not None and len(graph.parcel.payload) > _LARGE_FOR_A_GRAPH:
        from patchimp._engine import cluster

        cluster.publish(on.client, graph.parcel)  # until a run finds that its client has gone
    layer = f"run-{graph.parcel.token}"
    layers = HighLevelGraph.from_collections(layer, graph.tasks)
    scorer = job.entries[0].scorer

    def outcome(result: TaskRef, slab: slice | None) -> Outcome:
        cases = (1, 1) if slab is None else (slab.stop - slab.start, job.draws)
        fields = [
            ((*cases, len(job.points), job.outputs), job.dtype),
            ((*cases, len(scorer.metrics), scorer.observed.shape[1]), float),
            ((2, job.outputs), job.dtype),
        ]
        whole: Any = Delayed(result.key, layers, layer=layer)
        lazy = [dask.array.from_delayed(whole[n], *field) for n, field in enumerate(fields)]
        return Outcome._make([*lazy, None])

    return list(map(outcome, scored, slabs * len(job.entries)))
