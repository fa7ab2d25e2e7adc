"""A run whose result is held in memory, or is lazy."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import dask
import numpy as np
import xarray as xr

from patchimp._core.scheduler import Scheduler
from patchimp._engine.fold_array import FoldArray
from patchimp._engine.job import Attempt, Job, Values, Workplace
from patchimp._engine.schema import Region, Schema
from patchimp._folders.location import Location


class ArrayWriter:
    """Lets tasks in this process fill the large variables in place, which saves joining them."""

    def __init__(self, schema: Schema, names: Sequence[str]) -> None:
        """Make room in memory for the named variables of a result."""
        self.schema = schema
        self.arrays: dict[str, np.ndarray | FoldArray] = {
            name: schema.empty(name) for name in names
        }

    def __reduce__(self) -> tuple[object, ...]:
        return ArrayWriter, (self.schema, [])  # so tasks in other processes hand their regions back

    def put(self, region: Region, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Fill a region of the variables that it holds, and return the others' values."""
        for name in values.keys() & self.arrays.keys():
            array, index = self.arrays[name], self.schema.index(name, region)
            if isinstance(array, FoldArray):
                array.put(models=index[0], features=index[1], values=values[name])
            else:
                array[index] = values[name]
        return {name: array for name, array in values.items() if name not in self.arrays}


class MemoryRun:
    def __init__(self, job: Job, scheduler: Scheduler, is_lazy: bool, cleanup: ExitStack) -> None:
        """Plan a job, and make room for its large variables unless the result is to be lazy.

        The workplace tells an attempt where to run and where to put things. ``cleanup`` removes any
        scratch folders.
        """
        self._job = job
        self._cleanup = cleanup
        self._writer = ArrayWriter(job.schema, [] if is_lazy else job.schema.large)
        plan = job.plan(scheduler, checkpoints=False)
        self.workplace = Workplace(
            scheduler, plan, self._writer, files=None, scratch=self._scratch, is_lazy=is_lazy
        )

    def _scratch(self) -> Location:
        """Make a temporary folder, which is removed when the run is cleaned up."""
        parent = dask.config.get("temporary-directory", None)
        folder = tempfile.TemporaryDirectory(
            prefix="patchimp-", dir=parent, ignore_cleanup_errors=True
        )
        return Location(self._cleanup.enter_context(folder))

    def begin(self, attempt: Attempt) -> bool:
        """Return whether there is work to do, as there always is."""
        if self.workplace.is_lazy:  # its scratch folder must last for as long as it can be computed
            owner = self.workplace.scheduler.client or attempt.shipment
            weakref.finalize(owner, self._cleanup.pop_all().close)
        return True

    def finish(self, values: Values, notes: Sequence[object] | None) -> None:
        """Make the result from the arrays filled in place and the ``values`` that tasks returned.

        ``notes`` are the tasks' small findings. A `FoldArray` holds only each model's own points.
        """
        all_values = self._writer.arrays | values
        for name, array in self._writer.arrays.items():
            if isinstance(array, FoldArray) and name in values:  # from tasks in other processes
                self._writer.put(region={}, values={name: values[name]})  # the whole variable
                all_values[name] = array
        in_order = {name: all_values[name] for name in self._job.schema.variables}
        self._result = self._job.result(in_order, notes)

    def result(self) -> xr.Dataset:
        return self._result


@contextmanager
def run_in_memory(job: Job, scheduler: Scheduler, is_lazy: bool) -> Iterator[MemoryRun]:
    """Yield the run of a job whose result is in memory or lazy, and then clean up after it."""
    with ExitStack() as cleanup:
        yield MemoryRun(job, scheduler, is_lazy, cleanup)
