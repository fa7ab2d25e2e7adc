"""What the pipeline asks of a job: spans to predict, and regions of the result to reduce to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from patchimp._inputs.pool import Pool, Tick
from patchimp._methods.question import Question, Read, Total, Variables
from patchimp._routes.runner import Runner

Region: TypeAlias = dict[str, slice]  # of the result, along the dimensions that are cut
Take: TypeAlias = Callable[[np.ndarray], Mapping[str, Any]]  # the values of some rows of the store

COPIES_AT_PEAK = 3  # of a result in memory: its cubes, a cluster's regions, and their join


class Span(NamedTuple):
    """One task's share of the predicting. Its models share their rows, which are read once."""

    models: tuple[int, ...]
    rows: range  # in the job's own order, such as that of their donors' ring
    cases: range


class Cube(NamedTuple):
    """What a span gives for one model."""

    values: np.ndarray  # (case, row, output)
    totals: Mapping[str, Any]


class Job(ABC):
    """All that the pipeline knows of a run. By default a job reads its own rows, and no store."""

    question: Question
    runners: Sequence[Runner]
    width: int  # a model's outputs
    sizes: dict[str, int]  # of the result's dimensions
    arrays: Mapping[str, Any] = {}  # of the store, whose rows the pipeline brings to each span
    labels = np.empty(0, np.int64)  # of those rows
    unit = "predictions"  # what `predictions_in` counts
    scheme = 2  # of its fingerprint and cubes; a run of another scheme is never resumed
    processes: Any = None  # that help this one, during a run on local threads

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"arrays": None, "processes": None}

    @property
    @abstractmethod
    def variables(self) -> Variables:
        """What `reduce` returns."""

    @property
    def large(self) -> list[str]:
        """The variables that a run with ``out`` writes region by region, and never holds whole."""
        return list(self.variables)

    @property
    def result_bytes(self) -> int:
        return sum(
            prod(self.shape(n, {})) * np.dtype(self.variables[n][1]).itemsize for n in self.large
        )

    def place(self, name: str, region: Region) -> tuple[slice, ...]:
        return tuple(region.get(dim, slice(None)) for dim in self.variables[name][0])

    def shape(self, name: str, region: Region) -> tuple[int, ...]:
        cuts = zip(self.variables[name][0], self.place(name, region), strict=True)
        return tuple(len(range(self.sizes[dim])[cut]) for dim, cut in cuts)

    def cube_dtype(self, model: int) -> np.dtype:
        return self.runners[model].reference.dtype

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The parts of the run's fingerprint, besides the models and the store's values."""

    @abstractmethod
    def spans(self, workers: int, checkpoints: bool) -> list[Span]: ...

    @abstractmethod
    def predictions_in(self, span: Span) -> int: ...

    def rows_of(self, span: Span) -> np.ndarray:
        """The rows of the store that a span reads."""
        return np.empty(0, np.intp)

    def scored_pool(self, span: Span, take: Take) -> Pool:
        """The rows that it predicts, without their donors, for a job that has `arrays`."""
        raise NotImplementedError

    @abstractmethod
    def predict(self, span: Span, take: Take, tick: Tick) -> Iterator[Cube]:
        """The cube of each of a span's models."""

    @abstractmethod
    def answer(self, model: int, pool: Pool) -> Cube:
        """The part of `predict` that calls a model, which a helping process may do."""

    @abstractmethod
    def chunks(self, workers: int) -> dict[str, int]:
        """The size of a region, which is also a chunk of each large variable on disk."""

    @abstractmethod
    def needs(self, region: Region, spans: Sequence[Span]) -> tuple[int, list[Span]]:
        """The model whose cubes a region is reduced from, and the spans that give them."""

    @abstractmethod
    def reduce(self, region: Region, cases_of: Read, total: Total) -> dict[str, np.ndarray]:
        """A region of each variable, given a way to read its cubes, joined along their rows."""

    @abstractmethod
    def result(self, values: dict[str, Any]) -> xr.Dataset:
        """Label the variables. They may be lazy, and those that are on disk are absent."""
