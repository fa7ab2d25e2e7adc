"""The one way from a job to its result, whether that goes to memory or to a folder."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._engine.folder_run import FolderRun, run_in_folder
from patchimp._engine.graph import delivered
from patchimp._engine.job import Job, RegionTasks, RegionValues, Values
from patchimp._engine.memory_run import MemoryRun, run_in_memory
from patchimp._engine.schema import Region, Schema


class Destination:
    """Where a call's result goes: to memory, now or lazily, or to the folder ``out``."""

    def __init__(self, out: str | os.PathLike[str] | None, overwrite: bool, compute: bool) -> None:
        """Check ``out`` before any work. Without it the result is in memory, or else lazy."""
        if out is not None and not compute:
            raise PatchimpError(
                "`out` writes as the run goes, so it cannot be lazy. Drop one of them."
            )
        self.folder = None if out is None else ResultFolder(out, overwrite)
        self.is_lazy = not compute

    @property
    def holds_result_whole(self) -> bool:
        """Whether the whole result will be in memory at once."""
        return self.folder is None and not self.is_lazy

    def open(self, job: Job, scheduler: Scheduler) -> AbstractContextManager[MemoryRun | FolderRun]:
        """Return a context that gives the job's run, in memory or in the folder."""
        if self.folder is None:
            return run_in_memory(job, scheduler, self.is_lazy)
        return run_in_folder(job, scheduler, self.folder)


def run_job(job: Job, scheduler: Scheduler, destination: Destination) -> xr.Dataset:
    """Do what is left of a job, and return its result."""
    with destination.open(job, scheduler) as run:
        attempt = job.attempt(run.workplace)
        delivery = nullcontext() if destination.is_lazy else delivered(attempt.shipment, scheduler)
        with delivery:
            has_work_left = run.begin(attempt)
            if has_work_left:
                tasks = attempt.region_tasks()
                if destination.is_lazy:
                    values, notes = _lazy_values(job.schema, tasks), None
                else:
                    values, notes = _computed_values(job.schema, tasks)
                run.finish(values, notes)
    return run.result()


def _computed_values(schema: Schema, tasks: RegionTasks) -> tuple[Values, list[object]]:
    """Run the regions' tasks, and return the joined variables with the tasks' notes.

    Large variables that the tasks wrote in place are left out. Notes are small findings to warn of.
    """
    outcomes: list[RegionValues] = tasks.graph.compute(tasks.task_of_region)
    values = _joined(schema, tasks.regions, [outcome.values for outcome in outcomes])
    return values, [note for outcome in outcomes for note in outcome.notes]


def _lazy_values(schema: Schema, tasks: RegionTasks) -> Values:
    """Return each variable as a dask array, with a chunk for each region."""
    import dask.array

    values_by_region = []
    for region, delayed_outcome in zip(
        tasks.regions, tasks.graph.delayed(tasks.task_of_region), strict=True
    ):
        chunks = {}
        for name in schema.names_in(region):
            shape, dtype = schema.shape(name, region), schema.dtype(name)
            chunks[name] = dask.array.from_delayed(delayed_outcome.values[name], shape, dtype)
        values_by_region.append(chunks)
    return _joined(schema, tasks.regions, values_by_region)


def _joined(schema: Schema, regions: Sequence[Region], by_region: Sequence[Values]) -> Values:
    """Join each variable's arrays from all the regions that give it.

    ``by_region`` has a dict for each region, of its arrays by their variable's name.
    """
    joined = {}
    for name in schema.variables:
        arrays_by_corner = {}  # by the index of their first element
        for region, values in zip(regions, by_region, strict=True):
            if name in values:
                corner = tuple(cut.start or 0 for cut in schema.index(name, region))
                arrays_by_corner[corner] = values[name]
        if arrays_by_corner:
            joined[name] = _tiled(arrays_by_corner)
    return joined


def _tiled(arrays_by_corner: dict[tuple[int, ...], Any]) -> Any:
    """Join NumPy or dask arrays that fill a grid, given the index of each one's first element."""
    if len(arrays_by_corner) == 1:
        return next(iter(arrays_by_corner.values()))
    grid_shape = [len(set(starts)) for starts in zip(*arrays_by_corner, strict=True)]
    grid = np.empty(grid_shape, object)
    for place, corner in zip(np.ndindex(grid.shape), sorted(arrays_by_corner), strict=True):
        grid[place] = arrays_by_corner[corner]
    return np.block(grid.tolist())
