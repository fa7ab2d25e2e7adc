"""What the driver asks of a job, and what it gives the job in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
import xarray as xr
from dask.task_spec import TaskRef

from patchimp._core.scheduler import Scheduler
from patchimp._engine.checkpoint.fingerprint import Fingerprint
from patchimp._engine.checkpoint.run_files import RunFiles
from patchimp._engine.graph import TaskGraph
from patchimp._engine.schema import Chunks, Region, Schema
from patchimp._engine.shipment import Shipment
from patchimp._folders.location import Location

COPIES_AT_PEAK = 3  # of a result in memory: the answers, a cluster's regions, and their join

Values: TypeAlias = dict[str, Any]  # NumPy or dask arrays, by the name of their variable


class Plan(NamedTuple):
    """How a job is cut up. A run's first attempt fixes it, and it is saved as JSON."""

    chunks: Chunks  # a region's size, which is also that of a large variable's chunk on disk
    spans: Sequence[Any] = ()  # any other division of the work, in the job's own terms


class RegionValues(NamedTuple):
    """What the task for a region returns."""

    values: dict[str, np.ndarray]  # those that the `RegionWriter` did not keep
    notes: Sequence[object] = ()  # small findings for `Job.result`


class RegionWriter(Protocol):
    def put(self, region: Region, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Store a region of the large variables, and return the values of the other variables."""
        ...


@dataclass(frozen=True)
class Workplace:
    """Where one attempt at a job runs, and where it puts things."""

    scheduler: Scheduler
    plan: Plan
    writer: RegionWriter
    files: RunFiles | None  # that outlive the attempt, if the run has a folder
    scratch: Callable[[], Location]  # makes a folder that lasts as long as the attempt's tasks
    is_lazy: bool = False


class RegionTasks(NamedTuple):
    """A graph, and its task for each region that is still to be made, giving `RegionValues`."""

    graph: TaskGraph
    regions: Sequence[Region]
    task_of_region: Sequence[TaskRef]


class Attempt(ABC):
    """One attempt at a job. A run that writes to a folder calls these in order."""

    shipment: Shipment

    @abstractmethod
    def data_fingerprint(self) -> Fingerprint:
        """Read all the data, and return the fingerprint's entries that stand for its values."""

    @abstractmethod
    def changes_to_kept_work(self, finished: xr.Dataset | None) -> list[str]:
        """Repeat enough of what earlier attempts kept to name any model that has changed since.

        ``finished`` is the result, if an earlier attempt got that far.
        """

    @abstractmethod
    def region_tasks(self) -> RegionTasks:
        """Return the tasks that finish the job. A run in memory calls only this."""


class Job(ABC):
    """A checked call: a question put to points, or a map."""

    schema: Schema
    scheme: ClassVar[int]  # of its fingerprint and kept files; another scheme is never resumed

    @abstractmethod
    def plan(self, scheduler: Scheduler, checkpoints: bool) -> Plan:
        """Cut up the work. With ``checkpoints``, cut it so that a killed run loses little."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """Return what must be the same for a run to resume, apart from the data's values."""

    @abstractmethod
    def attempt(self, workplace: Workplace) -> Attempt:
        """Prepare one try at the job. The workplace says where it runs and puts things."""

    @abstractmethod
    def result(self, values: Values, notes: Sequence[object] | None) -> xr.Dataset:
        """Label the variables' values as a result. Those that are on disk are absent.

        ``notes`` are the small findings of all the tasks, or None if the values are lazy.
        """
