"""Where a call's result goes: to memory, now or lazily, or to the folder ``out``."""

import os

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._engine.checkpoint.run import run_in_folder
from patchimp._engine.job import Job
from patchimp._engine.pipeline import run_in_memory


class Destination:
    def __init__(self, out: str | os.PathLike[str] | None, overwrite: bool, compute: bool) -> None:
        """Check the place, before any work."""
        if out is not None and not compute:
            raise PatchimpError(
                "`out` writes as the run goes, so it cannot be lazy. Drop one of them."
            )
        self.folder = None if out is None else ResultFolder(out, overwrite)
        self.compute = compute

    def run(self, job: Job, scheduler: Scheduler) -> xr.Dataset:
        if self.folder is None:
            return run_in_memory(job, scheduler, self.compute)
        return run_in_folder(job, scheduler, self.folder)
