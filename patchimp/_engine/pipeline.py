"""The one way from rows to a result: sort tiles, predict spans, reduce to regions, and join.

The ends can be exchanged. A `Source` gives the rows, and a `Keeper` holds what tasks make.
"""

import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from typing import Any

import dask
import numpy as np
import xarray as xr
from dask.task_spec import TaskRef

from patchimp._core.lazy import is_lazy
from patchimp._core.scheduler import Scheduler
from patchimp._engine.graph import TaskGraph
from patchimp._engine.job import Job, Region, Span
from patchimp._engine.keeper import Keeper
from patchimp._engine.processes import helped
from patchimp._engine.shipment import Work
from patchimp._engine.shuffle import Tile
from patchimp._engine.source import MOST_BYTES_IN_MEMORY, Source, needs_shuffle, wanted_order
from patchimp._folders.location import Location
from patchimp._inputs.pool import Tick, row_bytes


def run_in_memory(job: Job, scheduler: Scheduler, compute: bool) -> xr.Dataset:
    spans = job.spans(scheduler.workers(), checkpoints=False)
    is_at_hand = not scheduler.remote and not any(map(is_lazy, job.arrays.values()))
    rows = wanted_order([] if is_at_hand else [job.rows_of(span) for span in spans])
    shuffled = needs_shuffle(job.arrays, len(rows), scheduler.remote)
    with ExitStack() as cleanup:
        folder = None
        if shuffled and len(rows) * row_bytes(job.arrays) > MOST_BYTES_IN_MEMORY:
            parent = dask.config.get("temporary-directory", None)
            scratch = tempfile.TemporaryDirectory(
                "", "patchimp-", parent, ignore_cleanup_errors=True
            )
            folder = Location(cleanup.enter_context(scratch))
        source = Source(job.arrays, rows, folder, scheduler.remote, rows)
        graph = TaskGraph.of(job, source, Keeper(), spans, scheduler)
        if compute:
            cleanup.enter_context(graph.delivered())
        result = answer(graph, spans, spans, _add_tiles(graph, rows), compute)
        if not compute:
            weakref.finalize(scheduler.client or graph.shipment, cleanup.pop_all().close)
        return result


def _add_tiles(graph: TaskGraph, rows: np.ndarray) -> TaskRef:
    work, local = graph.shipment.open(), TaskGraph(graph.shipment, graph.scheduler.here())
    kept: list[TaskRef] = []
    written: list[TaskRef] = []
    for name, shuffle in work.source.shuffles.items():
        # An array in this process's memory is written out from here.
        array = work.job.arrays[name]
        own, results = (graph, kept) if is_lazy(array) else (local, written)
        for tile, values in own.tiles(array, shuffle, rows):
            results.append(own.add(_sort, name, tile, values, weight=int(own is local)))
    local.compute(written, "Shuffling", "tiles")
    return graph.collect(kept)


def answer(
    graph: TaskGraph,
    spans: Sequence[Span],
    pending: Sequence[Span],
    tiles: Any,
    compute: bool = True,
) -> xr.Dataset:
    """Predict the pending spans and reduce all. What is written to disk is not in the result."""
    work = graph.shipment.open()
    job, chunks = work.job, work.job.chunks(graph.scheduler.workers())
    predicted = {
        span: graph.add(_predict, span, tiles, weight=job.predictions_in(span)) for span in pending
    }
    cuts = [
        [slice(at, min(at + step, job.sizes[dim])) for at in range(0, job.sizes[dim], step)]
        for dim, step in chunks.items()
    ]
    regions = [dict(zip(chunks, cut, strict=True)) for cut in product(*cuts)]
    reduced = []
    for region in regions:
        model, needed = job.needs(region, spans)
        cubes = graph.collect([predicted.get(span) for span in needed])
        reduced.append(graph.add(_reduce, region, model, needed, cubes))
    if compute:
        work.keeper.make_room(job, chunks)
        done = sum(job.predictions_in(span) for span in spans if span not in predicted)
        with helped(job, graph.scheduler, sum(map(job.predictions_in, pending))):
            parts = graph.compute(reduced, "Predicting", job.unit, done)
    else:
        parts = list(map(partial(_lazy, job), graph.delayed(reduced), regions))
    values = {**work.keeper.whole, **{n: _joined(job, n, regions, parts) for n in parts[0]}}
    return job.result({name: values[name] for name in job.variables if name in values})


def _sort(work: Work, tick: Tick, name: str, tile: Tile, values: np.ndarray) -> Any:
    return (name, tile), work.source.keep(name, tile, values)


def _predict(work: Work, tick: Tick, span: Span, tiles: Any) -> dict[int, Any]:
    models = work.keeper.lacking(span)
    cubes = work.job.predict(
        span._replace(models=models), partial(work.source.take, dict(tiles)), tick
    )
    return {m: work.keeper.keep(m, span, cube) for m, cube in zip(models, cubes, strict=False)}


def _reduce(
    work: Work, tick: Tick, region: Region, model: int, spans: list[Span], kept: Any
) -> Any:
    job, keeper = work.job, work.keeper
    kept = {span: own and own.get(model) for span, own in zip(spans, kept, strict=True)}
    first = min(span.rows.start for span in spans)

    def cases_of(wanted: slice) -> np.ndarray:
        tick(0)
        cases = range(max(span.cases.stop for span in spans))[wanted]
        shared = {
            s: range(max(s.cases.start, cases.start), min(s.cases.stop, cases.stop)) for s in spans
        }
        shared = {span: own for span, own in shared.items() if own}
        shape = len(cases), max(span.rows.stop for span in spans) - first, job.width
        cube = np.empty(shape, job.cube_dtype(model))
        for (span, own), values in zip(
            shared.items(), keeper.read(model, shared, kept), strict=True
        ):
            at = slice(own.start - cases.start, own.stop - cases.start)
            cube[at, span.rows.start - first : span.rows.stop - first] = values
        return cube

    totals = cache(partial(keeper.totals, model, kept))  # few regions ask, and they may be in files
    found = job.reduce(region, cases_of, lambda name: sum(own.get(name, 0) for own in totals()))
    parts = {
        name: np.reshape(found[name], job.shape(name, region)).astype(
            job.variables[name][1], copy=False
        )
        for name in _given_by(job, region)
    }
    return keeper.put(job, region, parts)


def _given_by(job: Job, region: Region) -> list[str]:
    """A variable comes from the first region along any dimension that it lacks."""
    later = {dim for dim, cut in region.items() if cut.start}
    return [name for name, (dims, _) in job.variables.items() if later.issubset(dims)]


def _lazy(job: Job, parts: Any, region: Region) -> dict[str, Any]:
    import dask.array

    return {
        name: dask.array.from_delayed(parts[name], job.shape(name, region), job.variables[name][1])
        for name in _given_by(job, region)
    }


def _joined(job: Job, name: str, regions: Sequence[Region], parts: Sequence[Mapping]) -> Any:
    given = [(region, own[name]) for region, own in zip(regions, parts, strict=True) if name in own]
    dims = job.variables[name][0]
    grid = np.empty([len({str(region.get(dim)) for region, _ in given}) for dim in dims], object)
    given.sort(key=lambda part: [part[0][dim].start for dim in dims if dim in part[0]])
    for place, (_, values) in zip(np.ndindex(grid.shape), given, strict=True):
        grid[place] = values
    return given[0][1] if grid.size == 1 else np.block(grid.tolist())
