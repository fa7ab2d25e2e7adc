"""A run that writes as it goes, in bounded memory, and resumes after being killed.

The manifest fixes the plan at the first attempt. A later attempt may go on only if its fingerprint
is the same, and if its models repeat what the earlier ones kept.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.fingerprint import changes_in_data, changes_in_the_call
from patchimp._engine.checkpoint.opening import open_result
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._engine.checkpoint.run_files import RunFiles
from patchimp._engine.job import Attempt, Job, Plan, Values, Workplace
from patchimp._engine.schema import Region, Schema

_REMEDY = "Pass overwrite=True (--overwrite) to replace it, or choose another `out`."


@dataclass(frozen=True)
class ChunkWriter:
    """Writes each region of a large variable as one chunk of its array on disk."""

    schema: Schema
    files: RunFiles

    def put(self, region: Region, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Write a region of the large variables to disk, and return the other variables' values."""
        for name in values.keys() & self.schema.large:
            self.files.write_chunk(name, self.schema.index(name, region), values[name])
        return {name: array for name, array in values.items() if name not in self.schema.large}


class FolderRun:
    def __init__(self, job: Job, scheduler: Scheduler, folder: ResultFolder) -> None:
        """Plan the job or take up an earlier plan, and refuse a folder of another call.

        The scheme is the version of the fingerprint and kept files. The manifest holds an
        unfinished run's id and plan. The workplace tells an attempt where to run and where to put
        things.
        """
        self._job = job
        self._folder = folder
        self._earlier_run = folder.earlier_run()
        # As it would be read back, with lists for tuples.
        self._fingerprint = json.loads(json.dumps({"scheme": job.scheme} | job.fingerprint()))
        if self._earlier_run is not None:
            self._check_same_scheme()
            self._refuse(changes_in_the_call(self._earlier_run.fingerprint, self._fingerprint))

        if self._earlier_run is None or self._earlier_run.is_finished:
            self._run_id, plan = uuid.uuid4().hex, job.plan(scheduler, checkpoints=True)
        else:
            self._run_id, plan = (
                self._earlier_run.manifest["id"],
                Plan(*self._earlier_run.manifest["plan"]),
            )
        files = folder.run_files(self._run_id)
        writer = ChunkWriter(job.schema, files)
        self.workplace = Workplace(scheduler, plan, writer, files, folder.scratch)

    def begin(self, attempt: Attempt) -> bool:
        """Check that the attempt may use what is in the folder. Return whether work is left.

        If there is, write the run's manifest (its id, plan and fingerprint), and make its large
        arrays.
        """
        self._fingerprint |= attempt.data_fingerprint()
        earlier = self._earlier_run
        if earlier is not None:
            self._refuse(changes_in_data(earlier.fingerprint, self._fingerprint))
            finished = self.result() if earlier.is_finished else None
            self._refuse(attempt.changes_to_kept_work(finished))
            if earlier.is_finished:
                return False

        schema, plan = self._job.schema, self.workplace.plan
        manifest = {"id": self._run_id, "plan": plan, "fingerprint": self._fingerprint}
        self._folder.start(manifest, resumes=earlier is not None)
        for name in schema.large:
            sizes = {dim: schema.sizes[dim] for dim in schema.dims(name)}
            chunk_shape = [plan.chunks.get(dim, size) for dim, size in sizes.items()]
            self._folder.create_array(name, sizes, chunk_shape, schema.dtype(name))
        return True

    def finish(self, values: Values, notes: Sequence[object] | None) -> None:
        """Write the variables that are not on disk yet. ``notes`` are the tasks' findings."""
        self._folder.finish(self._job.result(values, notes), self._fingerprint)

    def result(self) -> xr.Dataset:
        return open_result(self._folder.location.url)

    def _check_same_scheme(self) -> None:
        """Refuse an earlier run whose fingerprint and files are in another release's format."""
        assert self._earlier_run is not None
        if self._earlier_run.fingerprint.get("scheme") == self._job.scheme:
            return
        is_finished = self._earlier_run.is_finished
        what = "a result, which open_result opens," if is_finished else "an unfinished run"
        raise PatchimpError(
            f"{self._folder.location} holds {what} from another release of patchimp, so this call "
            f"cannot tell that it is the same run. Its files are left as they are. {_REMEDY}"
        )

    def _refuse(self, changes: Sequence[str]) -> None:
        """Refuse to go on if anything has changed since the earlier attempt."""
        if changes:
            raise PatchimpError(
                f"{self._folder.location} holds a different run. What changed: "
                f"{'; '.join(changes)}. {_REMEDY}"
            )


@contextmanager
def run_in_folder(job: Job, scheduler: Scheduler, folder: ResultFolder) -> Iterator[FolderRun]:
    """Lock a folder against other runs, and yield the run of a job that writes to it."""
    with folder.held():
        yield FolderRun(job, scheduler, folder)
