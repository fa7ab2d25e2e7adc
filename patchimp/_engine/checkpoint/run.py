"""A run that writes as it goes, in bounded memory, and resumes after being killed.

The manifest fixes the spans at the first attempt, and the fingerprint says who may go on.
"""

import uuid
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint import fingerprint
from patchimp._engine.checkpoint.cube_files import CubeFiles
from patchimp._engine.checkpoint.opening import open_result
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._engine.graph import TaskGraph
from patchimp._engine.job import Job, Span
from patchimp._engine.pipeline import answer
from patchimp._engine.shipment import Work
from patchimp._engine.shuffle import Shuffle, Tile
from patchimp._engine.source import Source, wanted_order
from patchimp._inputs.pool import Tick


def run_in_folder(job: Job, scheduler: Scheduler, folder: ResultFolder) -> xr.Dataset:
    """Do what is left of a run."""
    with folder.held():
        _run(job, scheduler, folder)
    return open_result(folder.location.url)


def _run(job: Job, scheduler: Scheduler, folder: ResultFolder) -> None:
    earlier, prints = folder.earlier(), fingerprint.of_call(job)
    _check_same(folder, earlier, prints, complete=False)
    is_finished = "finished" in earlier
    manifest = earlier if "spans" in earlier else _new_manifest(job, scheduler)
    spans = [
        Span(tuple(own), range(*rows), range(*cases)) for own, rows, cases in manifest["spans"]
    ]
    keeper = CubeFiles(folder, manifest["id"], job)
    whole = keeper.files.whole_blocks()
    pending = [s for s in spans if any(keeper.name(model, s) not in whole for model in s.models)]
    tried = [span for span in spans if job.arrays and 0 in span.cases and _opaque(job, span)]

    used = wanted_order([job.rows_of(span) for span in spans])
    rows = wanted_order([job.rows_of(span) for span in tried + pending * (not is_finished)])
    source = Source(job.arrays, rows, folder.scratch(), scheduler.remote, used)
    graph = TaskGraph.of(job, source, keeper, spans, scheduler)
    with graph.delivered():
        prints |= _read_store(graph, used) | _try_every_row(graph, tried)
        _check_same(folder, earlier, prints, complete=True)
        if not is_finished:
            folder.start({**manifest, "fingerprint": prints})
            folder.finish(answer(graph, spans, pending, ()), prints)


def _new_manifest(job: Job, scheduler: Scheduler) -> dict[str, Any]:
    spans = job.spans(scheduler.workers(), checkpoints=True)
    ends = [[own, *([cut.start, cut.stop] for cut in cuts)] for own, *cuts in spans]
    return {"id": uuid.uuid4().hex, "spans": ends}


def _check_same(folder: ResultFolder, earlier: dict[str, Any], new: Any, complete: bool) -> None:
    if not earlier:
        return
    old, is_finished = earlier["fingerprint"], "finished" in earlier
    remedy = "Pass overwrite=True (--overwrite) to replace it, or choose another `out`."
    if old.get("scheme") != new["scheme"]:
        what = "a result, which open_result opens," if is_finished else "an unfinished run"
        raise PatchimpError(
            f"{folder.location} holds {what} from another release of patchimp, so this call cannot "
            f"tell that it is the same run. Its files are left as they are. {remedy}"
        )
    if changed := fingerprint.changes(old, new, is_finished, complete):
        raise PatchimpError(
            f"{folder.location} holds a different run. What changed: {'; '.join(changed)}. {remedy}"
        )


def _read_store(main: TaskGraph, used: np.ndarray) -> dict[str, Any]:
    """The one pass over the store: sum up its values, and sort the rows still wanted."""
    job, prints = main.shipment.open().job, {}
    keys = np.zeros(len(job.labels), np.uint64)  # each row's weight in a checksum
    keys[used] = pd.util.hash_array(job.labels[used].astype(np.int64)) | np.uint64(1)
    for name, array in job.arrays.items():
        if array.ndim == 1:
            prints[f"values/{name}"] = fingerprint.column_digest(array, np.sort(used))
            continue
        graph = TaskGraph(
            main.shipment, main.scheduler if is_lazy(array) else main.scheduler.here()
        )
        tiling = Shuffle(array, used[:0])
        sums = [
            graph.add(_read, name, tile, values, tiling.checksum(tile, keys), weight=1)
            for tile, values in graph.tiles(array, tiling, used)
        ]
        prints[f"values/{name}"] = (
            f"{sum(graph.compute(sums, f'Reading {name}', 'tiles')) % 2**64:x}"
        )
    return prints


def _read(work: Work, tick: Tick, name: str, tile: Tile, values: np.ndarray, checksum: Any) -> int:
    if name in work.source.shuffles:
        work.source.keep(name, tile, values)
    return checksum(values)


def _opaque(job: Job, span: Span) -> list[int]:
    """The models that run the user's own code, which no hash of weights speaks for."""
    return [model for model in span.models if not job.runners[model].adapter.thread_safe]


def _try_every_row(main: TaskGraph, spans: list[Span]) -> dict[str, Any]:
    """Sum up what opaque models predict, as a change may show in only one row."""
    graph, sums = TaskGraph(main.shipment, main.scheduler), dict[str, Any]()
    tasks = [graph.add(_try, span, weight=len(span.rows)) for span in spans]
    for found in graph.compute(tasks, "Checking", "points"):
        sums |= {key: sums.get(key, 0) + own for key, own in found.items()}
    return {key: own.tolist() for key, own in sums.items()}


def _try(work: Work, tick: Tick, span: Span) -> dict[str, np.ndarray]:
    pool = work.job.scored_pool(span, partial(work.source.take, {}))
    runners = [work.job.runners[model] for model in _opaque(work.job, span)]
    return {f"sums/{own.name}": fingerprint.sums(own.plain(pool), pool.labels) for own in runners}
